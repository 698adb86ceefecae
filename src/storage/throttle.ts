import { type Clock, sleep } from "../core/clock.ts";

/** Time not used earns no more credit than this. */
const BURST_MS = 50;

/** Bounds background work: so many jobs at once, and so many bytes a second. */
export class Throttle {
  readonly #clock: Clock;
  readonly #bytesPerMs: number;
  readonly #waiting: (() => void)[] = [];
  #free: number;
  #paidUntil = Number.NEGATIVE_INFINITY;

  constructor(clock: Clock, bytesPerSecond: number, jobs: number) {
    this.#clock = clock;
    this.#bytesPerMs = bytesPerSecond / 1000;
    this.#free = jobs;
  }

  async run<T>(bytes: number, job: () => Promise<T>): Promise<T> {
    if (this.#free > 0) this.#free--;
    else await new Promise<void>((resolve) => this.#waiting.push(resolve));
    try {
      const now = this.#clock.now();
      const turn = Math.max(this.#paidUntil, now - BURST_MS);
      this.#paidUntil = turn + bytes / this.#bytesPerMs;
      if (turn > now) await sleep(this.#clock, turn - now);
      return await job();
    } finally {
      const next = this.#waiting.shift();
      if (next === undefined) this.#free++;
      else next();
    }
  }
}
