import type { Clock } from "../core/clock.ts";
import type { Log } from "../core/log.ts";
import type { Metrics } from "../core/metrics.ts";
import type { Random } from "../core/random.ts";
import type { Network } from "./network.ts";

/** Buffers outside the heap, reused so that the data path makes no garbage. */
export interface BufferPool {
  /** Exactly `length` bytes, holding whatever was there before. */
  take(length: number): Buffer;
  /** Takes back the very Buffer that `take` returned, once. No view of it may be used afterwards. */
  give(buffer: Buffer): void;
}

/** All that one process knows of the world, bar its disks and KV. The simulator passes a fake one. */
export interface Host {
  readonly clock: Clock;
  readonly random: Random;
  readonly network: Network;
  readonly pool: BufferPool;
  readonly log: Log;
  readonly metrics: Metrics;
}
