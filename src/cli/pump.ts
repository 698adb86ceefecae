import { MiB } from "../core/bytes.ts";

const BLOCK_SIZE = 2 * MiB;

const spareBlocks: Buffer[] = [];

export interface Source {
  /** Resolves with 0 at the end. */
  read(into: Uint8Array): Promise<number>;
}

/** Moves all of `source` through two blocks, reading the next while the last is written. */
export async function pump(source: Source, write: (bytes: Uint8Array) => Promise<void>): Promise<void> {
  const take = () => spareBlocks.pop() ?? Buffer.allocUnsafeSlow(BLOCK_SIZE);
  let [full, empty] = [take(), take()];
  for (let length = await source.read(full); length > 0; [full, empty] = [empty, full]) {
    [length] = await Promise.all([source.read(empty), write(full.subarray(0, length))]);
  }
  // Not reached after a failure, when the other call may still be using its block.
  spareBlocks.push(full, empty);
}
