import type { ByteString } from "../core/bytes.ts";
import type { ChunkSummary, Condition, UpdateRequest, WireChange } from "../protocol/chunks.ts";

export type Change =
  | { readonly kind: "write"; readonly key: ByteString; readonly offset: number; readonly data: Uint8Array }
  | { readonly kind: "append"; readonly key: ByteString; readonly data: Uint8Array }
  | Exclude<WireChange, { kind: "write" | "append" }>;

export type UpdateOptions = Pick<UpdateRequest, "fromReserve">;

export interface UpdateResult {
  /** Where the last append began. */
  readonly appendedAt: number;
  /** A `removeRange` reached its limit: send it again. */
  readonly more: boolean;
}

export interface ChunkRead {
  readonly chain: number;
  readonly key: ByteString;
  readonly offset: number;
  /** Bytes are received straight into it. */
  readonly into: Uint8Array;
  readonly relaxed?: boolean;
}

/** The length that a read reports for a chunk that does not exist. */
export const ABSENT = -1;

/**
 * Chunks, wherever their chains are. Each call routes, batches and retries by itself, takes effect at
 * most once, and fails with `Unavailable` once its patience runs out. Buffers are borrowed until it settles.
 */
export interface Chains {
  /** Atomic. Resolves once it is durable at every serving target, and at two unless the chain has one. */
  update(
    chain: number,
    changes: readonly Change[],
    conditions?: readonly Condition[],
    options?: UpdateOptions,
  ): Promise<UpdateResult>;
  /** Resolves with how many checked bytes each read got, which is fewer where the chunk ends, or `ABSENT`. */
  read(reads: readonly ChunkRead[]): Promise<number[]>;
  /** The first `limit` chunks with start <= key < end. */
  list(chain: number, start: ByteString, end: ByteString, limit: number): Promise<readonly ChunkSummary[]>;
}
