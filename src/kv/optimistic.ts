/**
 * Serializable transactions for a store that has snapshots and one writer at a time. A transaction buffers its writes
 * and notes what it read. The writer reads the same again: if nothing differs, the transaction might as well have run
 * at that instant. So the store keeps no versions, and processes need share nothing but the store.
 */
import { type ByteString, keyAfter } from "../core/bytes.ts";
import { assert, Fault } from "../core/errors.ts";
import {
  type Attempt,
  COUNTER_BYTES,
  END_OF_KEYS,
  MAX_KEY_BYTES,
  MAX_TRANSACTION_BYTES,
  MAX_VALUE_BYTES,
  type Pair,
  type Reads,
} from "./kv.ts";
import { firstPairs, type Overlay, type View } from "./overlay.ts";

export interface Snapshot {
  readonly view: View;
  release(): void;
}

interface Span {
  readonly start: ByteString;
  readonly end: ByteString;
}

/** A new value, an amount to add, or undefined to clear the key. */
type Write = Buffer | number | undefined;

/** All that a transaction read and means to write. */
export class Proposal {
  readonly keysRead = new Map<ByteString, Buffer | undefined>();
  readonly rangesRead: (Span & { readonly pairs: readonly Pair[] })[] = [];
  /** These are cleared first, and `writes` go on top. */
  readonly cleared: Span[] = [];
  readonly writes = new Map<ByteString, Write>();
  /** Of the keys and values written. */
  bytes = 0;

  /** Applies the writes if every read still stands. Returns whether it did. */
  applyTo(store: Overlay): boolean {
    if (!this.#stands(store)) return false;
    for (const { start, end } of this.cleared) {
      for (const { key } of firstPairs(store, start, end, Infinity)) store.change(key, undefined);
    }
    for (const [key, write] of this.writes) {
      store.change(key, typeof write === "number" ? added(store.get(key), write) : write);
    }
    return true;
  }

  #stands(store: View): boolean {
    for (const [key, value] of this.keysRead) if (!sameValue(store.get(key), value)) return false;
    return this.rangesRead.every(({ start, end, pairs }) => {
      const now = firstPairs(store, start, end, pairs.length + 1);
      return (
        now.length === pairs.length &&
        pairs.every(({ key, value }, i) => key === now[i]?.key && sameValue(value, now[i]?.value))
      );
    });
  }
}

export class OptimisticAttempt implements Attempt {
  readonly #base: Snapshot;
  readonly #submit: (proposal: Proposal) => Promise<void>;
  readonly #proposal = new Proposal();
  #ended = false;

  /** `submit` is called only for a transaction that writes. */
  constructor(base: Snapshot, submit: (proposal: Proposal) => Promise<void>) {
    this.#base = base;
    this.#submit = submit;
  }

  readonly snapshot: Reads = {
    get: async (key) => this.#get(key, false),
    range: async (start, end, limit) => this.#range(start, end, limit, false),
  };

  async get(key: ByteString): Promise<Buffer | undefined> {
    return this.#get(key, true);
  }

  async range(start: ByteString, end: ByteString, limit: number): Promise<Pair[]> {
    return this.#range(start, end, limit, true);
  }

  async dependOn(start: ByteString, end: ByteString): Promise<void> {
    this.#range(start, end, Infinity, true);
  }

  set(key: ByteString, value: Buffer): void {
    if (value.length > MAX_VALUE_BYTES) throw tooLarge("value", MAX_VALUE_BYTES);
    this.#write(key, value, value.length);
  }

  clear(key: ByteString): void {
    this.#write(key, undefined, 0);
  }

  clearRange(start: ByteString, end: ByteString): void {
    this.#checkSpan(start, end);
    if (start >= end) return;
    this.#charge(start.length + end.length);
    const { writes, cleared } = this.#proposal;
    for (const key of writes.keys()) if (start <= key && key < end) writes.delete(key);
    cleared.push({ start, end });
  }

  add(key: ByteString, amount: number): void {
    const { writes } = this.#proposal;
    const before = writes.has(key) ? writes.get(key) : 0;
    this.#write(key, typeof before === "number" ? before + amount : added(before, amount), COUNTER_BYTES);
  }

