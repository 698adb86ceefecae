import { KiB, MiB } from "../core/bytes.ts";

/** A storage node's bounds and rates. */
export interface StorageLimits {
  /** A head numbers no more updates while its chain has this many pending, or they take this many bytes of disk. */
  readonly pendingUpdates: number;
  readonly pendingBytes: number;
  /** Waiting requests join one update until it has this many bytes. */
  readonly mergedBytes: number;
  /** For the client updates that all of a node's heads hold. Past it, they answer `Busy`. */
  readonly admittedBytes: number;
  /** A chain remembers each update's outcome for at least this long. */
  readonly retryMemoryMs: number;
  /** The chunks that a resync compares, and a scrub lists, at once. */
  readonly pageChunks: number;
  /** For all of a node's resyncs together. */
  readonly resyncCopies: number;
  readonly resyncBytesPerSecond: number;
  /** For each disk. */
  readonly scrubBytesPerSecond: number;
  readonly firstScrubMs: number;
  /** Between the end of one scrub of a disk and the start of the next. */
  readonly scrubPauseMs: number;
  /** A disk that finishes no write in this time has failed. Under a client's patience. */
  readonly hungDiskMs: number;
  /** How often a failed disk is checked for having been replaced. */
  readonly replacementCheckMs: number;
}

const MINUTE_MS = 60_000;

export const DEFAULT_LIMITS: StorageLimits = {
  pendingUpdates: 16,
  pendingBytes: 8 * MiB,
  mergedBytes: 4 * MiB,
  admittedBytes: 256 * MiB,
  retryMemoryMs: 10 * MINUTE_MS,
  pageChunks: 512,
  resyncCopies: 16,
  resyncBytesPerSecond: 400 * MiB,
  scrubBytesPerSecond: 16 * MiB,
  firstScrubMs: 10 * MINUTE_MS,
  scrubPauseMs: 24 * 60 * MINUTE_MS,
  hungDiskMs: 30_000,
  replacementCheckMs: 2000,
};

/** What a request or a chunk counts for in a bound or a rate, beside its data. */
export const OVERHEAD_BYTES = 4 * KiB;
