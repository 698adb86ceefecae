import { KiB, MiB } from "../../src/core/bytes.ts";
import { assert, Fault } from "../../src/core/errors.ts";
import type { Random } from "../../src/core/random.ts";
import type { EngineSizes } from "../../src/engine/sizes.ts";
import type { IndexStore, IndexWrite } from "../../src/kv/index-store.ts";
import type { Disk, DiskFile } from "../../src/sys/disk.ts";
import type { Host } from "../../src/sys/host.ts";

/** Small enough that a short run takes checkpoints, evicts records and gives slabs back. */
export const TINY_SIZES: EngineSizes = {
  journalBytes: 64 * KiB,
  journalAlignBytes: 512,
  smallBytes: 8 * KiB,
  lazyMs: 10,
  dirtyChunks: 32,
  cacheBytes: 16 * KiB,
  slabBytes: 16 * KiB,
  growthBytes: 64 * KiB,
  idleMs: 500,
  ballastBytes: 512 * KiB,
  headroomBytes: 256 * KiB,
};

const SECTOR = 512;
const PAGE = 4 * KiB;
const ZEROS = Buffer.alloc(PAGE);

/** Pages are never changed, only replaced. A missing one holds zeros. */
type Pages = Map<number, Buffer>;

function setPage(pages: Pages, page: number, image: Buffer): void {
  if (image === ZEROS) pages.delete(page);
  else pages.set(page, image);
}

function pagesOf(position: number, length: number): number[] {
  const pages = [];
  for (let page = Math.floor(position / PAGE); page * PAGE < position + length; page++) pages.push(page);
  return pages;
}

class FakeFile {
  cached: Pages = new Map();
  readonly durable: Pages = new Map();
  unflushed: { page: number; image: Buffer; order: number }[] = [];
  readonly allocated = new Set<number>();
  /** The device's count of flushes when each page was last written. */
  readonly writtenAt = new Map<number, number>();
  changes = 0;
  length = 0;
  durableLength = 0;

  read(into: Uint8Array, position: number): void {
    for (let at = 0; at < into.length;) {
      const image = this.cached.get(Math.floor((position + at) / PAGE)) ?? ZEROS;
      at += image.copy(into, at, (position + at) % PAGE);
    }
  }

  replace(page: number, image: Buffer): void {
    setPage(this.cached, page, image);
    this.unflushed.push({ page, image, order: this.changes++ });
  }

  write(data: Buffer, position: number): void {
    for (let at = 0; at < data.length;) {
      const page = Math.floor((position + at) / PAGE);
      const image = Buffer.from(this.cached.get(page) ?? ZEROS);
      at += data.copy(image, (position + at) % PAGE, at);
      this.replace(page, image.equals(ZEROS) ? ZEROS : image);
    }
  }
}

export interface DeviceOptions {
  readonly path?: string;
  readonly capacity?: number;
  /** Calls take up to this long, and flushes up to four times as long. */
  readonly latencyMs?: number;
}

export type Operation = "read" | "write" | "flush" | "allocate" | "index";

/** A disk and its page cache, which outlive the processes that use them. */
export class FakeDevice {
  readonly path: string;
  readonly capacity: number;
  latencyMs: number;
  /** Asked as each call completes: true gives it an I/O error. A failed flush loses its pages, as on Linux. */
  failing: (operation: Operation, file: string) => boolean = () => false;
  /** Space that other programs hold. */
  foreignBytes = 0;
  readonly counts = { flushes: 0, readBytes: 0, writtenBytes: 0, indexReads: 0 };

  readonly #random: Pick<Random, "below">;
  readonly #files = new Map<string, FakeFile>();
  readonly #values = new Map<string, Buffer>();
  #keys: string[] = [];
  #indexBytes = 0;
  /** What each call in flight may still do if its process dies. Undefined while no process has the device. */
  #inFlight: Set<{ interrupt?: () => void }> | undefined;

  constructor(random: Pick<Random, "below">, options: DeviceOptions = {}) {
    this.#random = random;
    this.path = options.path ?? "/fake/disk";
    this.capacity = options.capacity ?? 1024 * MiB;
    this.latencyMs = options.latencyMs ?? 0.5;
  }

