/**
 * The offsets of an open directory, which must hold while it changes, without keeping every name.
 *
 * The head of a listing is kept, and its offsets count names. Each later page becomes a block: a range of names, of
 * which only the last is remembered. A block is listed in the order of its names' hashes, and an offset is a block's
 * number and a hash. So fetching the range again finds the place, whichever names have come or gone.
 */
import type { ByteString } from "../core/bytes.ts";
import { must } from "../core/errors.ts";
import type { DirectoryPage } from "../files/client.ts";
import type { DirectoryEntry } from "../protocol/meta.ts";

export const HEAD_NAMES = 4096;
const HASH_BITS = 27;
/** Leaves 2^25 blocks below 2^53. */
const BLOCK_SPAN = 2 ** (HASH_BITS + 1);
/** For sorting a hash and an index as one double. */
const INDEX_SPAN = 2 ** (53 - HASH_BITS);
const FNV = { basis: 0x811c9dc5, prime: 0x01000193 };

export interface Listed extends DirectoryEntry {
  /** Where the listing goes on after this name. */
  readonly next: number;
}

export type FetchPage = (after: ByteString) => Promise<DirectoryPage>;

/** One pass over a directory. A rewind starts another. */
export class Listing {
  readonly #root: number;
  readonly #head: Listed[] = [];
  /** The last name of the head, then that of each block. */
  readonly #ends: ByteString[] = [""];
  #more = true;
  #current: { readonly block: number; readonly entries: readonly Listed[] } | undefined;

  /** `root` is the mounted directory, which is its own parent. */
  constructor(root: number) {
    this.#root = root;
  }

  /** The last name fetched, which is the best guess at the length of those to come. */
  get lastName(): ByteString {
    return must(this.#ends.at(-1));
  }

  /**
   * Gives entries from `offset` on, and none only at the end. Only those fetched by this very call carry attributes,
   * because the kernel would take older ones for news.
   */
  async read(offset: number, fetch: FetchPage): Promise<readonly Listed[]> {
    for (let at = offset; ;) {
      const block = Math.floor(at / BLOCK_SPAN);
      const known = block === 0 ? this.#head.slice(at) : following(at, await this.#recall(block, fetch));
      if (known.length > 0) return known;
      if (block < this.#ends.length - 1) {
        at = (block + 1) * BLOCK_SPAN;
        continue;
      }
      if (!this.#more) return [];
      const fresh = following(at, await this.#extend(fetch));
      if (fresh.length > 0) return fresh;
    }
  }

  async #extend(fetch: FetchPage): Promise<readonly Listed[]> {
    const [after, headLength] = [this.lastName, this.#head.length];
    const { directory, entries, more } = await fetch(after);
    // This call was interrupted, and a later one has moved on.
    if (after !== this.lastName || headLength !== this.#head.length) return [];
    if (headLength < HEAD_NAMES) {
      const parent = directory.id === this.#root ? directory.id : must(directory.directory).parent;
      const names = headLength === 0 ? [dot(".", directory.id), dot("..", parent), ...entries] : entries;
      const fresh = names.map((entry, i) => listed(entry, headLength + i + 1));
      this.#head.push(...fresh.map(withoutAttributes));
      this.#ends[0] = entries.at(-1)?.name ?? after;
      this.#more = more;
      return fresh;
    }
    const block = this.#ends.length;
    let fresh = inHashOrder(block, entries);
    // Two names cannot share an offset, so the block ends before the second.
    while (fresh.some(({ next }, i) => next === fresh[i + 1]?.next)) {
      fresh = inHashOrder(block, entries.slice(0, fresh.length >> 1));
    }
    this.#ends.push(entries[fresh.length - 1]?.name ?? after);
    this.#more = more || fresh.length < entries.length;
    this.#current = { block, entries: fresh.map(withoutAttributes) };
    return fresh;
  }

  async #recall(block: number, fetch: FetchPage): Promise<readonly Listed[]> {
    if (this.#current?.block === block) return this.#current.entries;
    const end = this.#ends[block];
    if (end === undefined) return [];
    const found: DirectoryEntry[] = [];
    for (let after = must(this.#ends[block - 1]); after < end;) {
      const { entries, more } = await fetch(after);
      found.push(...entries.filter(({ name }) => name <= end));
      after = more ? must(entries.at(-1)).name : end;
    }
    const entries = inHashOrder(block, found);
    this.#current = { block, entries: entries.map(withoutAttributes) };
    return entries;
  }
}

function following(offset: number, entries: readonly Listed[]): readonly Listed[] {
  return entries.filter(({ next }) => next > offset);
}

function inHashOrder(block: number, entries: readonly DirectoryEntry[]): Listed[] {
  const keys = new Float64Array(entries.map(({ name }, i) => hashOf(name) * INDEX_SPAN + i)).sort();
  const sorted: Listed[] = [];
  for (const key of keys) {
    const hash = Math.floor(key / INDEX_SPAN);
    sorted.push(listed(must(entries[key - hash * INDEX_SPAN]), block * BLOCK_SPAN + 1 + hash));
  }
  return sorted;
}

function hashOf(name: ByteString): number {
  let hash = FNV.basis;
  for (let i = 0; i < name.length; i++) hash = Math.imul(hash ^ name.charCodeAt(i), FNV.prime);
  return hash >>> (32 - HASH_BITS);
}

function listed({ name, id, type, inode }: DirectoryEntry, next: number): Listed {
  return { name, id, type, inode, next };
}

function withoutAttributes(entry: Listed): Listed {
  return entry.inode === undefined ? entry : { ...entry, inode: undefined };
}

function dot(name: ByteString, id: number): DirectoryEntry {
  return { name, id, type: "directory" };
}
