import type { ByteString } from "../core/bytes.ts";

export interface IndexEntry {
  readonly key: ByteString;
  readonly value: Buffer;
}

export interface IndexWrite {
  readonly key: ByteString;
  /** Undefined removes the key. */
  readonly value: Buffer | undefined;
}

/**
 * An ordered map on one disk, with one user. Keys have 1 to 1,978 bytes. It touches the disk
 * only once it is used. Failures are `NoSpace` or `DiskFailed` faults.
 */
export interface IndexStore {
  /** The value may be overwritten by the next call. */
  get(key: ByteString): Buffer | undefined;
  /** The first `limit` entries with start <= key < end, in key order. */
  range(start: ByteString, end: ByteString, limit: number): IndexEntry[];
  /** Atomic, and one at a time. Resolves once visible and durable. After `NoSpace` nothing has changed. */
  write(batch: readonly IndexWrite[]): Promise<void>;
  close(): Promise<void>;
}
