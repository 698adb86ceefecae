/**
 * Decides, without any I/O, what a change does to a chunk's pages and where the new ones go.
 * A page gets a new checksum only from bytes that were given, or that matched their old checksum.
 */
import { type ByteString, NO_BYTES } from "../core/bytes.ts";
import { checksum, PAGE_SIZE } from "../core/checksum.ts";
import { assert, must } from "../core/errors.ts";
import { blockClass, classFor, MAX_BLOCK_BYTES, type PageWrite } from "./blocks.ts";
import { type Chunk, LOST, pageCount, pageLength, pageOf, STORED, stateOf, ZERO, ZERO_PAGE } from "./chunk.ts";
import type { Edit } from "./contract.ts";
import type { Delta, Outline, Run } from "./records.ts";
import type { EngineSizes } from "./sizes.ts";

/** A chunk moves to a smaller block once it would fit one this many classes down. */
const SHRINK_CLASSES = 2;
/** Patches are written twice, which beats a copy of the chunk while they are at most this share of it. */
const PATCH_SHARE = 1 / 4;

interface Image {
  readonly data: Uint8Array;
  readonly sum: number;
}

type Page = Image | typeof ZERO | typeof LOST;

/** The base's pages that have been read: their checked bytes, or `LOST`. */
export type Loaded = ReadonlyMap<number, Uint8Array | typeof LOST>;

export interface Plan {
  /** The pages of the base to load before planning again. While there are any, the rest means nothing. */
  readonly missing: readonly number[];
  readonly outlines: readonly Outline[];
  /** A fresh block is left for the caller to fill in. */
  readonly delta: Delta | undefined;
  /** The pages of the delta's direct runs, in order. */
  readonly writes: readonly PageWrite[];
}

export function plan(base: Chunk | undefined, edits: readonly Edit[], loaded: Loaded, sizes: EngineSizes): Plan {
  const draft = new Draft(base, loaded);
  const outlines = edits.map((edit) => draft.edit(edit));
  const writes: PageWrite[] = [];
  const delta = draft.exists ? draft.place(sizes, writes) : undefined;
  return { missing: draft.missing, outlines, delta, writes };
}

class Draft {
  readonly missing: number[] = [];
  exists: boolean;

  readonly #base: Chunk | undefined;
  readonly #loaded: Loaded;
  readonly #pages = new Map<number, Page>();
  #attributes: ByteString;
  #length: number;
  /** Pages that `#pages` lacks are the base's below this number, and zeros from it on. */
  #kept: number;

  constructor(base: Chunk | undefined, loaded: Loaded) {
    this.#base = base;
    this.#loaded = loaded;
    this.exists = base !== undefined;
    this.#attributes = base?.attributes ?? "";
    this.#length = base?.length ?? 0;
    this.#kept = pageCount(this.#length);
  }

  edit(edit: Edit): Outline {
    this.exists = edit.kind !== "remove";
    switch (edit.kind) {
      case "write":
        return this.#write(edit.offset, edit.data, edit.sums);
      case "truncate":
        this.#resize(edit.length);
        return edit;
      case "punch":
        this.#punch(edit.offset, Math.min(edit.offset + edit.length, this.#length));
        return edit;
      case "lose": {
        const end = edit.offset + edit.length;
        this.#resize(Math.max(this.#length, end));
        if (edit.length > 0)
          for (let page = pageOf(edit.offset); page < pageCount(end); page++) this.#pages.set(page, LOST);
        return edit;
      }
      case "attributes":
        this.#attributes = edit.attributes;
        return edit;
      case "remove":
        this.#resize(0);
        this.#attributes = "";
        return edit;
    }
  }

