import { assert } from "../../src/core/errors.ts";
import type { BufferPool } from "../../src/sys/host.ts";

/** What a buffer holds when it is taken, so that nobody can rely on zeros. */
export const FRESH_BYTE = 0xa5;
/** What it holds once given back, so that a late reader gets wrong data. */
export const POISON_BYTE = 0xdb;

export class FakePool implements BufferPool {
  readonly #taken = new Set<Buffer>();

  take(length: number): Buffer {
    const buffer = Buffer.allocUnsafe(length).fill(FRESH_BYTE);
    this.#taken.add(buffer);
    return buffer;
  }

  give(buffer: Buffer): void {
    assert(this.#taken.delete(buffer), "a buffer is given back once, to the pool that it came from");
    buffer.fill(POISON_BYTE);
  }

  /** How many buffers are taken and not given back. */
  get outstanding(): number {
    return this.#taken.size;
  }

  get outstandingBytes(): number {
    let bytes = 0;
    for (const buffer of this.#taken) bytes += buffer.length;
    return bytes;
  }
}
