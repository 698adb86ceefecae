import type { ByteString } from "../core/bytes.ts";
import type { Fault } from "../core/errors.ts";
import type { Version } from "../core/version.ts";
import type { EngineSizes } from "./sizes.ts";

/** Gaps that a write, `lose` or a growing truncate leaves read as zeros. All but `remove` create the chunk. */
export type Edit =
  /** `sums` is `sumPages(offset, data).sums`. */
  | { readonly kind: "write"; readonly offset: number; readonly data: Uint8Array; readonly sums: Uint32Array }
  | { readonly kind: "truncate"; readonly length: number }
  /** Zeroes the range, and keeps the length. */
  | { readonly kind: "punch"; readonly offset: number; readonly length: number }
  /** Extends the chunk over the range, whose pages then read as `Corrupt` until each is written whole. */
  | { readonly kind: "lose"; readonly offset: number; readonly length: number }
  | { readonly kind: "attributes"; readonly attributes: ByteString }
  | { readonly kind: "remove" };

export interface ChunkChange {
  readonly key: ByteString;
  /** The committed version that the edits apply to, in order. `NO_VERSION` for an absent chunk. */
  readonly base: Version;
  readonly edits: readonly Edit[];
}

/** Applies whole or not at all. Each key appears once, and every chunk that it leaves takes its version. */
export interface Update {
  readonly version: Version;
  readonly changes: readonly ChunkChange[];
}

export interface ChunkInfo {
  readonly key: ByteString;
  readonly version: Version;
  readonly length: number;
  readonly attributes: ByteString;
}

/** A whole chunk, as one replica hands it to another. */
export interface ChunkImage {
  readonly version: Version;
  readonly attributes: ByteString;
  readonly data: Uint8Array;
  /** The pages, by number, that have no good copy here. Their bytes in `data` are zeros. */
  readonly lost: readonly number[];
}

export interface ChunkBytes {
  /** Shorter than asked where the chunk ends. */
  readonly data: Uint8Array;
  /** Of `data`, derived from the sums made when it was written. Whoever uses the bytes must compare. */
  readonly checksum: number;
  release(): void;
}

/**
 * One target's chunks, and its log of pending updates. Everything that looks at chunks sees
 * committed versions only, as of the call. What is asked of it reaches the disk in the order asked:
 * after a crash it holds a prefix of its history, which includes all that it reported durable.
 * Two things take their place out of turn: an install, shortly before it resolves, and a commit, which may
 * pass updates and notes that are not durable yet. If the index is unreadable, the engine fails, and even
 * `get`, `list` and `commit` throw that fault.
 */
export interface TargetStore {
  /** The owner's own record, such as the chain version. */
  readonly note: Buffer | undefined;
  /** Resolves when durable. */
  saveNote(note: Buffer): Promise<void>;

  /** The last version committed. */
  readonly committed: Version;
  /** Hands over, once, the pending updates found whole at opening, oldest first. They are durable. */
  takeRecovered(): Update[];

  /**
   * Adds an update to the log, and resolves when it is durable, in log order. No key of it may be pending,
   * and every base must match. It borrows the data until it settles. Damage in a base does not fail it:
   * those pages stay damaged. If it rejects, the engine has failed.
   */
  prepare(update: Update): Promise<void>;
  /** Commits the oldest pending update, which must be durable. Visible at once; the mark is flushed soon. */
  commit(version: Version): void;
  /** Drops the pending updates later than `version`, durable or not. Their promises still settle. */
  discardAfter(version: Version): void;
  /** Drops every pending update and sets `committed`, for a target about to resync. */
  restartLog(committed: Version): void;

  get(key: ByteString): ChunkInfo | undefined;
  /** The first `limit` chunks with start <= key < end, in key order. */
  list(start: ByteString, end: ByteString, limit: number): ChunkInfo[];
  /**
   * Reads a chunk that exists. Only partly read pages are checked here, unless `verify` asks for all.
   * Damage gives `Corrupt`, and is reported to `onDamage`. `done` may run before this returns.
   */
  read(
    key: ByteString,
    offset: number,
    length: number,
    verify: boolean,
    done: (result: ChunkBytes | Fault) => void,
  ): void;
  /** The checksum of a chunk's content, mostly from stored sums. Undefined if it is absent or known to be damaged. */
  checksum(key: ByteString): Promise<number | undefined>;

  /** Reads and verifies a whole chunk. Damage is listed in the image, and reported to `onDamage`. */
  exportChunk(key: ByteString): Promise<(ChunkImage & { release(): void }) | undefined>;
  /**
   * Replaces a chunk outside the log, or removes it, borrowing the image. Resolves true once that is visible
   * and durable; false, with nothing changed, if the key is pending or something else changes it first.
   */
  install(key: ByteString, image: ChunkImage | undefined): Promise<boolean>;
}

export interface EngineEvents {
  /** A page does not match its checksum, or is marked lost. */
  onDamage(chain: number, key: ByteString): void;
  /** An I/O error, once. Nothing is written or reported durable afterwards. */
  onFailure(fault: Fault): void;
  /** Whether clients normally read this chunk from another replica, so that it need not be cached here. */
  isReadElsewhere?(chain: number, key: ByteString): boolean;
}

export interface EngineSpace {
  readonly capacity: number;
  readonly used: number;
  /** What new data may take. A reserve lies beyond it, for updates already numbered and for deletes. */
  readonly available: number;
}

/** The chunks on one disk. */
export interface ChunkEngine {
  /** Random, and new each time the disk is formatted. */
  readonly incarnation: ByteString;
  /** Raised durably at every opening. */
  readonly restarts: number;
  /** The chains that have a note here. */
  chains(): number[];
  /** Always the same store for a chain, empty when first used. */
  target(chain: number): TargetStore;
  /** Cheap enough to ask for each update. */
  space(): EngineSpace;
  /** Finishes what is under way and releases the disk. Pending updates stay pending. */
  close(): Promise<void>;
}

/** Whose disk it is. Written when it is formatted, and compared at every opening. */
export interface DiskOwner {
  readonly cluster: string;
  readonly node: string;
  /** The disk's place in its node's list. */
  readonly disk: number;
}

export interface EngineOptions {
  readonly owner: DiskOwner;
  /** The most that chunk data may take. By default, the whole device. */
  readonly capacity?: number;
  readonly sizes?: Partial<EngineSizes>;
}

export interface AuditedEngine extends ChunkEngine {
  /** Reads the whole index, and asserts that each block in use has exactly one owner. For simulations and tests. */
  audit(): { chunks: number; blocks: number; blocksInTransit: number };
}
