import { type ByteString, keyAfter, prefixEnd, readOrdered } from "../core/bytes.ts";
import { assert, must } from "../core/errors.ts";
import { bytes } from "../core/layout.ts";
import { NO_VERSION, type Version } from "../core/version.ts";
import type { IndexEntry, IndexStore, IndexWrite } from "../kv/index-store.ts";
import { Bitmap } from "./bitmap.ts";
import { blockClass, blockPlace, CLASS_COUNT, makeBlock } from "./blocks.ts";
import { applyDelta } from "./chunk.ts";
import type { ChunkIndex } from "./chunk-index.ts";
import {
  BITMAP_PREFIX,
  bitmapKey,
  chunkKey,
  type Delta,
  decodeValue,
  type Entry,
  encodeValue,
  type LoggedUpdate,
  TARGET_PREFIX,
  TargetRecord,
  targetKey,
} from "./records.ts";

/** Bitmaps are stored in pieces of this size, so that a checkpoint writes only those that changed. */
const SEGMENT_BYTES = 1024;
const LOAD_PAGE = 256;

export interface TargetState {
  note?: Buffer;
  committed: Version;
  /** Oldest first. */
  readonly pending: LoggedUpdate[];
}

/**
 * All that the journal's entries say, up to the last one appended. The running engine and recovery
 * change it in the same way, through `apply`, and a checkpoint is a copy of it.
 */
export class Ledger {
  readonly chunks: ChunkIndex;
  readonly targets = new Map<number, TargetState>();
  /** For each size class, the blocks of chunks and of pending updates. */
  readonly owned: readonly Bitmap[] = Array.from({ length: CLASS_COUNT }, () => new Bitmap());

  readonly #changedTargets = new Set<number>();
  /** Numbered as blocks are: by class and place. */
  readonly #changedSegments = new Set<number>();

  constructor(store: IndexStore, chunks: ChunkIndex) {
    this.chunks = chunks;
    for (const { key, value } of entriesUnder(store, TARGET_PREFIX)) {
      const { note, committed, pending } = decodeValue(key, TargetRecord, value);
      this.targets.set(readOrdered(key, 1, 4), { note, committed, pending: [...pending] });
    }
    for (const { key, value } of entriesUnder(store, BITMAP_PREFIX)) {
      decodeValue(key, bytes, value).copy(this.#segment(key.charCodeAt(1), readOrdered(key, 2, 4)));
    }
  }

  target(chain: number): TargetState {
    let state = this.targets.get(chain);
    if (state === undefined) {
      state = { note: undefined, committed: NO_VERSION, pending: [] };
      this.targets.set(chain, state);
    }
    return state;
  }

  /** Returns the blocks that lost their owner. */
  apply(entry: Entry): number[] {
    const { chain } = entry;
    const target = this.target(chain);
    const freed: number[] = [];
    this.#changedTargets.add(chain);
    switch (entry.kind) {
      case "prepare":
        for (const { delta } of entry.changes) this.#claim(delta);
        target.pending.push(entry);
        break;
      case "commit": {
        const { version, changes } = must(target.pending.shift(), "a commit has a pending update");
        for (const { key, delta } of changes) this.#replace(chunkKey(chain, key), version, delta, freed);
        target.committed = version;
        break;
      }
      case "discard":
        this.#discard(chain, entry.after, freed);
        break;
      case "restart":
        this.#discard(chain, NO_VERSION, freed);
        target.committed = entry.committed;
        break;
      case "note":
        target.note = entry.note;
        break;
      case "install":
        this.#claim(entry.delta);
        this.#replace(chunkKey(chain, entry.key), entry.version, entry.delta, freed);
        break;
    }
    for (const block of freed) this.#setOwned(block, false);
    return freed;
  }

  /** The targets and bitmaps that have changed since the last call. */
  takeWrites(): IndexWrite[] {
    const writes: IndexWrite[] = [];
    for (const id of this.#changedSegments) {
      const key = bitmapKey(blockClass(id), blockPlace(id));
      writes.push({ key, value: encodeValue(key, bytes, this.#segment(blockClass(id), blockPlace(id))) });
    }
    for (const chain of this.#changedTargets) {
      const key = targetKey(chain);
      writes.push({ key, value: encodeValue(key, TargetRecord, this.target(chain)) });
    }
    this.#changedSegments.clear();
    this.#changedTargets.clear();
    return writes;
  }

  #claim(delta: Delta | undefined): void {
    if (delta?.fresh) this.#setOwned(must(delta.block), true);
  }

  /** The block to free comes from the chunk as it is now, not as it was when the change was prepared. */
  #replace(id: ByteString, version: Version, delta: Delta | undefined, freed: number[]): void {
    const base = this.chunks.get(id);
    if (base || delta) this.chunks.set(id, delta && applyDelta(base, version, delta));
    if (base?.block !== undefined && base.block !== delta?.block) freed.push(base.block);
  }

  #discard(chain: number, after: Version, freed: number[]): void {
    const { pending } = this.target(chain);
    while ((pending.at(-1)?.version ?? NO_VERSION) > after) {
      for (const { key, delta } of must(pending.pop()).changes) {
        if (delta?.block === undefined) continue;
        if (delta.fresh) freed.push(delta.block);
        else {
          // Its append may still be on its way to the block, so those pages count as used.
          const id = chunkKey(chain, key);
          this.chunks.set(id, { ...must(this.chunks.get(id)), extent: delta.extent });
        }
      }
    }
  }

  #setOwned(block: number, owned: boolean): void {
    const bitmap = must(this.owned[blockClass(block)]);
    const place = blockPlace(block);
    assert(bitmap.has(place) !== owned, "a block has one owner at a time");
    bitmap.set(place, owned);
    this.#changedSegments.add(makeBlock(blockClass(block), Math.floor(place / (8 * SEGMENT_BYTES))));
  }

  #segment(sizeClass: number, segment: number): Buffer {
    return must(this.owned[sizeClass]).view(segment * SEGMENT_BYTES, SEGMENT_BYTES);
  }
}

function* entriesUnder(store: IndexStore, prefix: ByteString): Generator<IndexEntry> {
  for (let start = prefix; ;) {
    const entries = store.range(start, prefixEnd(prefix), LOAD_PAGE);
    yield* entries;
    if (entries.length < LOAD_PAGE) return;
    start = keyAfter(must(entries.at(-1)).key);
  }
}
