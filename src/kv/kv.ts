/** Transactions over ordered keys, with FoundationDB's model and limits, so that any engine can stand behind them. */
import type { ByteString } from "../core/bytes.ts";
import type { Clock } from "../core/clock.ts";
import { isFault } from "../core/errors.ts";
import type { Metrics } from "../core/metrics.ts";
import { Backoff } from "../core/retry.ts";

/** FoundationDB allows 10,000 bytes; LMDB and PostgreSQL's indexes set this lower bound. */
export const MAX_KEY_BYTES = 1900;
export const MAX_VALUE_BYTES = 100_000;
/** For the keys and values that one transaction writes. */
export const MAX_TRANSACTION_BYTES = 10_000_000;
/** Keys are not empty and sort before this one. The rest are the engine's own. */
export const END_OF_KEYS: ByteString = "\xff";

export interface Pair {
  readonly key: ByteString;
  readonly value: Buffer;
}

/** Every read sees one snapshot, with the transaction's own writes on top. Do not change the values. */
export interface Reads {
  get(key: ByteString): Promise<Buffer | undefined>;
  /** The first `limit` pairs with start <= key < end. Fewer than `limit` means that there are no more. */
  range(start: ByteString, end: ByteString, limit: number): Promise<Pair[]>;
}

/**
 * Commits only if what it read through `get` and `range` still stands. Writes alone never conflict.
 * Past a size limit, a call throws `TooLarge`. Keep it short: FoundationDB ends one after five seconds.
 */
export interface Transaction extends Reads {
  /** Reads that cause no conflict. */
  readonly snapshot: Reads;
  /** Declares a conflict on start <= key < end, as if it had been read. For small ranges: an engine may read it. */
  dependOn(start: ByteString, end: ByteString): Promise<void>;
  /** Keeps `value`, which must not change afterwards. */
  set(key: ByteString, value: Buffer): void;
  clear(key: ByteString): void;
  /** May cost time for each key in the range. */
  clearRange(start: ByteString, end: ByteString): void;
  /** Adds to a counter without reading it. An absent one is zero. See `readCounter`. */
  add(key: ByteString, amount: number): void;
}

/** One try at a transaction. It ends with exactly one call of `commit` or `abort`. */
export interface Attempt extends Transaction {
  /**
   * Resolves once the writes are durable; no reader sees them sooner. `Conflict` means that nothing was written.
   * After `CommitUnknown`, all or none of it was, and that no longer changes.
   */
  commit(): Promise<void>;
  abort(): void;
}

export interface Kv {
  /** The snapshot holds every commit that resolved, in any process, before this call. */
  begin(): Attempt;
  /** Waits for the commits under way. Later use fails with `Closed`. */
  close(): Promise<void>;
}

/** A counter is a signed 64-bit little-endian integer. */
export const COUNTER_BYTES = 8;

export function readCounter(value: Buffer | undefined): number {
  return value === undefined ? 0 : Number(value.readBigInt64LE());
}

const TRANSACTION_PATIENCE_MS = 5000;

/**
 * Runs `body` and commits, again and again while the failure may pass, and then fails with `Unavailable`.
 * It also runs again after a commit of unknown outcome, so `body` must recognise its own work or be safe to repeat.
 * What `body` throws is passed on at once, with nothing written, unless it is a fault that may pass.
 */
export async function transact<T>(
  host: { readonly clock: Clock; readonly metrics: Metrics },
  kv: Kv,
  body: (transaction: Transaction) => Promise<T>,
  patienceMs = TRANSACTION_PATIENCE_MS,
): Promise<T> {
  let backoff: Backoff | undefined;
  for (;;) {
    let open: Attempt | undefined;
    try {
      const attempt = kv.begin();
      open = attempt;
      const result = await body(attempt);
      open = undefined;
      await attempt.commit();
      return result;
    } catch (error) {
      open?.abort();
      const conflict = isFault(error, "Conflict");
      if (conflict) host.metrics.count("kv_conflict");
      if (isFault(error, "CommitUnknown")) host.metrics.count("kv_commit_unknown");
      const first = backoff === undefined;
      backoff ??= new Backoff(host.clock, patienceMs);
      // The winner of a conflict has already committed, so the first retry has nothing to wait for.
      if (!(first && conflict)) await backoff.after(error, "the key-value store");
    }
  }
}
