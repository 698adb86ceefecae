import type { ByteString } from "../../src/core/bytes.ts";
import type { Random } from "../../src/core/random.ts";

const TWO_TO_32 = 2 ** 32;
const WARM_UP_DRAWS = 15;

/** The SFC32 generator. */
export class SeededRandom implements Random {
  readonly #state: Int32Array;

  constructor(seed: number) {
    this.#state = Int32Array.of(0, seed, seed / TWO_TO_32, 1);
    for (let i = 0; i < WARM_UP_DRAWS; i++) this.u32();
  }

  u32(): number {
    const state = this.#state;
    const b = state[1];
    const c = state[2];
    const result = (state[0] + b + state[3]++) | 0;
    state[0] = b ^ (b >>> 9);
    state[1] = c + (c << 3);
    state[2] = ((c << 21) | (c >>> 11)) + result;
    return result >>> 0;
  }

  /** In [0, 1). */
  fraction(): number {
    return this.u32() / TWO_TO_32;
  }

  below(bound: number): number {
    if (bound <= TWO_TO_32) return Math.floor(this.fraction() * bound);
    return ((this.u32() >>> 11) * TWO_TO_32 + this.u32()) % bound;
  }

  /** A real number in [low, high). */
  between(low: number, high: number): number {
    return low + this.fraction() * (high - low);
  }

  chance(probability: number): boolean {
    return this.fraction() < probability;
  }

  pick<T>(choices: readonly T[]): T {
    return choices[this.below(choices.length)];
  }

  buffer(length: number): Buffer {
    const buffer = Buffer.allocUnsafe(length);
    for (let i = 0, word = 0; i < length; i++, word >>>= 8) {
      if (i % 4 === 0) word = this.u32();
      buffer[i] = word;
    }
    return buffer;
  }

  bytes(length: number): ByteString {
    return this.buffer(length).toString("latin1");
  }

  /** Changes with every draw. */
  get fingerprint(): number {
    return this.#state.reduce((a, b) => a ^ b) >>> 0;
  }
}
