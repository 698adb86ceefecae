import { randomBytes } from "node:crypto";
import { ClusterLink } from "../chain/link.ts";
import { Presence } from "../chain/presence.ts";
import { type ByteString, decodeUtf8, fromByteString } from "../core/bytes.ts";
import { expectFault, Fault } from "../core/errors.ts";
import type { Log } from "../core/log.ts";
import { serveDashboard } from "../dashboard/server.ts";
import { FileClient } from "../files/client.ts";
import { naming } from "../files/path-fault.ts";
import { Paths } from "../files/paths.ts";
import { mountFileSystem } from "../fuse/mount.ts";
import { ROOT_INODE } from "../protocol/meta.ts";
import { deriveCredentials } from "../rpc/credentials.ts";
import { createHost } from "../sys/system.ts";
import type { MountJob, Running } from "./job.ts";
import { lockMountPoint, sourceOf } from "./mounts.ts";
import { printable } from "./terminal.ts";

const ANY_PORT = 0;
/** Of a subdirectory's path, in the list of mounts. */
const LONGEST_SHOWN = 255;

/** Mounting all of the cluster needs no metadata service. */
async function findRoot(files: FileClient, path: ByteString): Promise<{ root: number; shown: string }> {
  if (path === "/") return { root: ROOT_INODE, shown: "" };
  return naming("mount", [fromByteString(path)], async () => {
    const paths = new Paths(files);
    const { id, type } = await paths.inode(path, true);
    if (type !== "directory") throw new Fault("NotDirectory", "it is not a directory");
    return { root: id, shown: printable(decodeUtf8(await paths.direct(path))).slice(0, LONGEST_SHOWN) };
  });
}

/** Makes this process a mount. If that fails, nothing is left that keeps the process alive. */
export async function runMount({ cluster, path, subdirectory = "/", readOnly }: MountJob, log: Log): Promise<Running> {
  await lockMountPoint(path);
  const id = `mount-${randomBytes(4).toString("hex")}`;
  const host = createHost({ log });
  try {
    const credentials = deriveCredentials(cluster.secret, { role: "client", id });
    const link = await ClusterLink.open(host, { managers: cluster.managers, credentials });
    const metrics = await serveDashboard(ANY_PORT, host.metrics);
    const files = new FileClient(link);
    const { root, shown } = await findRoot(files, subdirectory);
    const mount = await mountFileSystem(host, files, { path, source: sourceOf(cluster.id, shown), root, readOnly });
    const presence = new Presence(link, { id, role: "mount", address: "", pid: process.pid, metrics, dir: path });
    let wasBusy = false;
    return {
      ended: mount.ended.finally(() => files.close()).finally(() => presence.close()),
      stop() {
        mount.unmount({ force: wasBusy }).catch((error) => {
          wasBusy = true;
          log.warn({ cause: expectFault(error).message }, "still mounted; a second signal cuts its programs off");
        });
      },
    };
  } catch (error) {
    host.close();
    throw error;
  }
}