  get usedBytes(): number {
    let used = this.#indexBytes;
    for (const file of this.#files.values()) used += file.allocated.size * PAGE;
    return used;
  }

  get inUse(): boolean {
    return this.#inFlight !== undefined;
  }

  get availableBytes(): number {
    return Math.max(0, this.capacity - this.usedBytes - this.foreignBytes);
  }

  /** Gives the device to a process, until it closes the disk or crashes. */
  attach(host: Pick<Host, "clock">): { disk: Disk; index: IndexStore } {
    if (this.#inFlight) throw new Fault("InUse", `${this.path} is in use by another server: stop that one first`);
    const inFlight = new Set<{ interrupt?: () => void }>();
    this.#inFlight = inFlight;

    const later = (slowness: number, finish: () => void, interrupt?: () => void): void => {
      if (this.#inFlight !== inFlight) return;
      const call = { interrupt };
      inFlight.add(call);
      host.clock.after((slowness * this.latencyMs * (1 + this.#random.below(100))) / 100, () => {
        if (inFlight.delete(call)) finish();
      });
    };
    const call = <T>(slowness: number, effect: () => T, interrupt?: () => void): Promise<T> =>
      new Promise((resolve, reject) => {
        const finish = (): void => {
          try {
            resolve(effect());
          } catch (error) {
            reject(error);
          }
        };
        later(slowness, finish, interrupt);
      });

    const openFile = (name: string): DiskFile => {
      const file = this.#file(name);
      let flushFailed = false;
      return {
        initialLength: file.length,
        read: (into, position, done) => {
          // The bytes may be those of any moment while the call is in flight.
          const early = this.#random.below(4) === 0;
          if (early) file.read(into, position);
          later(1, () => {
            if (!early) file.read(into, position);
            this.counts.readBytes += into.length;
            done(this.failing("read", name) ? this.#ioError("read") : undefined);
          });
        },
        write: (parts, position) =>
          call(
            1,
            () => this.#write(name, Buffer.concat(parts), position),
            () => {
              const data = Buffer.concat(parts);
              this.#write(name, data.subarray(0, SECTOR * this.#random.below(2 + (data.length >>> 9))), position);
            },
          ),
        flush: () => {
          const { changes, length } = file;
          return call(4, () => {
            if (flushFailed) throw this.#ioError("flush");
            flushFailed = true;
            this.#flush(name, changes, length);
            flushFailed = false;
          });
        },
        allocate: (position, length) =>
          call(1, () => {
            this.#check("allocate", name);
            this.#allocate(file, position, length);
          }),
        deallocate: (position, length) =>
          call(1, () => {
            this.#check("allocate", name);
            assert(position % PAGE === 0 && length % PAGE === 0, "whole pages are given back");
            for (const page of pagesOf(position, length)) {
              file.allocated.delete(page);
              if (file.cached.has(page)) file.replace(page, ZEROS);
            }
          }),
        close: async () => {},
      };
    };

    const disk: Disk = {
      path: this.path,
      open: (name) => call(1, () => openFile(name)),
      list: () => call(1, () => [...this.#files.keys(), ...(this.#keys.length > 0 ? ["index"] : [])]),
      space: () => call(1, () => ({ capacity: this.capacity, available: this.availableBytes })),
      close: async () => {
        if (this.#inFlight === inFlight) this.crash();
      },
    };
    const index: IndexStore = {
      get: (key) => {
        this.counts.indexReads++;
        return this.#values.get(key);
      },
      range: (start, end, limit) => {
        const first = this.#rank(start);
        const keys = this.#keys.slice(first, Math.min(first + limit, this.#rank(end)));
        this.counts.indexReads += keys.length;
        return keys.map((key) => ({ key, value: this.#values.get(key) as Buffer }));
      },
      write: (batch) =>
        call(
          8,
          () => this.#writeIndex(batch),
          () => this.#random.below(2) === 0 && this.#writeIndex(batch),
        ),
      close: async () => {},
    };
    return { disk, index };
  }

  /** The process dies. Its writes in flight land in part, and the page cache survives. */
  crash(): void {
    const inFlight = this.#inFlight;
    this.#inFlight = undefined;
    for (const call of inFlight ?? []) {
      try {
        call.interrupt?.();
      } catch (error) {
        if (!(error instanceof Fault)) throw error;
      }
    }
    inFlight?.clear();
  }

  /** A crash that also drops, keeps or tears what was not flushed. By default each file draws its own fate. */
  powerCut(fate?: (file: string) => "drop" | "keep" | "tear"): void {
    this.crash();
    for (const [name, file] of this.#files) {
      const chosen = fate?.(name) ?? (["drop", "keep", "tear"] as const)[this.#random.below(3)];
      for (const { page, image } of chosen === "drop" ? [] : file.unflushed) {
        const mixed = Buffer.from(file.durable.get(page) ?? ZEROS);
        for (let at = 0; at < PAGE; at += SECTOR) {
          if (chosen === "keep" || this.#random.below(4) > 0) image.copy(mixed, at, at, at + SECTOR);
        }
        setPage(file.durable, page, mixed.equals(ZEROS) ? ZEROS : mixed);
      }
      file.unflushed = [];
      file.cached = new Map(file.durable);
      file.length = file.durableLength = chosen === "drop" ? file.durableLength : file.length;
    }
  }

  /**
   * Flips a bit somewhere in the files whose names match, and says whether it found a page to spoil. It spares
   * pages written during the last `spareFlushes` flushes: no engine can tell rot in its very last write from a tear.
   */
  rot(names = /^blocks/, spareFlushes = 24): boolean {
    const candidates = [];
    for (const [name, file] of this.#files) {
      if (!names.test(name)) continue;
      for (const page of file.durable.keys()) {
        if ((file.writtenAt.get(page) ?? 0) + spareFlushes <= this.counts.flushes) candidates.push({ name, page });
      }
    }
    if (candidates.length === 0) return false;
    const { name, page } = candidates[this.#random.below(candidates.length)];
    this.flip(name, page * PAGE + this.#random.below(PAGE));
    return true;
  }

  /** Flips one bit of a byte, on the medium and in the cache. */
  flip(name: string, position: number): void {
    const file = this.#file(name);
    const page = Math.floor(position / PAGE);
    const bit = 1 << this.#random.below(8);
    for (const pages of [file.cached, file.durable]) {
      const image = Buffer.from(pages.get(page) ?? ZEROS);
      image[position % PAGE] ^= bit;
      pages.set(page, image);
    }
  }

  /** Where `bytes`, which must lie within one page, are stored. */
  find(bytes: Uint8Array): { name: string; position: number }[] {
    const places = [];
    for (const [name, file] of this.#files) {
      for (const [page, image] of file.cached) {
        const at = image.indexOf(bytes);
        if (at >= 0) places.push({ name, position: page * PAGE + at });
      }
    }
    return places;
  }

  /** Something else takes all the free space but `leaving`. Set `foreignBytes` to 0 to undo it. */
  fill(leaving = 0): void {
    this.foreignBytes = Math.max(0, this.capacity - this.usedBytes - leaving);
  }

  /** Returns the way back to what is on the medium now, as with a virtual machine's snapshot. It works once. */
  snapshot(): () => void {
    const files = Array.from(this.#files, ([name, { durable, durableLength, allocated }]) => {
      const copy = { durable: new Map(durable), cached: new Map(durable), allocated: new Set(allocated) };
      return [name, Object.assign(new FakeFile(), copy, { durableLength, length: durableLength })] as const;
    });
    const [values, keys, indexBytes] = [new Map(this.#values), [...this.#keys], this.#indexBytes];
    return () => {
      this.empty();
      for (const [name, file] of files) this.#files.set(name, file);
      for (const [key, value] of values) this.#values.set(key, value);
      this.#keys = keys;
      this.#indexBytes = indexBytes;
    };
  }

  /** As if replaced by a new disk. */
  empty(): void {
    this.crash();
    this.#files.clear();
    this.#values.clear();
    this.#keys = [];
    this.#indexBytes = 0;
    this.failing = () => false;
  }

  #file(name: string): FakeFile {
    const file = this.#files.get(name) ?? new FakeFile();
    this.#files.set(name, file);
    return file;
  }

  #ioError(operation: Operation): Fault {
    return new Fault("DiskFailed", `${this.path} gave an I/O error (${operation}): replace the disk`);
  }

  #check(operation: Operation, name: string): void {
    if (this.failing(operation, name)) throw this.#ioError(operation);
  }

  #need(bytes: number): void {
    if (bytes > 0 && bytes > this.availableBytes) throw new Fault("NoSpace", `${this.path} is full: free some space`);
  }

  #allocate(file: FakeFile, position: number, length: number): void {
    const missing = pagesOf(position, length).filter((page) => !file.allocated.has(page));
    this.#need(missing.length * PAGE);
    for (const page of missing) file.allocated.add(page);
    file.length = Math.max(file.length, position + length);
  }

  #write(name: string, data: Buffer, position: number): void {
    this.#check("write", name);
    if (data.length === 0) return;
    const file = this.#file(name);
    this.#allocate(file, position, data.length);
    file.write(data, position);
    for (const page of pagesOf(position, data.length)) file.writtenAt.set(page, this.counts.flushes);
    this.counts.writtenBytes += data.length;
  }

  #flush(name: string, changes: number, length: number): void {
    const file = this.#file(name);
    const covered = file.unflushed.filter(({ order }) => order < changes);
    file.unflushed = file.unflushed.slice(covered.length);
    this.#check("flush", name);
    for (const { page, image } of covered) setPage(file.durable, page, image);
    file.durableLength = Math.max(file.durableLength, length);
    this.counts.flushes++;
  }

  #rank(key: string): number {
    let low = 0;
    for (let high = this.#keys.length; low < high;) {
      const middle = (low + high) >>> 1;
      if (this.#keys[middle] < key) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  #writeIndex(batch: readonly IndexWrite[]): void {
    this.#check("index", "index");
    // The new pages of a copy-on-write tree need room before the old ones are free.
    const bytes = batch.reduce((sum, { key, value }) => sum + key.length + (value?.length ?? 0), 0);
    this.#need(bytes);
    this.counts.writtenBytes += bytes;
    for (const { key, value } of batch) {
      const old = this.#values.get(key);
      this.#indexBytes += (value ? key.length + value.length : 0) - (old ? key.length + old.length : 0);
      if (value) this.#values.set(key, Buffer.from(value));
      else this.#values.delete(key);
      if (value && !old) this.#keys.splice(this.#rank(key), 0, key);
      if (old && !value) this.#keys.splice(this.#rank(key), 1);
    }
  }
}
