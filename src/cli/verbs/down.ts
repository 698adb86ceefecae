import { Fault } from "../../core/errors.ts";
import { ClusterDir, type DirFlags } from "../cluster-dir.ts";
import { takeDown } from "../services.ts";
import { say } from "../terminal.ts";

export async function run(flags: DirFlags): Promise<void> {
  const dir = ClusterDir.find(flags);
  const plan = dir.plan();
  if (plan === undefined) {
    throw new Fault("NotFound", `${dir.path} is not a cluster; give --dir the folder that "catena up" was given`);
  }
  const wasRunning = await dir.exclusively(() => takeDown(dir, plan));
  say(wasRunning ? `Stopped the cluster in ${dir.path}.` : `The cluster in ${dir.path} was not running.`);
}
