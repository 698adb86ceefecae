/** Reads a chunk's pages, and checks them against their sums. */
import { appendPage, checksum, PAGE_SIZE } from "../core/checksum.ts";
import { Fault } from "../core/errors.ts";
import { pagePosition } from "./blocks.ts";
import { type Chunk, LOST, pageCount, pageLength, pageOf, STORED, stateOf, sumOf, ZERO_PAGE } from "./chunk.ts";
import type { Context } from "./context.ts";

/**
 * Fills `into` with whole pages from `first` on, unchecked, with zeros for those not stored.
 * The chunk must be current when this is called. `done` may run before it returns.
 */
export function readPages(
  context: Context,
  chunk: Chunk,
  first: number,
  into: Buffer,
  done: (fault: Fault | undefined) => void,
): void {
  const end = first + pageCount(into.length);
  let endInBlock = Math.min(end, chunk.extent);
  while (endInBlock > first && !isInBlock(chunk, endInBlock - 1)) endInBlock--;
  if (chunk.block === undefined || endInBlock <= first) {
    overlay(chunk, first, end, into);
    done(undefined);
    return;
  }
  const { files, handles, health } = context;
  const handle = handles.hold();
  const fromBlock = endInBlock === end ? into : into.subarray(0, (endInBlock - first) * PAGE_SIZE);
  files.fileOf(chunk.block).read(fromBlock, pagePosition(chunk.block, first), (fault) => {
    handles.drop(handle);
    overlay(chunk, first, end, into);
    done(fault && health.fail(fault));
  });
}

function isInBlock(chunk: Chunk, page: number): boolean {
  return stateOf(chunk, page) === STORED && !chunk.patches?.has(page);
}

function overlay(chunk: Chunk, first: number, end: number, into: Buffer): void {
  if (chunk.states === undefined && chunk.patches === undefined) return;
  for (let page = first; page < end; page++) {
    const data = stateOf(chunk, page) === STORED ? chunk.patches?.get(page) : ZERO_PAGE;
    data?.copy(into, (page - first) * PAGE_SIZE);
  }
}

/** How many bytes the pages [first, end) of a chunk hold. */
export function spanLength(chunk: Chunk, first: number, end: number): number {
  return Math.min(end * PAGE_SIZE, chunk.length) - first * PAGE_SIZE;
}

/** Like `readPages`, but checks them all. Returns the numbers of the bad ones, whose bytes it zeroes. */
export async function loadPages(context: Context, chunk: Chunk, first: number, into: Buffer): Promise<number[]> {
  const fault = await new Promise((resolve) => readPages(context, chunk, first, into, resolve));
  if (fault instanceof Fault) throw fault;
  const bad: number[] = [];
  for (let page = first, at = 0; at < into.length; page++, at += PAGE_SIZE) {
    if (isSound(chunk, page, into, at)) continue;
    bad.push(page);
    into.fill(0, at, at + pageLength(chunk.length, page));
  }
  return bad;
}

function isSound(chunk: Chunk, page: number, pages: Buffer, at: number): boolean {
  const state = stateOf(chunk, page);
  if (state !== STORED) return state !== LOST;
  return checksum(view(pages, at, pageLength(chunk.length, page))) === chunk.sums[page];
}

/**
 * The checksum of the bytes [offset, end), given the pages that hold them, or undefined if one is bad.
 * A page that is wanted whole adds its stored sum, so that damage shows when the reader compares.
 */
export function sumRange(
  chunk: Chunk,
  offset: number,
  end: number,
  pages: Buffer,
  verify: boolean,
): number | undefined {
  const first = pageOf(offset);
  let sum = 0;
  for (let page = first, at = offset; at < end; page++) {
    const size = Math.min(end, (page + 1) * PAGE_SIZE) - at;
    const whole = size === pageLength(chunk.length, page);
    const trusted = whole && !verify && stateOf(chunk, page) !== LOST;
    if (!trusted && !isSound(chunk, page, pages, (page - first) * PAGE_SIZE)) return undefined;
    sum = whole ? appendSum(sum, chunk, page) : checksum(view(pages, at - first * PAGE_SIZE, size), sum);
    at += size;
  }
  return sum;
}

/** The checksum of all of a chunk, or undefined if a page is lost. */
export function sumChunk(chunk: Chunk): number | undefined {
  if (chunk.states?.includes(LOST)) return undefined;
  let sum = 0;
  for (let page = 0; page < chunk.sums.length; page++) sum = appendSum(sum, chunk, page);
  return sum;
}

function appendSum(before: number, chunk: Chunk, page: number): number {
  const sum = sumOf(chunk, page);
  if (before === 0) return sum;
  const length = pageLength(chunk.length, page);
  if (length === PAGE_SIZE) return appendPage(before, sum);
  // A CRC is linear, so zeros show what a short page does to the sum before it.
  const zeros = view(ZERO_PAGE, 0, length);
  return (checksum(zeros, before) ^ checksum(zeros) ^ sum) >>> 0;
}

/** Cheaper than a Buffer's `subarray`. */
export function view(bytes: Uint8Array, at: number, length: number): Uint8Array {
  return length === bytes.length ? bytes : new Uint8Array(bytes.buffer, bytes.byteOffset + at, length);
}
