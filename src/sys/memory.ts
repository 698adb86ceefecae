/** Addresses of JavaScript memory, and the vectors of them that the kernel reads. Little-endian, 64-bit. */
import koffi from "koffi";
import { must } from "../core/errors.ts";

const TWO_TO_32 = 2 ** 32;

/** The most entries that the kernel takes in one vector. */
export const IOV_MAX = 1024;
/** `struct iovec`, in 32-bit words. */
const IOVEC = { base: 0, length: 2, words: 4 } as const;

/** Holds for as long as `bytes` is reachable. User addresses stay below 2^53. */
export function addressOf(bytes: ArrayBufferView): number {
  // A small typed array starts on the heap, where it moves. Asking for its buffer takes it off for good.
  return Number(koffi.address(bytes.buffer)) + bytes.byteOffset;
}

/** Stores an integer below 2^53 in two words. */
export function store64(words: Uint32Array, at: number, value: number): void {
  words[at] = value >>> 0;
  words[at + 1] = value / TWO_TO_32;
}

/** An array of `struct iovec`. */
export class IoVector {
  private readonly words: Uint32Array;
  readonly address: number;
  /** Held so that the addresses stay good. */
  parts: readonly Uint8Array[] = [];
  /** The entries in use, and the bytes that they cover. */
  count = 0;
  length = 0;

  constructor(capacity: number) {
    this.words = new Uint32Array(capacity * IOVEC.words);
    this.address = addressOf(this.words);
  }

  /** Describes as many of `parts` as fit, leaving out empty ones. */
  fill(parts: readonly Uint8Array[]): void {
    const words = this.words;
    let at = 0;
    let length = 0;
    for (const part of parts) {
      if (at === words.length) break;
      if (part.length === 0) continue;
      store64(words, at + IOVEC.base, addressOf(part));
      store64(words, at + IOVEC.length, part.length);
      length += part.length;
      at += IOVEC.words;
    }
    this.parts = parts;
    this.count = at / IOVEC.words;
    this.length = length;
  }
}

/** What is left of a gathered write, which the kernel may take in pieces. */
export class Unwritten {
  private readonly parts: readonly Uint8Array[];
  private first = 0;
  private skip = 0;

  constructor(parts: readonly Uint8Array[]) {
    this.parts = parts;
    this.advance(0);
  }

  get isEmpty(): boolean {
    return this.first === this.parts.length;
  }

  /** As much as one call takes. The first part is never empty. */
  next(): readonly Uint8Array[] {
    if (this.first === 0 && this.skip === 0 && this.parts.length <= IOV_MAX) return this.parts;
    const window = this.parts.slice(this.first, this.first + IOV_MAX);
    window[0] = must(window[0]).subarray(this.skip);
    return window;
  }

  advance(length: number): void {
    this.skip += length;
    for (let part = this.parts[this.first]; part && part.length <= this.skip; part = this.parts[++this.first]) {
      this.skip -= part.length;
    }
  }
}
