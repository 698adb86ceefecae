/** What edits mean, said as plainly as possible. */
import { PAGE_SIZE, sumPages } from "../../src/core/checksum.ts";
import type { Edit } from "../../src/engine/contract.ts";

export interface ModelChunk {
  readonly version: string;
  readonly attributes: string;
  /** Zeros in lost pages. */
  readonly data: Buffer;
  readonly lost: readonly number[];
}

export function write(offset: number, data: Uint8Array): Edit {
  return { kind: "write", offset, data, sums: sumPages(offset, data).sums };
}

export function applyEdits(base: ModelChunk | undefined, edits: readonly Edit[], version: string) {
  let exists = base !== undefined;
  let attributes = base?.attributes ?? "";
  let data = Buffer.from(base?.data ?? []);
  const lost = new Set(base?.lost);
  const resize = (length: number) => {
    data = Buffer.concat([data], length);
    for (const page of lost) if (page * PAGE_SIZE >= length) lost.delete(page);
  };
  const heal = (start: number, end: number) => {
    for (const page of lost) {
      if (start <= page * PAGE_SIZE && end >= Math.min(data.length, (page + 1) * PAGE_SIZE)) lost.delete(page);
    }
  };
  for (const edit of edits) {
    exists = edit.kind !== "remove";
    if (edit.kind === "write") {
      resize(Math.max(data.length, edit.offset + edit.data.length));
      data.set(edit.data, edit.offset);
      heal(edit.offset, edit.offset + edit.data.length);
    } else if (edit.kind === "truncate") resize(edit.length);
    else if (edit.kind === "punch") {
      data.subarray(edit.offset, edit.offset + edit.length).fill(0);
      heal(edit.offset, edit.offset + edit.length);
    } else if (edit.kind === "lose") {
      const end = edit.offset + edit.length;
      resize(Math.max(data.length, end));
      for (let at = edit.offset; at < end; at = PAGE_SIZE * (Math.floor(at / PAGE_SIZE) + 1)) {
        lost.add(Math.floor(at / PAGE_SIZE));
      }
    } else if (edit.kind === "attributes") attributes = edit.attributes;
    else {
      resize(0);
      attributes = "";
    }
  }
  for (const page of lost) data.subarray(page * PAGE_SIZE, (page + 1) * PAGE_SIZE).fill(0);
  return exists ? { version, attributes, data, lost: [...lost].sort((a, b) => a - b) } : undefined;
}
