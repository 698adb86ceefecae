import { prefixEnd } from "../core/bytes.ts";
import { assert, must } from "../core/errors.ts";
import { Bitmap } from "./bitmap.ts";
import { blockClass, blockPlace, classFor } from "./blocks.ts";
import type { AuditedEngine } from "./contract.ts";
import type { Recorder } from "./recorder.ts";
import { CHUNK_PREFIX } from "./records.ts";

export function audit({ ledger, allocator }: Recorder): ReturnType<AuditedEngine["audit"]> {
  const seen = ledger.owned.map(() => new Bitmap());
  let chunks = 0;
  let blocks = 0;
  const visit = (block: number, extent: number): void => {
    const sizeClass = blockClass(block);
    const place = blockPlace(block);
    assert(!must(seen[sizeClass]).has(place), "no block has two owners");
    assert(must(ledger.owned[sizeClass]).has(place), "a block with an owner is marked as owned");
    assert(must(allocator.pools[sizeClass]).busy.has(place), "a block with an owner is not free");
    assert(classFor(extent) <= sizeClass, "a chunk fits its block");
    must(seen[sizeClass]).set(place, true);
    blocks++;
  };

  for (const [, { block, extent }] of ledger.chunks.scan(CHUNK_PREFIX, prefixEnd(CHUNK_PREFIX), Infinity)) {
    chunks++;
    if (block !== undefined) visit(block, extent);
  }
  for (const { pending } of ledger.targets.values()) {
    for (const { delta } of pending.flatMap((update) => update.changes)) {
      if (delta?.fresh) visit(must(delta.block), delta.extent);
    }
  }
  assert(ledger.owned.reduce((sum, owned) => sum + owned.count(), 0) === blocks, "no block has leaked");
  const busy = allocator.pools.reduce((sum, pool) => sum + pool.busy.count(), 0);
  return { chunks, blocks, blocksInTransit: busy - blocks };
}
