const ignore = (): void => {};

/** Runs pieces of work one at a time, in the order given. */
export class Turns {
  #last: Promise<void> = Promise.resolve();

  take<T>(work: () => Promise<T>): Promise<T> {
    const result = this.#last.then(work);
    this.#last = result.then(ignore, ignore);
    return result;
  }

  /** Resolves when all that was given so far has ended, well or badly. */
  passed(): Promise<void> {
    return this.#last;
  }
}

/** Gives each caller a run of `work` that begins after its call. Callers that must wait share the next run. */
export class SharedRuns {
  readonly #turns = new Turns();
  readonly #work: () => Promise<void>;
  #next: Promise<void> | undefined;

  constructor(work: () => Promise<void>) {
    this.#work = work;
  }

  run(): Promise<void> {
    this.#next ??= this.#turns.take(() => {
      this.#next = undefined;
      return this.#work();
    });
    return this.#next;
  }
}
