/** A set of integers from zero, a bit each, that grows as needed. */
export class Bitmap {
  #bytes: Buffer;

  constructor(bytes: Buffer = Buffer.alloc(0)) {
    this.#bytes = bytes;
  }

  /** No member is this large. */
  get limit(): number {
    return 8 * this.#bytes.length;
  }

  has(bit: number): boolean {
    return (this.#byteAt(bit) & (1 << (bit % 8))) !== 0;
  }

  set(bit: number, value: boolean): void {
    const at = Math.floor(bit / 8);
    const mask = 1 << (bit % 8);
    this.#reach(at + 1);
    this.#bytes[at] = value ? this.#byteAt(bit) | mask : this.#byteAt(bit) & ~mask;
  }

  /** The first bit in [start, end) that has `value`, or -1. */
  find(value: boolean, start: number, end: number): number {
    const without = value ? 0 : 0xff;
    for (let bit = start; bit < end;) {
      if (this.#byteAt(bit) === without) bit += 8 - (bit % 8);
      else if (this.has(bit) === value) return bit;
      else bit++;
    }
    return -1;
  }

  count(): number {
    let count = 0;
    for (let byte of this.#bytes) for (; byte !== 0; byte &= byte - 1) count++;
    return count;
  }

  copy(): Bitmap {
    return new Bitmap(Buffer.from(this.#bytes));
  }

  /** A view of the bytes that hold the bits, lowest bit first. */
  view(start: number, length: number): Buffer {
    this.#reach(start + length);
    return this.#bytes.subarray(start, start + length);
  }

  #byteAt(bit: number): number {
    return this.#bytes[Math.floor(bit / 8)] ?? 0;
  }

  #reach(length: number): void {
    if (length > this.#bytes.length)
      this.#bytes = Buffer.concat([this.#bytes], Math.max(length, 2 * this.#bytes.length));
  }
}
