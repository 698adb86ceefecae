import { type ByteString, keyAfter } from "../core/bytes.ts";
import { must } from "../core/errors.ts";
import { type ChunkSummary, MAX_BATCH_LENGTH } from "../protocol/chunks.ts";
import type { Chains } from "./contract.ts";

/** Every chunk of a chain with start <= key < end, in order, fetched a page at a time. */
export async function* chunksIn(
  chains: Chains,
  chain: number,
  start: ByteString,
  end: ByteString,
): AsyncGenerator<ChunkSummary> {
  for (let from = start; ;) {
    const page = await chains.list(chain, from, end, MAX_BATCH_LENGTH);
    yield* page;
    if (page.length < MAX_BATCH_LENGTH) return;
    from = keyAfter(must(page.at(-1)).key);
  }
}
