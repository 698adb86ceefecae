import { assert } from "../core/errors.ts";

export interface Handle {
  count: number;
  /** Runs once this handle and all older ones are no longer held. */
  onDrained?: () => void;
}

/**
 * Counts the reads under way, so that no block is reused or patched under one. Reads that start
 * together share a handle, which makes holding one as cheap as an increment.
 */
export class Handles {
  #current: Handle = { count: 0 };
  readonly #older: Handle[] = [];

  hold(): Handle {
    this.#current.count++;
    return this.#current;
  }

  drop(handle: Handle): void {
    assert(handle.count-- > 0, "a handle is dropped once");
    this.#advance();
  }

  /** Runs `action` once all that is held now has been dropped, which may be at once. */
  afterHolders(action: () => void): void {
    this.#current.onDrained = action;
    this.#older.push(this.#current);
    this.#current = { count: 0 };
    this.#advance();
  }

  drained(): Promise<void> {
    return new Promise((resolve) => this.afterHolders(resolve));
  }

  #advance(): void {
    while (this.#older[0]?.count === 0) this.#older.shift()?.onDrained?.();
  }
}
