/**
 * Keeps the loop awake between events that follow each other closely. Waking a core that has gone
 * to sleep costs more than serving a small read, and a read through a mount wakes three in a row.
 * A quiet process never polls, and neither does one whose core has other work.
 */
import { declare } from "./libc.ts";

/** How long to wait awake for the next event. */
const WINDOW_MS = 0.25;
/** Each close event adds one to the score, and each distant one halves it. Heartbeats stay far below the start. */
const START_SCORE = 8;
const MAX_SCORE = 64;
/** A yield that lasts this long gave the core to a long job, which a sleeper would have preempted. */
const CONTENDED_YIELD_MS = 1;
/** Polling then pauses for this many times as long, so that such waits take a small share of the time. */
const PAUSE_PER_WAIT = 20;
const MAX_PAUSE_MS = 500;

const schedYield = declare("int sched_yield()");

export class BusyPoll {
  polling = false;
  private readonly now: () => number;
  private score = 0;
  private lastEvent = 0;
  private pausedUntil = 0;
  private hasWork = false;

  constructor(now: () => number) {
    this.now = now;
  }

  onEvent(): void {
    const now = this.now();
    this.score = now - this.lastEvent < WINDOW_MS ? Math.min(this.score + 1, MAX_SCORE) : this.score >> 1;
    this.lastEvent = now;
    this.hasWork = true;
    if (this.polling || this.score < START_SCORE || now < this.pausedUntil) return;
    this.polling = true;
    // While an immediate is pending, Node looks at its descriptors without sleeping.
    setImmediate(this.poll);
  }

  private readonly poll = (): void => {
    // What this turn's events have queued runs after this call, and must not wait for a yield.
    if (this.hasWork) this.hasWork = false;
    else this.idle();
    if (this.polling) setImmediate(this.poll);
  };

  private idle(): void {
    const before = this.now();
    this.polling = before - this.lastEvent < WINDOW_MS && before >= this.pausedUntil;
    if (!this.polling) return;
    // Whoever we are waiting for may be queued on this very core.
    schedYield();
    const after = this.now();
    const waitedMs = after - before;
    if (waitedMs > CONTENDED_YIELD_MS) this.pausedUntil = after + Math.min(PAUSE_PER_WAIT * waitedMs, MAX_PAUSE_MS);
  }
}
