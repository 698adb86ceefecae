/** An update as it crosses a link: edits in the message, payloads beside it. */
import { checksum, sumPages } from "../core/checksum.ts";
import type { ChunkChange, Edit } from "../engine/contract.ts";
import type { Forward, WireEdit } from "../protocol/replication.ts";

export function packChanges(changes: readonly ChunkChange[], payloads: Uint8Array[]): Forward["changes"] {
  const pack = (edit: Edit): WireEdit => {
    if (edit.kind !== "write") return edit;
    payloads.push(edit.data);
    return { kind: "write", offset: edit.offset, digest: digestOf(edit.sums) };
  };
  return changes.map(({ key, base, edits }) => ({ key, base, edits: edits.map(pack) }));
}

/** Undefined if a payload is not the one that the head summed. */
export function unpackChanges(changes: Forward["changes"], payloads: readonly Uint8Array[]): ChunkChange[] | undefined {
  const unpacked: ChunkChange[] = [];
  let taken = 0;
  for (const { key, base, edits: packed } of changes) {
    const edits: Edit[] = [];
    for (const edit of packed) {
      if (edit.kind !== "write") {
        edits.push(edit);
        continue;
      }
      const data = payloads[taken++];
      if (data === undefined) return undefined;
      const { sums } = sumPages(edit.offset, data);
      if (digestOf(sums) !== edit.digest) return undefined;
      edits.push({ kind: "write", offset: edit.offset, data, sums });
    }
    unpacked.push({ key, base, edits });
  }
  return unpacked;
}

function digestOf(sums: Uint32Array): number {
  return checksum(new Uint8Array(sums.buffer, sums.byteOffset, sums.byteLength));
}
