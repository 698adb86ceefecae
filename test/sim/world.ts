/**
 * A deterministic world of processes on virtual time. One seed gives one history.
 *
 *   const world = new World(seed);
 *   const { host } = world.spawn("storage-1");
 *   await world.run(sleep(host.clock, 1000));
 *
 * Time moves only inside `run` and `advance`, and only one world may be running at a time.
 */
import { format } from "node:util";
import type { Clock, Timer } from "../../src/core/clock.ts";
import { assert } from "../../src/core/errors.ts";
import { type Log, SILENT } from "../../src/core/log.ts";
import { Metrics } from "../../src/core/metrics.ts";
import type { Host } from "../../src/sys/host.ts";
import { FakeNetwork, type NetworkOptions } from "./network.ts";
import { FakePool } from "./pool.ts";
import { SeededRandom } from "./random.ts";
import { Event, Timeline } from "./timeline.ts";

export interface WorldOptions {
  /** Gets each line that a process logs, stamped with virtual time. */
  readonly log?: (line: string) => void;
  readonly network?: Partial<NetworkOptions>;
}

export interface ProcessOptions {
  /** Of its clock against true time: 1.01 runs 1% fast. */
  readonly clockRate?: number;
  /** What its `clock.now()` read when the world began. */
  readonly clockOriginMs?: number;
  readonly wallOffsetMs?: number;
}

const WALL_ORIGIN_MS = Date.UTC(2030, 0, 1);
const DEFAULT_LIMIT_MS = 3_600_000;
const MAX_EVENTS_AT_ONE_INSTANT = 1_000_000;

/**
 * Node drains every promise between two immediates. Queued in batches they cost a tenth of a
 * microsecond each, against nearly one for a turn of the event loop.
 */
const STEPS_PER_TURN = 128;

interface Run {
  readonly limitAt: number;
  /** Set once the awaited promise has settled. */
  finish?: () => void;
  fail(error: unknown): void;
}

export class World {
  readonly seed: number;
  readonly random: SeededRandom;
  readonly metrics = new Metrics();
  readonly network: FakeNetwork;
  /** Those alive. */
  readonly processes = new Set<SimProcess>();
  /** True time in milliseconds. */
  now = 0;
  eventCount = 0;

  readonly #options: WorldOptions;
  readonly #timeline = new Timeline();
  #runs: Run[] = [];
  #runsNeedReview = false;
  #limitAt = Infinity;
  #stepsQueued = 0;
  #eventsAtThisInstant = 0;
  #spawned = 0;
  #hash = 0;
  #failure: { error: unknown } | undefined;
  #otherRejectionListeners: NodeJS.UnhandledRejectionListener[] = [];

  constructor(seed: number, options: WorldOptions = {}) {
    this.seed = seed;
    this.#options = options;
    this.random = new SeededRandom(seed);
    this.network = new FakeNetwork(this, options.network);
  }

