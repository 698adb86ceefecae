import { checksum, PAGE_SIZE } from "../core/checksum.ts";
import { must } from "../core/errors.ts";
import type { Version } from "../core/version.ts";
import type { ChunkRecord, Delta } from "./records.ts";

/** The states of a page. Only a stored one has bytes, in the block or in a patch. */
export const STORED = 0;
export const ZERO = 1;
export const LOST = 2;

/** One version of a chunk. Never changed, so a read keeps the version that it began with. */
export interface Chunk extends ChunkRecord {
  /** Pages, by number, that the journal has and the block may not have yet. */
  readonly patches?: ReadonlyMap<number, Buffer>;
}

export const ZERO_PAGE: Buffer = Buffer.alloc(PAGE_SIZE);
const ZERO_PAGE_SUM = checksum(ZERO_PAGE);
const NO_SUMS = new Uint32Array(0);

export const pageOf = (offset: number): number => Math.floor(offset / PAGE_SIZE);
export const pageCount = (length: number): number => Math.ceil(length / PAGE_SIZE);

/** How many bytes a chunk of this length has in the page. */
export const pageLength = (chunkLength: number, page: number): number =>
  Math.min(PAGE_SIZE, chunkLength - page * PAGE_SIZE);

export const stateOf = (chunk: Chunk, page: number): number => chunk.states?.[page] ?? STORED;

/** Of a page that is not lost. */
export function sumOf(chunk: Chunk, page: number): number {
  if (stateOf(chunk, page) === STORED) return must(chunk.sums[page]);
  const length = pageLength(chunk.length, page);
  return length === PAGE_SIZE ? ZERO_PAGE_SUM : checksum(ZERO_PAGE.subarray(0, length));
}

export function applyDelta(base: Chunk | undefined, version: Version, delta: Delta): Chunk {
  const { length, kept, block, extent } = delta;
  const pages = pageCount(length);
  const sums = pages === 0 ? NO_SUMS : new Uint32Array(pages);
  const allStored = kept === pages && base?.states === undefined;
  let states = allStored ? undefined : Buffer.allocUnsafe(pages).fill(STORED, 0, kept).fill(ZERO, kept);
  let patches: Map<number, Buffer> | undefined;

  if (base !== undefined && kept > 0) {
    sums.set(kept === base.sums.length ? base.sums : base.sums.subarray(0, kept));
    if (states) base.states?.copy(states, 0, 0, kept);
    if (base.patches && block === base.block) {
      patches = new Map();
      for (const [page, data] of base.patches) if (page < kept) patches.set(page, data);
    }
  }

  for (const run of delta.runs) {
    if (run.kind === "patch") {
      sums[run.first] = run.sum;
      if (states) states[run.first] = STORED;
      patches ??= new Map();
      patches.set(run.first, run.data);
      continue;
    }
    const end = run.first + (run.kind === "direct" ? run.sums.length : run.count);
    if (patches) for (let page = run.first; page < end; page++) patches.delete(page);
    if (run.kind === "direct") {
      sums.set(run.sums, run.first);
      states?.fill(STORED, run.first, end);
    } else {
      states ??= Buffer.alloc(pages, STORED);
      states.fill(run.kind === "zero" ? ZERO : LOST, run.first, end);
    }
  }

  if (states && !states.includes(ZERO) && !states.includes(LOST)) states = undefined;
  const attributes = delta.attributes ?? base?.attributes ?? "";
  return { version, length, attributes, block, extent, sums, states, patches };
}
