import { type ByteString, keyAfter } from "../core/bytes.ts";
import { must } from "../core/errors.ts";
import type { IndexEntry, IndexStore } from "../kv/index-store.ts";
import type { Chunk } from "./chunk.ts";
import type { Health } from "./health.ts";
import { ChunkRecord, decodeValue } from "./records.ts";

/** Roughly what a record takes in memory, beyond its strings and sums. */
const RECORD_OVERHEAD_BYTES = 400;
const MAX_SCAN_PAGE = 1024;

/** An index key, and its chunk or null if that was removed. */
export type Changed = readonly [id: ByteString, chunk: Chunk | null];

const weigh = (id: ByteString, chunk: Chunk | null): number =>
  RECORD_OVERHEAD_BYTES + id.length + (chunk ? chunk.attributes.length + chunk.sums.byteLength : 0);

/** The committed chunks: the last checkpoint's, under those changed since. Reads throw if the store fails. */
export class ChunkIndex {
  changedBytes = 0;

  readonly #store: IndexStore;
  readonly #health: Health;
  readonly #cacheBytes: number;
  /** An entry leaves only once the store has it, so a read can never bring back an older one. */
  readonly #changed = new Map<ByteString, Chunk | null>();
  /** The keys of `#changed`, in order. */
  #changedIds: ByteString[] = [];
  /** The cache has two generations. When the young one is full, the old one is dropped. */
  #young = new Map<ByteString, Chunk>();
  #old = new Map<ByteString, Chunk>();
  #youngBytes = 0;

  constructor(store: IndexStore, health: Health, cacheBytes: number) {
    this.#store = store;
    this.#health = health;
    this.#cacheBytes = cacheBytes;
  }

  get changedCount(): number {
    return this.#changed.size;
  }

  get(id: ByteString): Chunk | undefined {
    const recent = this.#young.get(id) ?? this.#changed.get(id);
    if (recent !== undefined) return recent ?? undefined;
    const chunk = this.#old.get(id) ?? this.#fetch(id);
    if (chunk) this.#cache(id, chunk);
    return chunk;
  }

  set(id: ByteString, chunk: Chunk | undefined): void {
    const before = this.#changed.get(id);
    if (before === undefined) {
      this.#changedIds.splice(this.#rank(id), 0, id);
      this.#young.delete(id);
      this.#old.delete(id);
    } else this.changedBytes -= weigh(id, before);
    this.#changed.set(id, chunk ?? null);
    this.changedBytes += weigh(id, chunk ?? null);
  }

  /** The chunks with start <= id < end, in order. Nothing may change meanwhile. `expected` sizes the first read. */
  *scan(start: ByteString, end: ByteString, expected: number): Generator<[ByteString, Chunk]> {
    const stored = this.#scanStore(start, end, expected);
    let entry = stored.next().value;
    for (let rank = this.#rank(start); ; rank++) {
      const next = this.#changedIds[rank];
      const id = next !== undefined && next < end ? next : end;
      for (; entry && entry.key <= id; entry = stored.next().value) {
        const { key, value } = entry;
        if (key < id) yield [key, this.#guard(() => decodeValue(key, ChunkRecord, value))];
      }
      if (id === end) return;
      const chunk = this.#changed.get(id);
      if (chunk) yield [id, chunk];
    }
  }

  /** What a checkpoint must store, in key order. */
  changes(): Changed[] {
    return this.#changedIds.map((id) => [id, must(this.#changed.get(id))]);
  }

  /** Forgets what a checkpoint has stored, and the patches that it has written to their blocks. */
  stored(changes: readonly Changed[]): void {
    for (const [id, chunk] of changes) {
      const current = must(this.#changed.get(id));
      if (current === chunk) {
        this.#changed.delete(id);
        this.changedBytes -= weigh(id, chunk);
        if (chunk) this.#cache(id, { ...chunk, patches: undefined });
      } else if (current?.patches && chunk?.patches) {
        const later = [...current.patches].filter(([page, data]) => chunk.patches?.get(page) !== data);
        this.#changed.set(id, { ...current, patches: new Map(later) });
      }
    }
    this.#changedIds = this.#changedIds.filter((id) => this.#changed.has(id));
  }

  #fetch(id: ByteString): Chunk | undefined {
    return this.#guard(() => {
      const value = this.#store.get(id);
      return value && { ...decodeValue(id, ChunkRecord, value), patches: undefined };
    });
  }

  *#scanStore(start: ByteString, end: ByteString, expected: number): Generator<IndexEntry, undefined> {
    for (let from = start, wanted = expected; from < end; wanted *= 2) {
      const limit = Math.min(wanted, MAX_SCAN_PAGE);
      const entries = this.#guard(() => this.#store.range(from, end, limit));
      yield* entries;
      if (entries.length < limit) return;
      from = keyAfter(must(entries.at(-1)).key);
    }
  }

  #guard<T>(read: () => T): T {
    try {
      return read();
    } catch (error) {
      throw this.#health.fail(error);
    }
  }

  #cache(id: ByteString, chunk: Chunk): void {
    this.#young.set(id, chunk);
    this.#youngBytes += weigh(id, chunk);
    if (this.#youngBytes < this.#cacheBytes / 2) return;
    this.#old = this.#young;
    this.#young = new Map();
    this.#youngBytes = 0;
  }

  /** How many changed ids sort before this one. */
  #rank(id: ByteString): number {
    let low = 0;
    for (let high = this.#changedIds.length; low < high;) {
      const middle = (low + high) >>> 1;
      if (must(this.#changedIds[middle]) < id) low = middle + 1;
      else high = middle;
    }
    return low;
  }
}
