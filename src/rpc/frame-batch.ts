import { KiB } from "../core/bytes.ts";
import type { BufferPool } from "../sys/host.ts";
import type { OutgoingFrame } from "./channel.ts";
import { HEADER_LENGTH, SEGMENT_ENTRY_LENGTH, writeHeader } from "./frame.ts";

/** Up to this length, copying bytes costs less than naming them to the kernel. */
const LONGEST_COPY = 2 * KiB;

const copiedLength = ({ length }: Uint8Array): number => (length <= LONGEST_COPY ? length : 0);

/** Frames laid out for one send. Headers and small pieces share a buffer, and large pieces stay where they are. */
export class FrameBatch {
  readonly parts: Uint8Array[] = [];

  readonly #pool: BufferPool;
  readonly #frames: readonly OutgoingFrame[];
  readonly #staging: Buffer;
  /** The run of `#staging` that is written and not yet among the parts. */
  #start = 0;
  #end = 0;

  constructor(pool: BufferPool, frames: readonly OutgoingFrame[]) {
    this.#pool = pool;
    this.#frames = frames;
    let length = 0;
    for (const { message, segments } of frames) {
      length += HEADER_LENGTH + copiedLength(message);
      for (const segment of segments) length += SEGMENT_ENTRY_LENGTH + copiedLength(segment);
    }
    this.#staging = pool.take(length);
    for (const frame of frames) {
      this.#end = writeHeader(frame, this.#staging, this.#end);
      this.#add(frame.message);
      for (const segment of frame.segments) this.#add(segment);
    }
    this.#endRun();
  }

  release(): void {
    this.#pool.give(this.#staging);
    for (const frame of this.#frames) frame.released();
  }

  #add(piece: Uint8Array): void {
    if (piece.length > LONGEST_COPY) {
      this.#endRun();
      this.parts.push(piece);
    } else {
      this.#staging.set(piece, this.#end);
      this.#end += piece.length;
    }
  }

  #endRun(): void {
    const length = this.#end - this.#start;
    if (length === this.#staging.length) this.parts.push(this.#staging);
    else if (length > 0) this.parts.push(this.#staging.subarray(this.#start, this.#end));
    this.#start = this.#end;
  }
}
