import type { Fault } from "../core/errors.ts";

/**
 * A file on a disk. No call blocks the loop. Calls in flight together finish in any order, and
 * borrow their buffers until they do. Failures are `NoSpace` or `DiskFailed` faults.
 * A power cut may drop, or tear by 512-byte sector, whatever was not flushed.
 */
export interface DiskFile {
  /** The length when it was opened. */
  readonly initialLength: number;
  /** Fills all of `into`, with zeros past the end. `done` never runs before the call returns. */
  read(into: Uint8Array, position: number, done: (fault: Fault | undefined) => void): void;
  /** Writes all of `parts`, one after another. `unread` says that they are not worth keeping in memory. */
  write(parts: readonly Uint8Array[], position: number, unread?: boolean): Promise<void>;
  /** Makes durable every write and allocation that finished before this call. */
  flush(): Promise<void>;
  /** Reserves space, extending the file if need be. New bytes read as zeros. */
  allocate(position: number, length: number): Promise<void>;
  /** Gives space back to the device and keeps the length. The bytes then read as zeros. */
  deallocate(position: number, length: number): Promise<void>;
  close(): Promise<void>;
}

export interface DiskSpace {
  readonly capacity: number;
  readonly available: number;
}

/** A directory that this process alone uses, from when it is opened until `close`. */
export interface Disk {
  /** For messages. */
  readonly path: string;
  /** Creates the file if it is missing, with its name durable. A `journal` is flushed after every write, and seldom read. */
  open(name: string, use?: "journal"): Promise<DiskFile>;
  list(): Promise<string[]>;
  /** Of the device, which other programs may share. */
  space(): Promise<DiskSpace>;
  close(): Promise<void>;
}
