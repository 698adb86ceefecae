export interface WindowSize {
  readonly requests: number;
  /** A request weighs its message, its segments and the room that it has for the reply's. */
  readonly bytes: number;
}

/**
 * The unanswered requests on one connection. Both ends keep one. The server counts a request later
 * and lets go of it sooner than the client does, so it never refuses what the client's admits.
 */
export class Window {
  readonly #size: WindowSize;
  #requests = 0;
  #bytes = 0;

  constructor(size: WindowSize) {
    this.#size = size;
  }

  /** Counts a request in, if it fits. One that outweighs the whole window fits when it is alone. */
  admit(weight: number): boolean {
    const fits = this.#requests < this.#size.requests && this.#bytes + weight <= this.#size.bytes;
    if (!fits && this.#requests > 0) return false;
    this.#requests++;
    this.#bytes += weight;
    return true;
  }

  release(requests: number, weight: number): void {
    this.#requests -= requests;
    this.#bytes -= weight;
  }
}
