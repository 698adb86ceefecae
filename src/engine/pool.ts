import { assert, isFault } from "../core/errors.ts";
import { Bitmap } from "./bitmap.ts";
import { type BlockFiles, blockPlace, classBytes, makeBlock, POOL_FILE_BYTES, pagePosition } from "./blocks.ts";
import type { Reserve } from "./reserve.ts";
import type { EngineSizes } from "./sizes.ts";

/** A pool grows by this share of its size, within `growthBytes`. */
const GROWTH_SHARE = 1 / 4;

/** The blocks of one size class. It takes space from the device in slabs, and gives back the empty ones. */
export class Pool {
  /** Blocks that a chunk or a pending update owns, and those on their way to or from an owner. */
  readonly busy: Bitmap;
  usedBytes: number;

  readonly #class: number;
  readonly #files: BlockFiles;
  readonly #reserve: Reserve;
  readonly #sizes: EngineSizes;
  readonly #slabBytes: number;
  readonly #slabBlocks: number;
  /** Slabs that hold space on the device, or are gaining or losing it. */
  readonly #backed = new Bitmap();
  #firstUnbacked = 0;
  /** Slabs with a free block. The last is tried first, since overwriting is faster than writing new space. */
  #open: number[] = [];
  readonly #isOpen = new Bitmap();
  /** Each empty slab, and whether it has stayed so since the last sweep. */
  readonly #empty = new Map<number, boolean>();
  /** Unbacked slabs that may still hold space, such as those that were empty at opening. */
  readonly #leftovers: [first: number, count: number][] = [];
  #growing: Promise<void> | undefined;