  #write(offset: number, data: Uint8Array, sums: Uint32Array): Outline {
    const end = offset + data.length;
    const first = pageOf(offset);
    const stranded: { offset: number; data: Buffer }[] = [];
    assert(end <= MAX_BLOCK_BYTES, "a chunk fits the largest block");
    if (offset > this.#length) this.#resize(offset);
    const length = Math.max(this.#length, end);
    for (let page = first, at = offset; at < end; page++) {
      const size = Math.min(end, (page + 1) * PAGE_SIZE) - at;
      const piece = size === data.length ? data : new Uint8Array(data.buffer, data.byteOffset + at - offset, size);
      if (size === pageLength(length, page)) this.#pages.set(page, { data: piece, sum: must(sums[page - first]) });
      else if (!this.#merge(page, pageLength(length, page), at % PAGE_SIZE, piece)) {
        stranded.push({ offset: at, data: Buffer.from(piece) });
      }
      at += size;
    }
    this.#length = length;
    return { kind: "write", offset, length: data.length, stranded };
  }

  #punch(offset: number, end: number): void {
    for (let page = pageOf(offset), at = offset; at < end; page++) {
      const size = Math.min(end, (page + 1) * PAGE_SIZE) - at;
      const whole = pageLength(this.#length, page);
      if (size === whole) this.#pages.set(page, ZERO);
      else if (this.#stateOf(page) === STORED) this.#merge(page, whole, at % PAGE_SIZE, ZERO_PAGE.subarray(0, size));
      at += size;
    }
  }

  #resize(length: number): void {
    if (length === this.#length) return;
    assert(length <= MAX_BLOCK_BYTES, "a chunk fits the largest block");
    const shorter = Math.min(length, this.#length);
    const edge = pageOf(shorter);
    // The page that holds the nearer end changes its length, and so its checksum.
    if (shorter % PAGE_SIZE !== 0 && this.#stateOf(edge) === STORED) {
      this.#merge(edge, pageLength(length, edge), 0, NO_BYTES);
    }
    if (length < this.#length) {
      const pages = pageCount(length);
      this.#kept = Math.min(this.#kept, pages);
      for (const page of this.#pages.keys()) if (page >= pages) this.#pages.delete(page);
    }
    this.#length = length;
  }

  /** Cuts or extends a page, and lays `piece` over it. False if the page is lost, which it then stays. */
  #merge(page: number, length: number, at: number, piece: Uint8Array): boolean {
    const old = this.#fetch(page);
    if (old === LOST) {
      this.#pages.set(page, LOST);
      return false;
    }
    const data = Buffer.allocUnsafe(length).fill(0);
    if (old !== ZERO) data.set(old.data.subarray(0, length));
    data.set(piece, at);
    this.#pages.set(page, { data, sum: checksum(data) });
    return true;
  }

  #stateOf(page: number): number {
    const drafted = this.#pages.get(page);
    if (drafted !== undefined) return typeof drafted === "number" ? drafted : STORED;
    return page < this.#kept ? stateOf(must(this.#base), page) : ZERO;
  }

  #fetch(page: number): Page {
    const state = this.#stateOf(page);
    if (state !== STORED) return state === ZERO ? ZERO : LOST;
    const drafted = this.#pages.get(page);
    if (drafted !== undefined) return drafted;
    const base = must(this.#base);
    const data = base.patches?.get(page) ?? this.#loaded.get(page);
    if (data === LOST) return LOST;
    if (data === undefined) this.missing.push(page);
    return { data: data ?? ZERO_PAGE, sum: must(base.sums[page]) };
  }

  /** Keeps the base's block if the change is small or an append. Otherwise copies on write. */
  place(sizes: EngineSizes, writes: PageWrite[]): Delta {
    const base = this.#base;
    let inherited = this.#kept;
    while (inherited > 0 && !this.#inherits(inherited - 1)) inherited--;
    let span = inherited;
    let overwrittenBytes = 0;
    for (const [page, content] of this.#pages) {
      if (typeof content === "number") continue;
      span = Math.max(span, page + 1);
      if (page < (base?.extent ?? 0)) overwrittenBytes += PAGE_SIZE;
    }

    const spareClasses = base?.block === undefined ? -1 : blockClass(base.block) - classFor(span);
    const patchLimit = Math.max(sizes.smallBytes, PATCH_SHARE * Math.min(span * PAGE_SIZE, sizes.journalBytes));
    const stays = inherited > 0 && spareClasses >= 0 && spareClasses < SHRINK_CLASSES && overwrittenBytes <= patchLimit;
    if (!stays) {
      for (let page = 0; page < inherited; page++) if (this.#inherits(page)) this.#pages.set(page, this.#fetch(page));
    }

    const usedPages = stays ? must(base).extent : 0;
    return {
      length: this.#length,
      kept: this.#kept,
      block: stays ? must(base).block : undefined,
      fresh: !stays && span > 0,
      extent: Math.max(usedPages, span),
      attributes: this.#attributes === (base?.attributes ?? "") ? undefined : this.#attributes,
      runs: this.missing.length > 0 ? [] : this.#runs(usedPages, sizes.smallBytes, writes),
    };
  }

  #inherits(page: number): boolean {
    return !this.#pages.has(page) && stateOf(must(this.#base), page) === STORED;
  }

  /** Pages that some version has used are never written directly: a torn write could spoil that version. */
  #runs(usedPages: number, smallBytes: number, writes: PageWrite[]): Run[] {
    const pages = [...this.#pages].sort((a, b) => a[0] - b[0]);
    let unusedBytes = 0;
    for (const [page, content] of pages) {
      if (page >= usedPages && typeof content !== "number") unusedBytes += content.data.length;
    }
    const firstDirect = unusedBytes > smallBytes ? usedPages : Infinity;
    const kindOf = ([page, content]: [number, Page]): Run["kind"] => {
      if (typeof content === "number") return content === ZERO ? "zero" : "lost";
      return page >= firstDirect ? "direct" : "patch";
    };

    const runs: Run[] = [];
    for (let at = 0, count = 1; at < pages.length; at += count) {
      const [first, content] = must(pages[at]);
      const kind = kindOf(must(pages[at]));
      count = 1;
      if (kind === "patch") {
        const { sum, data } = content as Image;
        runs.push({ kind, first, sum, data: Buffer.from(data) });
        continue;
      }
      while (pages[at + count]?.[0] === first + count && kindOf(must(pages[at + count])) === kind) count++;
      if (kind !== "direct") {
        runs.push({ kind, first, count });
        continue;
      }
      const sums = new Uint32Array(count);
      for (let i = 0; i < count; i++) {
        const { sum, data } = must(pages[at + i])[1] as Image;
        sums[i] = sum;
        writes.push({ page: first + i, data });
      }
      runs.push({ kind, first, sums });
    }
    return runs;
  }
}
