import type { Clock } from "../core/clock.ts";
import type { Fault } from "../core/errors.ts";

/** How soon after a failure the kernel's own second try arrives. */
const REPEAT_MS = 2000;

export interface Range {
  readonly handle: number;
  readonly offset: number;
  readonly size: number;
}

interface Failure extends Range {
  readonly fault: Fault;
  readonly until: number;
}

/**
 * When read-ahead fails, the kernel asks again for the page that the program wants. That request gets the same
 * answer at once, so that the program waits out the client's patience once, not twice.
 */
export class FailedReads {
  /** Oldest first. */
  readonly #failures = new Set<Failure>();
  readonly #clock: Clock;

  constructor(clock: Clock) {
    this.#clock = clock;
  }

  note({ handle, offset, size }: Range, fault: Fault): void {
    this.#failures.add({ handle, offset, size, fault, until: this.#clock.now() + REPEAT_MS });
  }

  /** Throws, once, the fault of a recent read that covered this one. */
  check({ handle, offset, size }: Range): void {
    for (const failure of this.#failures) {
      if (failure.until <= this.#clock.now()) {
        this.#failures.delete(failure);
      } else if (
        failure.handle === handle &&
        failure.offset <= offset &&
        offset + size <= failure.offset + failure.size
      ) {
        this.#failures.delete(failure);
        throw failure.fault;
      }
    }
  }
}
