import { expectFault, Fault } from "../../core/errors.ts";
import { isCopyBehind } from "../../meta/mirror.ts";
import { withHost } from "../admin.ts";
import { ClusterDir, type DirFlags } from "../cluster-dir.ts";
import { kvDir } from "../job.ts";
import { takeDown } from "../services.ts";
import { hasData, openStore } from "../stores.ts";
import { say, warn } from "../terminal.ts";

export async function run(flags: DirFlags): Promise<void> {
  const dir = ClusterDir.find(flags);
  const plan = dir.plan();
  if (plan === undefined) {
    throw new Fault("NotFound", `${dir.path} is not a cluster; give --dir the folder that "catena up" was given`);
  }
  const wasRunning = await dir.exclusively(async () => {
    const stopped = await takeDown(dir, plan);
    await warnIfUnshipped(dir).catch(expectFault);
    return stopped;
  });
  say(wasRunning ? `Stopped the cluster in ${dir.path}.` : `The cluster in ${dir.path} was not running.`);
}

/** A metadata service ships all as it stops, unless it was dead already or the chains took no writes. */
async function warnIfUnshipped(dir: ClusterDir): Promise<void> {
  const path = kvDir(dir.path, "meta");
  if (!hasData(path)) return;
  const kv = await openStore(path);
  if (!(await withHost((host) => isCopyBehind(host, kv)).finally(() => kv.close()))) return;
  warn(`the latest changes are in ${path} alone; the next ${dir.command("up")} adds them to its second copy`);
}
