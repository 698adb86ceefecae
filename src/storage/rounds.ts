/** Shares one question among many askers. Each gets an answer to a round that began after it asked. */
export class Rounds<T> {
  readonly #ask: () => Promise<T>;
  #running: Promise<unknown> | undefined;
  #queued: Promise<T> | undefined;

  constructor(ask: () => Promise<T>) {
    this.#ask = ask;
  }

  next(): Promise<T> {
    if (this.#queued !== undefined) return this.#queued;
    if (this.#running === undefined) return this.#start();
    this.#queued = this.#running.then(() => {
      this.#queued = undefined;
      return this.#start();
    });
    return this.#queued;
  }

  #start(): Promise<T> {
    const round = this.#ask();
    const end = (): void => {
      this.#running = undefined;
    };
    this.#running = round.then(end, end);
    return round;
  }
}
