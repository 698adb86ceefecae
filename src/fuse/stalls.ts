/**
 * Lets programs out of requests that a dead cluster leaves waiting. The work itself goes on, so who may be let out
 * depends on who could be misled:
 *
 * - A program that is being killed sees no result, and is let out of anything. The kernel does not tell us of it
 *   during asynchronous direct I/O or in the closes of its exit, so we look.
 * - A program that handles a signal gets EINTR only from a request that it can repeat, and only once the wait has
 *   outlasted a failover. Most programs are not ready for EINTR from a file.
 * - A program that waits for a lock is ready for it, and its request hears of a signal at once.
 */
import { constants as fs } from "node:fs";
import type { Clock, Timer } from "../core/clock.ts";
import { must } from "../core/errors.ts";
import type { Operation, Request } from "./request.ts";
import { isDying } from "./threads.ts";

const SWEEP_MS = 250;
const KILLED_AFTER_MS = 500;
const INTERRUPTED_AFTER_MS = 5000;

const REPEATABLE = new Set<Operation>([
  "lookup",
  "getattr",
  "readlink",
  "statfs",
  "read",
  "fsync",
  "getlk",
  "lseek",
  "opendir",
  "readdir",
]);

interface Wait {
  readonly request: Request;
  waitedMs: number;
  interrupted: boolean;
  interruption?: AbortController;
}

/** The requests that have had no answer yet. */
export class Stalls {
  readonly #waits = new Map<number, Wait>();
  readonly #clock: Clock;
  readonly #letOut: (request: Request) => void;
  #timer: Timer | undefined;

  constructor(clock: Clock, letOut: (request: Request) => void) {
    this.#clock = clock;
    this.#letOut = letOut;
  }

  begin(request: Request): void {
    this.#waits.set(request.header.unique, { request, waitedMs: 0, interrupted: false });
    this.#timer ??= this.#clock.after(SWEEP_MS, () => this.#sweep());
  }

  has(unique: number): boolean {
    return this.#waits.has(unique);
  }

  /** False if the request was answered before. */
  end(unique: number): boolean {
    return this.#waits.delete(unique);
  }

  interrupt(unique: number): void {
    const wait = this.#waits.get(unique);
    if (wait === undefined) return;
    wait.interrupted = true;
    wait.interruption?.abort();
  }

  /** To be asked as the request arrives. It is aborted by a signal to the program, and by the end of the mount. */
  interruption(unique: number): AbortSignal {
    const wait = must(this.#waits.get(unique));
    wait.interruption = new AbortController();
    return wait.interruption.signal;
  }

  close(): void {
    for (const { interruption } of this.#waits.values()) interruption?.abort();
    this.#waits.clear();
    this.#timer?.cancel();
  }

  async #sweep(): Promise<void> {
    for (const wait of [...this.#waits.values()]) {
      if (await mayLeave(wait)) this.#letOut(wait.request);
      wait.waitedMs += SWEEP_MS;
    }
    this.#timer = this.#waits.size > 0 ? this.#clock.after(SWEEP_MS, () => this.#sweep()) : undefined;
  }
}

async function mayLeave({ request, waitedMs, interrupted }: Wait): Promise<boolean> {
  if (interrupted && waitedMs >= INTERRUPTED_AFTER_MS && isRepeatable(request)) return true;
  // A long wait for a lock is no stall, and is not worth a look four times a second.
  if (request.op === "setlk" && request.wait && !interrupted) return false;
  // The pages of a mapping are not their writer's alone.
  if (request.op === "write" && request.writeback) return false;
  return waitedMs >= KILLED_AFTER_MS && isDying(request.header.thread);
}

function isRepeatable(request: Request): boolean {
  return request.op === "open" ? (request.flags & fs.O_TRUNC) === 0 : REPEATABLE.has(request.op);
}
