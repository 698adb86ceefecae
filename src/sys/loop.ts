/**
 * Time and the order of work, on top of Node's event loop.
 *
 * Queued work runs in rounds: completions, then the promises that they settle, then deferred actions,
 * then submissions to the kernel. A round rides on the microtask and tick queues, so it costs no system
 * call. Those queues would starve timers and sockets, so a run of rounds gives way now and then.
 */
import type { Clock, Timer } from "../core/clock.ts";
import { BusyPoll } from "./busy-poll.ts";
import { declare } from "./libc.ts";
import { addressOf } from "./memory.ts";

const CLOCK_BOOTTIME = 7;
/** `struct timespec`, in 32-bit words. */
const TIMESPEC = { seconds: 0, nanoseconds: 2, words: 4 } as const;
const MAX_ROUNDS_PER_TURN = 8;
/** Node fires a longer timeout at once. */
const MAX_TIMEOUT_MS = 2 ** 31 - 1;

const clockGettime = declare("int clock_gettime(int clock, uintptr_t time)");
const timespec = new Uint32Array(TIMESPEC.words);
const timespecAddress = addressOf(timespec);

/** `queueMicrotask` makes an async resource each time. */
const RESOLVED = Promise.resolve();

type Action = () => void;

/** Makes a bug an uncaught exception, from a place where a `throw` would be lost or would drop other work. */
export function crash(error: unknown): void {
  process.nextTick(() => {
    throw error;
  });
}

class ActionQueue {
  private actions: Action[] = [];

  get isEmpty(): boolean {
    return this.actions.length === 0;
  }

  add(action: Action): void {
    this.actions.push(action);
  }

  /** Actions added meanwhile wait for the next run. */
  run(): void {
    if (this.isEmpty) return;
    const actions = this.actions;
    this.actions = [];
    for (const action of actions) {
      try {
        action();
      } catch (error) {
        crash(error);
      }
    }
  }
}

export class Loop implements Clock {
  /** What `close` ends. */
  readonly resources = new Set<{ close(): void }>();
  closed = false;
  private readonly timeouts = new Set<NodeJS.Timeout>();
  private readonly completions = new ActionQueue();
  private readonly deferred = new ActionQueue();
  private readonly submissions = new ActionQueue();
  private scheduled = false;
  private turnWillEnd = false;
  private rounds = 0;
  private readonly busyPoll: BusyPoll | undefined;

  constructor({ busyPoll = false } = {}) {
    this.busyPoll = busyPoll ? new BusyPoll(() => this.now()) : undefined;
  }

  now(): number {
    clockGettime(CLOCK_BOOTTIME, timespecAddress);
    return (timespec[TIMESPEC.seconds] as number) * 1e3 + (timespec[TIMESPEC.nanoseconds] as number) / 1e6;
  }

  wall(): number {
    return Date.now();
  }

  after(delayMs: number, action: Action): Timer {
    const due = this.now() + delayMs;
    let timeout: NodeJS.Timeout;
    const wait = (ms: number): void => {
      timeout = setTimeout(fire, Math.min(Math.max(Math.ceil(ms), 1), MAX_TIMEOUT_MS));
      if (this.closed) timeout.unref();
      this.timeouts.add(timeout);
    };
    const fire = (): void => {
      this.timeouts.delete(timeout);
      // Node counts whole milliseconds and can be early. A lease must not seem to have ended before it has.
      const leftMs = due - this.now();
      if (leftMs > 0) wait(leftMs);
      else action();
    };
    wait(delayMs);
    return {
      cancel: () => {
        this.timeouts.delete(timeout);
        clearTimeout(timeout);
      },
    };
  }

  /** Reports an operation that finished within the call that started it. */
  complete(action: Action): void {
    this.completions.add(action);
    this.schedule();
  }

  defer(action: Action): void {
    this.deferred.add(action);
    this.schedule();
  }

  /** Runs last in the round, so that one system call carries all that the round queued. */
  submit(action: Action): void {
    this.submissions.add(action);
    this.schedule();
  }

  /** Notes that a descriptor is ready. Its callback's promises and ticks then run after the last one of this turn. */
  onEvent(): void {
    this.rounds = 0;
    this.busyPoll?.onEvent();
    // Node runs those queues only after a callback of its own, such as an immediate. Busy polling always has one due.
    if (this.turnWillEnd || this.busyPoll?.polling) return;
    this.turnWillEnd = true;
    setImmediate(this.endTurn);
  }

  close(): void {
    this.closed = true;
    for (const resource of this.resources) resource.close();
    for (const timeout of this.timeouts) timeout.unref();
  }

  private schedule(): void {
    if (this.scheduled) return;
    this.scheduled = true;
    if (this.rounds++ < MAX_ROUNDS_PER_TURN) void RESOLVED.then(this.startRound);
    else setImmediate(this.resume);
  }

  private readonly endTurn = (): void => {
    this.turnWillEnd = false;
  };

  private readonly resume = (): void => {
    this.rounds = 0;
    void RESOLVED.then(this.startRound);
  };

  private readonly startRound = (): void => {
    this.completions.run();
    // A tick that a microtask asks for runs only when no microtask is left.
    process.nextTick(this.endRound);
  };

  private readonly endRound = (): void => {
    this.deferred.run();
    this.submissions.run();
    this.scheduled = false;
    if (!(this.completions.isEmpty && this.deferred.isEmpty && this.submissions.isEmpty)) this.schedule();
  };
}