  async commit(): Promise<void> {
    this.abort();
    if (this.#proposal.bytes > 0) await this.#submit(this.#proposal);
  }

  abort(): void {
    assert(!this.#ended, "a transaction ends once");
    this.#ended = true;
    this.#base.release();
  }

  #get(key: ByteString, conflicts: boolean): Buffer | undefined {
    this.#checkKey(key);
    const { writes, keysRead } = this.#proposal;
    const write = writes.has(key) ? writes.get(key) : NOT_WRITTEN;
    if (write !== NOT_WRITTEN && typeof write !== "number") return write;
    let stored: Buffer | undefined;
    if (!this.#isCleared(key)) {
      stored = this.#base.view.get(key);
      if (conflicts) keysRead.set(key, stored);
    }
    return write === NOT_WRITTEN ? stored : added(stored, write);
  }

  #range(start: ByteString, end: ByteString, limit: number, conflicts: boolean): Pair[] {
    this.#checkSpan(start, end);
    let found: Pair[] = [];
    // The transaction's own clears can thin out a page, so it may take several.
    for (let from = start; from < end && found.length < limit;) {
      const pairs = firstPairs(this.#base.view, from, end, limit);
      const last = pairs[limit - 1];
      const to = last === undefined ? end : keyAfter(last.key);
      if (conflicts) this.#proposal.rangesRead.push({ start: from, end: to, pairs });
      found = found.concat(this.#proposal.bytes === 0 ? pairs : this.#withOwnWrites(pairs, from, to));
      from = to;
    }
    return found.length > limit ? found.slice(0, limit) : found;
  }

  #withOwnWrites(stored: readonly Pair[], start: ByteString, end: ByteString): Pair[] {
    const values = new Map<ByteString, Buffer>();
    for (const { key, value } of stored) if (!this.#isCleared(key)) values.set(key, value);
    for (const [key, write] of this.#proposal.writes) {
      if (key < start || key >= end) continue;
      if (write === undefined) values.delete(key);
      else values.set(key, typeof write === "number" ? added(values.get(key), write) : write);
    }
    return Array.from(values, ([key, value]) => ({ key, value })).sort((a, b) => (a.key < b.key ? -1 : 1));
  }

  #isCleared(key: ByteString): boolean {
    return this.#proposal.cleared.some(({ start, end }) => start <= key && key < end);
  }

  #write(key: ByteString, write: Write, valueBytes: number): void {
    this.#checkKey(key);
    this.#charge(key.length + valueBytes);
    this.#proposal.writes.set(key, write);
  }

  #charge(bytes: number): void {
    if (this.#proposal.bytes + bytes > MAX_TRANSACTION_BYTES) throw tooLarge("transaction", MAX_TRANSACTION_BYTES);
    this.#proposal.bytes += bytes;
  }

  #checkKey(key: ByteString): void {
    assert(!this.#ended && key !== "" && key < END_OF_KEYS, "an open transaction uses a key that is not reserved");
    if (key.length > MAX_KEY_BYTES) throw tooLarge("key", MAX_KEY_BYTES);
  }

  #checkSpan(start: ByteString, end: ByteString): void {
    assert(!this.#ended && end <= END_OF_KEYS, "an open transaction uses a range that is not reserved");
    // One byte more, so that a range can end just after the longest key.
    if (Math.max(start.length, end.length) > MAX_KEY_BYTES + 1) throw tooLarge("key", MAX_KEY_BYTES);
  }
}

const NOT_WRITTEN = Symbol();

export function conflict(): Fault {
  return new Fault("Conflict", "another transaction changed what this one read");
}

function tooLarge(what: string, limit: number): Fault {
  return new Fault("TooLarge", `a ${what} in the key-value store is limited to ${limit} bytes`);
}

function sameValue(a: Buffer | undefined, b: Buffer | undefined): boolean {
  return a === undefined || b === undefined ? a === b : a.equals(b);
}

function added(counter: Buffer | undefined, amount: number): Buffer {
  const sum = Buffer.allocUnsafe(COUNTER_BYTES);
  sum.writeBigInt64LE(BigInt.asIntN(8 * COUNTER_BYTES, (counter?.readBigInt64LE() ?? 0n) + BigInt(amount)));
  return sum;
}
