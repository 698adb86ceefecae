import { Fault } from "../../core/errors.ts";
import { readClusterFile } from "../../files/cluster-file.ts";
import { whyNoFuse } from "../../fuse/mount-point.ts";
import { onStopSignal } from "../job.ts";
import { checkFreeMountPoint, spawnMount } from "../mounts.ts";
import { complain, say } from "../terminal.ts";

export async function run(given: string, flags: { cluster?: string; detach?: boolean }): Promise<void> {
  const cluster = await readClusterFile(flags.cluster);
  const reason = whyNoFuse();
  if (reason !== undefined) throw new Fault("Unsupported", `cannot mount, since ${reason}`);
  const path = await checkFreeMountPoint(given);
  if (flags.detach) return spawnMount(cluster, path);

  const [{ runMount }, { openLog }] = await Promise.all([import("../run-mount.ts"), import("../log-file.ts")]);
  const running = await runMount({ role: "mount", cluster, path }, openLog(process.stderr.fd));
  onStopSignal(running.stop);
  say(`Mounted at ${path}. Unmount it with Ctrl-C.`);
  await running.ended.catch(complain);
  process.exit();
}
