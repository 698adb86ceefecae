import type { Timer } from "../core/clock.ts";
import { must } from "../core/errors.ts";
import type { Bitmap } from "./bitmap.ts";
import { blockClass, blockPlace } from "./blocks.ts";
import type { Context } from "./context.ts";
import type { EngineSpace } from "./contract.ts";
import { Pool } from "./pool.ts";

/** Hands out blocks, and accounts for the disk's space. */
export class Allocator {
  readonly pools: readonly Pool[];

  readonly #context: Context;
  readonly #capacity: number;
  #timer: Timer | undefined;
  #sweeping: Promise<unknown> = Promise.resolve();
  #closed = false;

  /** The `held` blocks have no owner, and are busy until they are released. */
  constructor(context: Context, owned: readonly Bitmap[], held: readonly number[], capacity: number) {
    const { files, reserve, sizes } = context;
    this.#context = context;
    this.#capacity = capacity;
    const busy = owned.map((bitmap) => bitmap.copy());
    for (const block of held) must(busy[blockClass(block)]).set(blockPlace(block), true);
    this.pools = busy.map((bitmap, sizeClass) => new Pool(sizeClass, bitmap, files, reserve, sizes));
    reserve.reclaim = async () => {
      await this.#sweeping;
      return this.#sweep(true);
    };
    this.#scheduleSweep();
  }

  async take(sizeClass: number): Promise<number> {
    const pool = must(this.pools[sizeClass]);
    for (;;) {
      const block = pool.take();
      if (block !== undefined) return block;
      await pool.grow();
      this.#context.host.metrics.count("engine_pool_grown");
      this.#scheduleSweep();
    }
  }

  /** Nothing may read or write the block any more, now or after a crash. */
  release(block: number): void {
    must(this.pools[blockClass(block)]).release(block);
    this.#scheduleSweep();
  }

  space(): EngineSpace {
    const { reserve, health } = this.#context;
    let used = 0;
    let onDevice = reserve.spareBytes;
    for (const pool of this.pools) {
      used += pool.usedBytes;
      onDevice += pool.emptyBytes;
    }
    if (!this.#closed && !health.fault) reserve.refresh(used);
    const capacity = Math.min(this.#capacity, reserve.deviceCapacity);
    return { capacity, used, available: Math.max(0, Math.min(onDevice, capacity - reserve.headroom(capacity) - used)) };
  }

  async close(): Promise<void> {
    this.#closed = true;
    this.#timer?.cancel();
    await this.#sweeping;
  }

  #scheduleSweep(): void {
    if (this.#timer || this.#closed || !this.pools.some((pool) => pool.needsSweep)) return;
    const { host, sizes, health } = this.#context;
    this.#timer = host.clock.after(sizes.idleMs, () => {
      this.#sweeping = this.#sweep(false).then(
        () => {
          this.#timer = undefined;
          this.#scheduleSweep();
        },
        (error) => health.fail(error),
      );
    });
  }

  async #sweep(all: boolean): Promise<boolean> {
    this.#context.health.check();
    let found = false;
    for (const pool of this.pools) if (await pool.sweep(all)) found = true;
    if (found) this.#context.host.metrics.count("engine_space_given_back");
    return found;
  }
}
