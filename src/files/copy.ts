import { MiB } from "../core/bytes.ts";
import type { BufferPool } from "../sys/host.ts";
import type { Handle } from "./handle.ts";

const PIECE_BYTES = 4 * MiB;
/** A call ends after this much data, so that its caller can be interrupted. */
const MOST_BYTES = 64 * MiB;

export interface Position {
  readonly handle: Handle;
  readonly offset: number;
}

/** Copies a hole as a hole, then the data after it. Resolves with the count, which is zero only at the source's end. */
export async function copyRange(pool: BufferPool, from: Position, to: Position, length: number): Promise<number> {
  const limit = from.offset + length;
  const sparse = from.handle.inode.file?.sparse;
  const data = sparse ? await from.handle.seek(from.offset, "data", limit) : from.offset;
  const hole = data - from.offset;
  if (hole > 0) {
    // The length that is known here may be out of date. A seek asks.
    const filled = await to.handle.seek(to.offset, "data", to.offset + hole);
    if (filled < Math.min(to.offset + hole, to.handle.length)) await to.handle.punch(to.offset, hole);
    await to.handle.extend(to.offset + hole);
  }
  const most = Math.min(limit, data + MOST_BYTES);
  // At least a byte, or data that was punched just now would pass for the end.
  const end = sparse ? Math.min(most, Math.max(data + 1, await from.handle.seek(data, "hole", most))) : most;
  let at = data;
  const buffer = pool.take(PIECE_BYTES);
  try {
    while (at < end) {
      const count = await from.handle.read(at, buffer.subarray(0, Math.min(PIECE_BYTES, end - at)));
      if (count === 0) break;
      await to.handle.write(to.offset + at - from.offset, buffer.subarray(0, count));
      at += count;
    }
  } finally {
    pool.give(buffer);
  }
  return at - from.offset;
}