  constructor(sizeClass: number, busy: Bitmap, files: BlockFiles, reserve: Reserve, sizes: EngineSizes) {
    this.#class = sizeClass;
    this.#files = files;
    this.#reserve = reserve;
    this.#sizes = sizes;
    this.#slabBytes = Math.max(sizes.slabBytes, classBytes(sizeClass));
    this.#slabBlocks = this.#slabBytes / classBytes(sizeClass);
    this.busy = busy;
    this.usedBytes = busy.count() * classBytes(sizeClass);

    const slabs = Math.ceil(files.initialBytes(sizeClass) / this.#slabBytes);
    for (let slab = 0; slab < slabs; slab++) if (this.#find(true, slab) < 0) this.#extendRun(this.#leftovers, slab);
    for (let place = busy.find(true, 0, busy.limit); place >= 0;) {
      const slab = Math.floor(place / this.#slabBlocks);
      this.#backed.set(slab, true);
      if (this.#find(false, slab) >= 0) this.#markOpen(slab);
      place = busy.find(true, (slab + 1) * this.#slabBlocks, busy.limit);
    }
  }

  get emptyBytes(): number {
    return this.#empty.size * this.#slabBytes;
  }

  get needsSweep(): boolean {
    return this.#empty.size > 0 || this.#leftovers.length > 0;
  }

  /** Undefined if the pool must grow first. */
  take(): number | undefined {
    const slab = this.#open.at(-1);
    if (slab === undefined) return undefined;
    const place = this.#find(false, slab);
    this.busy.set(place, true);
    this.usedBytes += classBytes(this.#class);
    this.#empty.delete(slab);
    if (this.busy.find(false, place, (slab + 1) * this.#slabBlocks) < 0) {
      this.#open.pop();
      this.#isOpen.set(slab, false);
    }
    return makeBlock(this.#class, place);
  }

  release(block: number): void {
    const place = blockPlace(block);
    const slab = Math.floor(place / this.#slabBlocks);
    assert(this.busy.has(place), "a block is released once");
    this.busy.set(place, false);
    this.usedBytes -= classBytes(this.#class);
    this.#markOpen(slab);
    if (this.#find(true, slab) < 0) this.#empty.set(slab, false);
  }

  /** Callers that overlap share one growth. */
  grow(): Promise<void> {
    this.#growing ??= this.#grow().finally(() => {
      this.#growing = undefined;
    });
    return this.#growing;
  }

  async #grow(): Promise<void> {
    const wanted = Math.min(this.usedBytes * GROWTH_SHARE, this.#sizes.growthBytes, this.#reserve.spareBytes);
    const most = Math.floor(wanted / this.#slabBytes);
    try {
      if (most > 1) return await this.#back(most);
    } catch (error) {
      if (!isFault(error, "NoSpace")) throw error;
    }
    // Only what is needed now may draw on the reserve.
    await this.#reserve.withRoom(async () => (this.#open.length > 0 ? undefined : this.#back(1)));
  }

  async #back(most: number): Promise<void> {
    const first = this.#backed.find(false, this.#firstUnbacked, Infinity);
    let count = 1;
    while (count < most && !this.#backed.has(first + count) && !this.#startsFile(first + count)) count++;
    this.#firstUnbacked = first;
    this.#setBacked(first, count, true);
    try {
      const block = this.#firstBlock(first);
      const file = await this.#files.open(block);
      await file.allocate(pagePosition(block, 0), count * this.#slabBytes);
    } catch (error) {
      this.#setBacked(first, count, false);
      // A failed allocation may keep what it got.
      if (count > 1) this.#leftovers.push([first, count]);
      throw error;
    }
    this.#reserve.spend(count * this.#slabBytes);
    const freed = this.#open.splice(0);
    for (let slab = first + count - 1; slab >= first; slab--) {
      this.#markOpen(slab);
      this.#empty.set(slab, false);
    }
    this.#open = this.#open.concat(freed);
  }

  /** Gives back the slabs that have stayed empty since the last sweep, or all empty ones. True if there were any. */
  async sweep(all: boolean): Promise<boolean> {
    const slabs: number[] = [];
    for (const [slab, idle] of this.#empty) {
      if (all || idle) slabs.push(slab);
      else this.#empty.set(slab, true);
    }
    for (const slab of slabs) {
      this.#empty.delete(slab);
      this.#isOpen.set(slab, false);
    }
    if (slabs.length > 0) this.#open = this.#open.filter((slab) => this.#isOpen.has(slab));
    const knownBytes = slabs.length * this.#slabBytes;

    for (const [first, count] of this.#leftovers.splice(0)) {
      for (let slab = first; slab < first + count; slab++) if (!this.#backed.has(slab)) slabs.push(slab);
    }
    const runs: [number, number][] = [];
    for (const slab of [...new Set(slabs)].sort((a, b) => a - b)) this.#extendRun(runs, slab);
    for (const [first, count] of runs) this.#setBacked(first, count, true);
    for (const [first, count] of runs) {
      const block = this.#firstBlock(first);
      const file = await this.#files.open(block);
      await file.deallocate(pagePosition(block, 0), count * this.#slabBytes);
      this.#setBacked(first, count, false);
    }
    this.#reserve.spend(-knownBytes);
    return runs.length > 0;
  }

  #find(busy: boolean, slab: number): number {
    return this.busy.find(busy, slab * this.#slabBlocks, (slab + 1) * this.#slabBlocks);
  }

  #firstBlock(slab: number): number {
    return makeBlock(this.#class, slab * this.#slabBlocks);
  }

  #startsFile(slab: number): boolean {
    return (slab * this.#slabBytes) % POOL_FILE_BYTES === 0;
  }

  #extendRun(runs: [number, number][], slab: number): void {
    const last = runs.at(-1);
    if (last && last[0] + last[1] === slab && !this.#startsFile(slab)) last[1]++;
    else runs.push([slab, 1]);
  }

  #markOpen(slab: number): void {
    if (!this.#isOpen.has(slab)) this.#open.push(slab);
    this.#isOpen.set(slab, true);
  }

  #setBacked(first: number, count: number, backed: boolean): void {
    for (let slab = first; slab < first + count; slab++) this.#backed.set(slab, backed);
    if (!backed) this.#firstUnbacked = Math.min(this.#firstUnbacked, first);
  }
}