  /** Starts a process, and its machine if the power was cut. */
  spawn(name: string, machine = name, options: ProcessOptions = {}): SimProcess {
    this.network.powerOn(machine);
    const spawned = new SimProcess(this, ++this.#spawned, name, machine, this.#logFor(name), options);
    this.processes.add(spawned);
    return spawned;
  }

  /** Kills the machine's processes. Their peers hear nothing until something is spawned there again. */
  cutPower(machine: string): void {
    this.network.powerOff(machine);
    for (const each of this.processes) if (each.machine === machine) each.kill();
  }

  /** Schedules on true time. With an owner, it waits while that is paused and is dropped once that is dead. */
  after(delayMs: number, action: () => void, owner?: SimProcess): Timer {
    return this.at(delayMs > 0 ? this.now + delayMs : this.now, action, owner);
  }

  /** Events for one instant run in the order that they were scheduled. */
  at(time: number, action: () => void, owner?: SimProcess): Timer {
    const event = new Event(action, owner);
    this.#timeline.add(event, time);
    return event;
  }

  /**
   * Runs the world until `work` settles. Fails if nothing is left to happen, if `limitMs` of virtual time
   * pass, or if simulated code throws or leaves a rejection unhandled. Calls may nest and overlap.
   */
  run<T>(work: Promise<T> | (() => Promise<T>), limitMs = DEFAULT_LIMIT_MS): Promise<T> {
    return new Promise((resolve, reject) => {
      const promise = typeof work === "function" ? work() : work;
      const run: Run = { limitAt: this.now + limitMs, fail: reject };
      const settled = (): void => {
        run.finish = () => resolve(promise);
        this.#runsNeedReview = true;
      };
      promise.then(settled, settled);
      this.#setRuns([...this.#runs, run]);
      if (this.#stepsQueued === 0) this.#queueSteps();
    });
  }

  advance(ms: number): Promise<void> {
    return this.run(this.sleep(ms), Infinity);
  }

  /** For scripts inside `run`. It does not move time by itself. */
  sleep(ms: number): Promise<void> {
    return new Promise((resolve) => this.after(ms, resolve));
  }

  /** Ends present and later runs with this error, as a crash in simulated code does. */
  readonly fail = (error: unknown): void => {
    this.#failure ??= { error };
    this.#runsNeedReview = true;
  };

  /** Mixes a 32-bit integer into the digest. */
  record(value: number): void {
    const mixed = Math.imul(this.#hash ^ value, 0x9e3779b1);
    this.#hash = mixed ^ (mixed >>> 15);
  }

  /** Covers each event's time and process, every byte sent and every random draw. */
  get digest(): string {
    return `${this.eventCount}-${(this.#hash >>> 0).toString(16)}-${this.random.fingerprint.toString(16)}`;
  }

  #queueSteps(): void {
    this.#stepsQueued = STEPS_PER_TURN;
    for (let i = 0; i < STEPS_PER_TURN; i++) setImmediate(this.#step);
  }

  readonly #step = (): void => {
    if (this.#runsNeedReview) this.#reviewRuns();
    else if (this.#runs.length > 0) this.#fireNext();
    if (--this.#stepsQueued === 0 && this.#runs.length > 0) this.#queueSteps();
  };

  #fireNext(): void {
    const event = this.#timeline.first();
    if (event === undefined) {
      this.#giveUp(this.#runs, "deadlock: the awaited promise is pending and nothing is left to happen");
    } else if (event.time > this.#limitAt) {
      const late = this.#runs.filter((run) => event.time > run.limitAt);
      this.#giveUp(late, "the awaited promise is still pending at its virtual time limit");
    } else {
      this.#timeline.removeFirst();
      this.#fire(event);
    }
  }

  #fire(event: Event): void {
    if (event.time > this.now) {
      this.now = event.time;
      this.#eventsAtThisInstant = 0;
    }
    this.eventCount++;
    this.record(((this.now * 1024) | 0) ^ ((event.owner?.id ?? 0) << 24));
    try {
      assert(++this.#eventsAtThisInstant < MAX_EVENTS_AT_ONE_INSTANT, "no loop of events keeps time from moving");
      if (event.owner === undefined) event.fire();
      else event.owner.dispatch(event);
    } catch (error) {
      this.fail(error);
    }
  }

  #giveUp(runs: readonly Run[], reason: string): void {
    for (const run of runs) run.fail(new Error(`seed ${this.seed} at ${this.now.toFixed(3)} ms: ${reason}`));
    this.#setRuns(this.#runs.filter((run) => !runs.includes(run)));
  }

  #reviewRuns(): void {
    this.#runsNeedReview = false;
    const failure = this.#failure;
    for (const run of this.#runs) {
      if (failure) run.fail(failure.error);
      else run.finish?.();
    }
    this.#setRuns(failure ? [] : this.#runs.filter((run) => run.finish === undefined));
  }

  /** While anything runs, unhandled rejections belong to the world and not to the test runner. */
  #setRuns(runs: Run[]): void {
    if (this.#runs.length === 0 && runs.length > 0) {
      this.#otherRejectionListeners = process.listeners("unhandledRejection");
      process.removeAllListeners("unhandledRejection").on("unhandledRejection", this.fail);
      this.#runsNeedReview ||= this.#failure !== undefined;
    } else if (this.#runs.length > 0 && runs.length === 0) {
      process.off("unhandledRejection", this.fail);
      for (const listener of this.#otherRejectionListeners) process.on("unhandledRejection", listener);
    }
    this.#runs = runs;
    this.#limitAt = runs.reduce((limit, run) => Math.min(limit, run.limitAt), Infinity);
  }

  #logFor(name: string): Log {
    const { log } = this.#options;
    if (log === undefined) return SILENT;
    const emit = (level: string) => (fields: Record<string, unknown>, message: string) =>
      log(format("%s %s %s: %s %j", this.now.toFixed(3).padStart(11), level, name, message, fields));
    return { info: emit("info "), warn: emit("warn "), error: emit("error") };
  }
}

export class SimProcess {
  readonly id: number;
  readonly name: string;
  readonly machine: string;
  readonly pool = new FakePool();
  readonly host: Host;
  state: "running" | "paused" | "dead" = "running";
  /** May be changed at any time, as an operator may set the date. */
  wallOffsetMs: number;

  readonly #world: World;
  /** What came due while it was paused. */
  #backlog: Event[] = [];
  readonly #onKill: (() => void)[] = [];

  constructor(world: World, id: number, name: string, machine: string, log: Log, options: ProcessOptions) {
    this.#world = world;
    this.id = id;
    this.name = name;
    this.machine = machine;
    this.wallOffsetMs = options.wallOffsetMs ?? 0;
    this.host = {
      clock: this.#makeClock(options),
      random: world.random,
      network: world.network.attach(this),
      pool: this.pool,
      log,
      metrics: world.metrics,
    };
  }

  /** As SIGKILL: its timers and callbacks never run again, and its peers see their streams end. */
  kill(): void {
    if (this.state === "dead") return;
    this.state = "dead";
    this.#backlog = [];
    this.#world.processes.delete(this);
    for (const action of this.#onKill) action();
  }

  /** Lets a fake release what the process held. */
  onKill(action: () => void): void {
    this.#onKill.push(action);
  }

  /** As SIGSTOP: its clock goes on, and its sockets still accept and buffer. */
  pause(): void {
    if (this.state === "running") this.state = "paused";
  }

  resume(): void {
    if (this.state !== "paused") return;
    this.state = "running";
    for (const event of this.#backlog.splice(0)) this.#world.after(0, () => event.fire(), this);
  }

  dispatch(event: Event): void {
    if (this.state === "running") event.fire();
    else if (this.state === "paused") this.#backlog.push(event);
  }

  #makeClock({ clockRate = 1, clockOriginMs = 0 }: ProcessOptions): Clock {
    const world = this.#world;
    // Rounding must not let a timer see a time before the one that it was set for.
    let reached = 0;
    const now = (): number => Math.max(reached, clockOriginMs + world.now * clockRate);
    return {
      now,
      wall: () => Math.floor(WALL_ORIGIN_MS + this.wallOffsetMs + world.now * clockRate),
      after: (delayMs, action) => {
        assert(Number.isFinite(delayMs), "a timer's delay is a finite number");
        const due = now() + delayMs;
        const fire = (): void => {
          reached = Math.max(reached, due);
          action();
        };
        return world.after(delayMs / clockRate, fire, this);
      },
      defer: (action) => void world.at(world.now, action, this),
    };
  }
}
