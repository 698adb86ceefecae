/** Bounds the bytes that one client holds for writes that are not yet durable. */
export class Budget {
  readonly limit: number;
  #used = 0;
  readonly #waiting: (() => void)[] = [];

  constructor(limit: number) {
    this.limit = limit;
  }

  get spent(): boolean {
    return this.#used >= this.limit;
  }

  /** Runs `action` once there is room, after those that came before. It may overshoot by what it then takes. */
  whenFree(action: () => void): Promise<void> {
    return new Promise((resolve) => {
      this.#waiting.push(() => resolve(action()));
    });
  }

  take(bytes: number): void {
    this.#used += bytes;
  }

  give(bytes: number): void {
    this.#used -= bytes;
    while (!this.spent && this.#waiting.length > 0) this.#waiting.shift()?.();
  }
}
