/** Addresses of JavaScript memory, and the vectors of them that the kernel reads. Little-endian, 64-bit. */
import koffi from "koffi";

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

/** An array of `struct iovec`. Whoever fills it keeps the parts reachable until the kernel is done with them. */
export class IoVector {
  private readonly words: Uint32Array;
  readonly address: number;
  /** The entries in use, and the bytes that they cover. */
  count = 0;
  length = 0;

  constructor(capacity: number) {
    this.words = new Uint32Array(Math.min(capacity, IOV_MAX) * IOVEC.words);
    this.address = addressOf(this.words);
  }

  /** Describes as much of `parts` as fits, starting `skip` bytes into part `first`. */
  fill(parts: readonly Uint8Array[], first = 0, skip = 0): void {
    const words = this.words;
    let at = 0;
    let length = 0;
    for (let i = first; i < parts.length && at < words.length; i++) {
      const part = parts[i] as Uint8Array;
      const start = i === first ? skip : 0;
      if (part.length === start) continue;
      store64(words, at + IOVEC.base, addressOf(part) + start);
      store64(words, at + IOVEC.length, part.length - start);
      length += part.length - start;
      at += IOVEC.words;
    }
    this.count = at / IOVEC.words;
    this.length = length;
  }
}
