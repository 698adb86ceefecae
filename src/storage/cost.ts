import type { ByteString } from "../core/bytes.ts";
import { PAGE_SIZE } from "../core/checksum.ts";
import { must } from "../core/errors.ts";
import type { TargetStore } from "../engine/contract.ts";
import type { WireChange } from "../protocol/chunks.ts";

/** About how much disk space a request's writes may take. One byte far into a new chunk takes a whole block. */
export function costOf(store: TargetStore, changes: readonly WireChange[], payloads: readonly Uint8Array[]): number {
  const lengths = new Map<ByteString, number>();
  let cost = 0;
  let written = 0;
  for (const change of changes) {
    if (change.kind !== "write" && change.kind !== "append") continue;
    const { length } = must(payloads[written++]);
    const before = lengths.get(change.key) ?? store.get(change.key)?.length ?? 0;
    const after = Math.max(before, (change.kind === "write" ? change.offset : before) + length);
    lengths.set(change.key, after);
    cost += Math.max(length, blockFor(after) - blockFor(before));
  }
  return cost;
}

function blockFor(length: number): number {
  return length === 0 ? 0 : Math.max(PAGE_SIZE, 2 ** Math.ceil(Math.log2(length)));
}
