import { Fault } from "../../core/errors.ts";
import { pathBytes } from "../../files/arguments.ts";
import { readClusterFile } from "../../files/cluster-file.ts";
import { whyNoFuse } from "../../fuse/mount-point.ts";
import { onStopSignal } from "../job.ts";
import { checkFreeMountPoint, spawnMount } from "../mounts.ts";
import { pathOf } from "../operands.ts";
import { type ClusterFlags, isRemote, remotePath } from "../remote.ts";
import { complain, say } from "../terminal.ts";

interface Flags extends ClusterFlags {
  readonly detach?: boolean;
  readonly readOnly?: boolean;
  readonly subdir?: string;
}

export async function run(operands: string[], flags: Flags): Promise<void> {
  const given = operands.at(-1) ?? "";
  const [source, ...extra] = [...operands.slice(0, -1), ...(flags.subdir === undefined ? [] : [flags.subdir])];
  if (given === "" || isRemote(given) || extra.length > 0) {
    throw new Fault(
      "Invalid",
      'give one path to mount on, as in "catena mount mnt" or "catena mount catena:/data mnt"',
    );
  }
  const remote = source === undefined || (source === flags.subdir && !isRemote(source)) ? source : remotePath(source);
  const view = { subdirectory: remote && pathBytes(pathOf(remote)), readOnly: flags.readOnly };
  const cluster = await readClusterFile(flags.cluster);
  const reason = whyNoFuse();
  if (reason !== undefined) throw new Fault("Unsupported", `cannot mount, since ${reason}`);
  const path = await checkFreeMountPoint(given);
  if (flags.detach) return spawnMount(cluster, path, view);

  const [{ runMount }, { openLog }] = await Promise.all([import("../run-mount.ts"), import("../log-file.ts")]);
  const running = await runMount({ role: "mount", cluster, path, ...view }, openLog(process.stderr.fd));
  onStopSignal(running.stop);
  say(`Mounted at ${path}. Unmount it with Ctrl-C.`);
  await running.ended.catch(complain);
  process.exit();
}
