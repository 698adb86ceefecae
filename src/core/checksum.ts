import { crc32 } from "@node-rs/crc32";
import { KiB } from "./bytes.ts";
import { must } from "./errors.ts";

/** A chunk has one stored checksum for each span of this many bytes, called a page. */
export const PAGE_SIZE = 4 * KiB;

/** CRC-32 (IEEE). With `before`, the checksum of the earlier bytes followed by these. */
export function checksum(data: Uint8Array, before = 0): number {
  return crc32(data, before);
}

/** The checksum of what `before` covers followed by a whole page, without reading either. */
export function appendPage(before: number, page: number): number {
  return (
    (must(PAST_PAGE[before & 0xff]) ^
      must(PAST_PAGE[0x100 | ((before >>> 8) & 0xff)]) ^
      must(PAST_PAGE[0x200 | ((before >>> 16) & 0xff)]) ^
      must(PAST_PAGE[0x300 | (before >>> 24)]) ^
      page) >>>
    0
  );
}

export interface PageSums {
  /** One checksum for each page that the data touches, over the data's bytes in that page. */
  readonly sums: Uint32Array;
  /** The checksum of all the data. */
  readonly whole: number;
}

/** Sums data that will lie at `offset` in a chunk, by page and whole, in one pass. */
export function sumPages(offset: number, data: Uint8Array): PageSums {
  const lead = offset % PAGE_SIZE;
  const sums = new Uint32Array(data.length === 0 ? 0 : Math.ceil((lead + data.length) / PAGE_SIZE));
  const { buffer, byteOffset } = data;
  let whole = 0;
  for (let page = 0, at = 0; page < sums.length; page++) {
    const end = Math.min(data.length, (page + 1) * PAGE_SIZE - lead);
    const piece = new Uint8Array(buffer, byteOffset + at, end - at);
    const sum = crc32(piece);
    sums[page] = sum;
    if (page === 0) whole = sum;
    else whole = piece.length === PAGE_SIZE ? appendPage(whole, sum) : crc32(piece, whole);
    at = end;
  }
  return { sums, whole };
}

/** A CRC is linear, so what a page does to the sum before it can be tabulated byte by byte. */
const PAST_PAGE = ((): Int32Array => {
  const zeros = new Uint8Array(PAGE_SIZE);
  const alone = crc32(zeros);
  return Int32Array.from({ length: 0x400 }, (_, i) => crc32(zeros, ((i & 0xff) << (8 * (i >>> 8))) >>> 0) ^ alone);
})();
