import { MiB } from "../core/bytes.ts";
import { assert } from "../core/errors.ts";
import type { BufferPool } from "./host.ts";
import { declare, KERNEL_PAGE_BYTES } from "./libc.ts";
import { addressOf } from "./memory.ts";

const MIN_CLASS_BITS = 8;
const MAX_CLASS_BITS = 31;
const MADV_DONTNEED = 4;

const madvise = declare("int madvise(uintptr_t start, size_t length, int advice)");

export interface PoolOptions {
  /** The most that is kept for reuse. What is lent out does not count. */
  readonly maxRetained?: number;
  /** A block that nobody needed for this long goes back to the system. */
  readonly idleMs?: number;
}

interface Block {
  readonly memory: ArrayBuffer;
  readonly offset: number;
  readonly sizeClass: SizeClass;
  /** The latest view, which serves again for the same length. */
  view: Buffer;
  lent: boolean;
}

interface SizeClass {
  readonly size: number;
  /** A stack, so that the block that is warmest in the CPU's cache goes out first. */
  readonly free: Block[];
  /** How many at the bottom of the stack have not been taken since the last trim. */
  untouched: number;
}

/**
 * Blocks in powers of two, aligned for direct I/O. Each is an ArrayBuffer of its own, so one that is never given back is
 * collected, and a stray view cannot reach freed memory. Pages that nobody touches cost nothing.
 */
export class SizeClassPool implements BufferPool {
  retained = 0;
  private maxRetained: number;
  private readonly idleMs: number;
  private readonly blocks = new WeakMap<ArrayBufferLike, Block>();
  private readonly classes = Array.from(
    { length: MAX_CLASS_BITS + 1 },
    (_, bits): SizeClass => ({ size: 2 ** bits, free: [], untouched: 0 }),
  );
  private trimming: NodeJS.Timeout | undefined;

  constructor({ maxRetained = 128 * MiB, idleMs = 2000 }: PoolOptions = {}) {
    this.maxRetained = maxRetained;
    this.idleMs = idleMs;
  }

  take(length: number): Buffer {
    const sizeClass = this.classes[length <= 2 ** MIN_CLASS_BITS ? MIN_CLASS_BITS : 32 - Math.clz32(length - 1)];
    assert(sizeClass && length <= sizeClass.size, "a pooled buffer is at most 2 GiB");
    const block = sizeClass.free.pop();
    if (!block) return this.allocate(sizeClass, length);
    sizeClass.untouched = Math.min(sizeClass.untouched, sizeClass.free.length);
    this.retained -= sizeClass.size;
    if (block.view.length !== length) block.view = Buffer.from(block.memory, block.offset, length);
    block.lent = true;
    return block.view;
  }

  give(buffer: Buffer): void {
    const block = this.blocks.get(buffer.buffer);
    assert(block?.lent && block.view === buffer, "a buffer goes back to its pool once, as it was taken");
    block.lent = false;
    const { sizeClass } = block;
    if (this.retained + sizeClass.size > this.maxRetained) {
      release(block);
      return;
    }
    sizeClass.free.push(block);
    this.retained += sizeClass.size;
    this.trimLater();
  }

  /** Keeps nothing from now on. */
  close(): void {
    this.maxRetained = 0;
    clearTimeout(this.trimming);
    for (const sizeClass of this.classes) this.drop(sizeClass, sizeClass.free.length);
  }

  private allocate(sizeClass: SizeClass, length: number): Buffer {
    const slack = sizeClass.size < KERNEL_PAGE_BYTES ? 0 : KERNEL_PAGE_BYTES;
    const whole = Buffer.allocUnsafeSlow(sizeClass.size + slack);
    const offset = slack === 0 ? 0 : slack - (addressOf(whole) % slack);
    const view = Buffer.from(whole.buffer, offset, length);
    this.blocks.set(whole.buffer, { memory: whole.buffer, offset, sizeClass, view, lent: true });
    return view;
  }

  private trimLater(): void {
    this.trimming ??= setTimeout(this.trim, this.idleMs).unref();
  }

  private readonly trim = (): void => {
    this.trimming = undefined;
    for (const sizeClass of this.classes) this.drop(sizeClass, sizeClass.untouched);
    if (this.retained > 0) this.trimLater();
  };

  private drop(sizeClass: SizeClass, count: number): void {
    for (const block of sizeClass.free.splice(0, count)) release(block);
    this.retained -= count * sizeClass.size;
    sizeClass.untouched = sizeClass.free.length;
  }
}

/** Returns the block's whole pages now: an idle process may not collect garbage for a long time. */
function release({ view, sizeClass }: Block): void {
  const address = addressOf(view);
  const start = Math.ceil(address / KERNEL_PAGE_BYTES) * KERNEL_PAGE_BYTES;
  const end = Math.floor((address + sizeClass.size) / KERNEL_PAGE_BYTES) * KERNEL_PAGE_BYTES;
  if (end > start) madvise(start, end - start, MADV_DONTNEED);
}
