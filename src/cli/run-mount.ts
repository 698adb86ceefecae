import { randomBytes } from "node:crypto";
import { ClusterLink } from "../chain/link.ts";
import { Presence } from "../chain/presence.ts";
import { expectFault } from "../core/errors.ts";
import type { Log } from "../core/log.ts";
import { serveDashboard } from "../dashboard/server.ts";
import { FileClient } from "../files/client.ts";
import { mountFileSystem } from "../fuse/mount.ts";
import { deriveCredentials } from "../rpc/credentials.ts";
import { createHost } from "../sys/system.ts";
import type { MountJob, Running } from "./job.ts";
import { lockMountPoint, sourceOf } from "./mounts.ts";

const ANY_PORT = 0;

/** Makes this process a mount. If that fails, nothing is left that keeps the process alive. */
export async function runMount({ cluster, path }: MountJob, log: Log): Promise<Running> {
  await lockMountPoint(path);
  const id = `mount-${randomBytes(4).toString("hex")}`;
  const host = createHost({ log });
  try {
    const credentials = deriveCredentials(cluster.secret, { role: "client", id });
    const link = await ClusterLink.open(host, { managers: cluster.managers, credentials });
    const metrics = await serveDashboard(ANY_PORT, host.metrics);
    const files = new FileClient(link);
    const mount = await mountFileSystem(host, files, { path, source: sourceOf(cluster.id) });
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
