/** Finds and makes holes. The work depends on the chunks that exist, and not on the size of the range. */
import type { Chains, Change } from "../chain/contract.ts";
import { must } from "../core/errors.ts";
import { chunkKey, parseChunkKey } from "../placement/stripe.ts";
import { MAX_BATCH_LENGTH } from "../protocol/chunks.ts";
import type { FileInode, Stripe } from "./file-state.ts";

/** A search lists this many chunks of each chain at first, and `LIST_GROWTH` times more in each later round. */
const FIRST_LIST = 2;
const LIST_GROWTH = 8;

export interface Range {
  readonly start: number;
  readonly end: number;
}

/** By place in the stripe, what zeroes a range that is not empty. Whole chunks are removed. */
export function punchChanges({ id, file }: FileInode, { start, end }: Range): Map<number, Change[]> {
  const { chunkSize, stripe } = file.layout;
  const byPlace = new Map<number, Change[]>();
  const add = (chunk: number, change: Change): void => {
    if (chunk % stripe < file.width) byPlace.getOrInsert(chunk % stripe, []).push(change);
  };
  for (const chunk of new Set([Math.floor(start / chunkSize), Math.floor((end - 1) / chunkSize)])) {
    const offset = Math.max(0, start - chunk * chunkSize);
    const length = Math.min(chunkSize, end - chunk * chunkSize) - offset;
    if (length < chunkSize) add(chunk, { kind: "punch", key: chunkKey(id, chunk), offset, length });
  }
  const [first, last] = [Math.ceil(start / chunkSize), Math.floor(end / chunkSize)];
  for (let chunk = first; chunk < Math.min(last, first + stripe); chunk++) {
    add(chunk, { kind: "removeRange", start: chunkKey(id, first), end: chunkKey(id, last) });
  }
  return byPlace;
}

/** What each chunk holds of a range, in order. */
export async function* storedRanges(
  chains: Chains,
  stripe: Stripe,
  { id, file }: FileInode,
  { start, end }: Range,
): AsyncGenerator<Range> {
  const { chunkSize } = stripe;
  const last = Math.ceil(end / chunkSize);
  let limit = FIRST_LIST;
  for (let from = Math.floor(start / chunkSize); from < last; limit = Math.min(LIST_GROWTH * limit, MAX_BATCH_LENGTH)) {
    const [firstKey, lastKey] = [chunkKey(id, from), chunkKey(id, last)];
    const pages = await Promise.all(
      Array.from({ length: file.width }, async (_, place) => {
        const page = await chains.list(stripe.chainOf(place), firstKey, lastKey, limit);
        return page.map(({ key, length }) => ({ index: parseChunkKey(key).index, length }));
      }),
    );
    // Past the end of a full page, that chain may have more.
    from = Math.min(last, ...pages.filter(({ length }) => length === limit).map((page) => must(page.at(-1)).index + 1));
    for (const { index, length } of pages.flat().sort((a, b) => a.index - b.index)) {
      const held = { start: Math.max(start, index * chunkSize), end: Math.min(end, index * chunkSize + length) };
      if (index < from && held.start < held.end) yield held;
    }
  }
}

/** The first offset of `within` that is data, or a hole. Its end if there is none. */
export async function findIn(stored: AsyncIterable<Range>, within: Range, wanted: "data" | "hole"): Promise<number> {
  let hole = within.start;
  for await (const { start, end } of stored) {
    if (wanted === "data") return start;
    if (start > hole) break;
    hole = end;
  }
  return wanted === "data" ? within.end : hole;
}
