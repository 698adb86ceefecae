import type { FileClient } from "../files/client.ts";
import type { SystemHost } from "../sys/system.ts";

export interface MountOptions {
  /** The mount point. It goes through `checkMountPoint`. */
  readonly path: string;
  /** Names the cluster in the list of mounts. */
  readonly source: string;
}

export interface Mount {
  /** The real path of the mount point. */
  readonly path: string;
  /** Resolves once the kernel has ended the mount, whoever unmounted it, and its files are closed. */
  readonly ended: Promise<void>;
  /**
   * Flushes, unmounts and waits for `ended`. While programs use the mount it fails with `InUse` and goes on serving,
   * unless `force` cuts them off.
   */
  unmount(options?: { readonly force?: boolean }): Promise<void>;
}

/** Resolves once the mount serves. This process must never touch it. Close `files` after `ended`. */
export declare function mountFileSystem(host: SystemHost, files: FileClient, options: MountOptions): Promise<Mount>;
