import type { Log } from "../core/log.ts";
import type { Disk } from "./disk.ts";
import type { Host } from "./host.ts";

export type DriverName = "uring" | "plain";

export interface HostOptions {
  readonly log?: Log;
  /** By default CATENA_DRIVER, else io_uring where the kernel allows it. */
  readonly driver?: DriverName;
}

/** The real machine. */
export interface SystemHost extends Host {
  readonly driver: DriverName;
  /** Creates the directory if it is missing. Fails with `InUse` while another process has it. */
  openDisk(path: string): Promise<Disk>;
  /**
   * Calls `onReadable` on each turn of the loop in which `fd` has input or an error, and makes `fd`
   * non-blocking. Keeps the process alive until closed. Close the watch before the descriptor.
   */
  watch(fd: number, onReadable: () => void): { close(): void };
  /** Ends every stream, listener, watch and timer. Disk calls under way still finish. */
  close(): void;
}

export declare function createHost(options?: HostOptions): SystemHost;
