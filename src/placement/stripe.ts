/** Where a file's chunks lie. All of this is a stored format: the golden vectors in its test never change. */
import { type ByteString, ordered32, ordered64, readOrdered } from "../core/bytes.ts";
import { Fault, must } from "../core/errors.ts";
import { struct, u8, u32, type Value } from "../core/layout.ts";
import type { ChainTable } from "../protocol/routing.ts";

/** Mulberry32 driving a Fisher-Yates shuffle from the last place down. */
export const SHUFFLE_ALGORITHM = 1;

export const FileLayout = struct({
  table: u32,
  chunkSize: u32,
  /** How many consecutive chains of the table the file uses. */
  stripe: u32,
  /** The first of them, as a place in the table. They wrap round its end. */
  first: u32,
  shuffle: u8,
  seed: u32,
});
export type FileLayout = Value<typeof FileLayout>;

/** Chunk i of the file lies on the chain at place i mod stripe. */
export function stripeChains(layout: FileLayout, table: ChainTable): number[] {
  if (layout.shuffle !== SHUFFLE_ALGORITHM) {
    throw new Fault("WrongFormat", `this file uses shuffle ${layout.shuffle}, from a newer Catena; upgrade this one`);
  }
  const chains: number[] = [];
  for (let i = 0; i < layout.stripe; i++) chains.push(must(table.chains[(layout.first + i) % table.chains.length]));
  const next = mulberry32(layout.seed);
  for (let i = chains.length - 1; i > 0; i--) {
    const j = next() % (i + 1);
    [chains[i], chains[j]] = [must(chains[j]), must(chains[i])];
  }
  return chains;
}

/** A generator of u32 values. */
export function mulberry32(seed: number): () => number {
  let state = seed | 0;
  return () => {
    state = (state + 0x6d2b79f5) | 0;
    let mixed = Math.imul(state ^ (state >>> 15), state | 1);
    mixed ^= mixed + Math.imul(mixed ^ (mixed >>> 7), mixed | 61);
    return (mixed ^ (mixed >>> 14)) >>> 0;
  };
}

const FILE_CHUNK = "F";
const FILE_FENCE = "G";

/** A file has at most this many chunks, so that the key after its last one exists. */
export const MAX_FILE_CHUNKS = 2 ** 32 - 1;

export function checkLength(layout: FileLayout, length: number): void {
  const most = Math.min(layout.chunkSize * MAX_FILE_CHUNKS, Number.MAX_SAFE_INTEGER);
  if (length > most) throw new Fault("FileTooLarge", `a file with this chunk size holds at most ${most} bytes`);
}

export function chunkKey(inode: number, index: number): ByteString {
  return FILE_CHUNK + ordered64(inode) + ordered32(index);
}

export function parseChunkKey(key: ByteString): { inode: number; index: number } {
  return { inode: readOrdered(key, 1, 8), index: readOrdered(key, 9, 4) };
}

/** Where each of a file's chains keeps the generation below which it refuses writers. */
export function fenceKey(inode: number): ByteString {
  return FILE_FENCE + ordered64(inode);
}
