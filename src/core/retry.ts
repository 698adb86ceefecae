import { type Clock, sleep } from "./clock.ts";
import { Fault, isRetryable } from "./errors.ts";

/** How long a client keeps trying before a program sees an error. Far above the time to detect a failure. */
export const DEFAULT_PATIENCE_MS = 60_000;

const FIRST_PAUSE_MS = 2;
const LONGEST_PAUSE_MS = 100;

/** Paces the attempts at one request, and ends them. */
export class Backoff {
  readonly #clock: Clock;
  readonly #patienceMs: number;
  readonly #began: number;
  #pauseMs = FIRST_PAUSE_MS;

  constructor(clock: Clock, patienceMs = Number.POSITIVE_INFINITY) {
    this.#clock = clock;
    this.#patienceMs = patienceMs;
    this.#began = clock.now();
  }

  /** Waits before the next attempt. Throws `error` if it is final, and `Unavailable` if patience has run out. */
  async after(error: unknown, subject: string): Promise<void> {
    if (!isRetryable(error)) throw error;
    if (this.#clock.now() - this.#began >= this.#patienceMs) {
      const cause = (error as Fault).message;
      throw new Fault("Unavailable", `${subject} was unavailable for ${this.#patienceMs / 1000} s: ${cause}`);
    }
    await this.pause();
  }

  /** Waits a little longer each time. */
  async pause(): Promise<void> {
    await sleep(this.#clock, this.#pauseMs);
    this.#pauseMs = Math.min(2 * this.#pauseMs, LONGEST_PAUSE_MS);
  }
}

/** Repeats `attempt` while it fails in a way that may pass. Patience counts from the first failure. */
export async function retry<T>(
  clock: Clock,
  patienceMs: number,
  subject: string,
  attempt: () => Promise<T>,
): Promise<T> {
  let backoff: Backoff | undefined;
  for (;;) {
    try {
      return await attempt();
    } catch (error) {
      backoff ??= new Backoff(clock, patienceMs);
      await backoff.after(error, subject);
    }
  }
}
