import { Fault } from "../core/errors.ts";
import type { FileClient } from "../files/client.ts";
import { ROOT_INODE } from "../protocol/meta.ts";
import type { SystemHost } from "../sys/system.ts";
import { attach, detach, raiseReadAhead, whyNoFuse } from "./attach.ts";
import { Attachment } from "./attachment.ts";
import { checkMountPoint } from "./mount-point.ts";
import { mountAt } from "./mount-table.ts";
import { READ_AHEAD, Session } from "./session.ts";

export interface MountOptions {
  /** The mount point. It goes through `checkMountPoint`. */
  readonly path: string;
  /** Names the cluster in the list of mounts. */
  readonly source: string;
  /** The inode of the directory to show, if that is not the cluster's root. */
  readonly root?: number;
  readonly readOnly?: boolean;
}

export interface Mount {
  /** The real path of the mount point. */
  readonly path: string;
  /**
   * Settles once the kernel has ended the mount, whoever unmounted it, and its files are closed. Fails if writes were
   * lost that no program was told of: those of a mapping, or of a program that was killed or cut off.
   */
  readonly ended: Promise<void>;
  /**
   * Flushes, unmounts and waits for `ended`. While programs use the mount it fails with `InUse` and goes on serving,
   * unless `force` cuts them off.
   */
  unmount(options?: { readonly force?: boolean }): Promise<void>;
}

/** Resolves once the mount serves. This process must never touch it. Close `files` after `ended`. */
export async function mountFileSystem(host: SystemHost, files: FileClient, options: MountOptions): Promise<Mount> {
  const obstacle = whyNoFuse();
  if (obstacle !== undefined) throw new Fault("Unsupported", `cannot mount: ${obstacle}`);
  const path = await checkMountPoint(options.path);
  const descriptor = await attach(path, options.source, options.readOnly === true);
  const device = mountAt(path)?.device;
  const channel = new Attachment(host, descriptor, options.root ?? ROOT_INODE, device);
  raiseReadAhead(device, READ_AHEAD);
  const session = new Session(host, files, channel);
  const ended = channel.ended.then(() => session.openFiles.closeAll());

  async function unmount({ force = false } = {}): Promise<void> {
    await session.openFiles.flushAll();
    // Someone may have unmounted this one, and mounted another in its place.
    if (channel.isOpen && mountAt(path)?.device === device) await detach(path, force);
    // A copy in another mount namespace would keep the connection up for ever.
    channel.close();
    await Promise.allSettled([ended]);
  }

  try {
    await Promise.race([session.start(), ended]);
  } catch (error) {
    await unmount({ force: true });
    throw error;
  }
  return { path, ended, unmount };
}
