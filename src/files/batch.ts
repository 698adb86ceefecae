import type { Change } from "../chain/contract.ts";
import type { ByteString } from "../core/bytes.ts";
import type { Timer } from "../core/clock.ts";
import type { BufferPool } from "../sys/host.ts";
import type { Budget } from "./budget.ts";

const MAX_EXTENTS = 64;
/** Each batch is charged this share of the budget besides its bytes, which bounds the updates in flight. */
const MAX_BATCHES = 1024;
const GROWTH = 4;

/** A run of written bytes, at the start of a pooled buffer. */
interface Extent {
  readonly offset: number;
  length: number;
  buffer: Buffer;
}

/** A part of one chunk, or all of it, as offsets in the file. */
export interface Span {
  readonly chunk: number;
  readonly start: number;
  readonly end: number;
}

/** The writes to one span that will travel as one update. */
export class Batch {
  readonly span: Span;
  /** Gathering waits for more writes. Due waits only for the span's batch before it, and still takes writes. */
  state: "gathering" | "due" | "sent" | "durable" | "lost" = "gathering";
  /** The offset after its last byte. */
  end = 0;
  /** How long the file may be said to be once it has retired. That leaves out the first part of an append. */
  vouches = 0;
  /** The generation that it was last sent under. */
  generation = 0;
  timer: Timer | undefined;
  readonly #settling = Promise.withResolvers<void>();
  /** Resolves once it is durable or lost. */
  readonly settled = this.#settling.promise;

  readonly #pool: BufferPool;
  readonly #budget: Budget;
  /** Where they overlap, the later one wins. */
  readonly #extents: Extent[] = [];
  #length = 0;
  #charged = 0;

  constructor(span: Span, pool: BufferPool, budget: Budget) {
    this.span = span;
    this.#pool = pool;
    this.#budget = budget;
    this.#charge(Math.floor(budget.limit / MAX_BATCHES));
  }

  get full(): boolean {
    return this.#extents.length === MAX_EXTENTS || this.#length >= this.span.end - this.span.start;
  }

  /** Copies `data`. For a `streaming` writer it makes room for the rest of the span, to copy each byte once. */
  add(offset: number, data: Uint8Array, streaming: boolean): void {
    const end = offset + data.length;
    let extent = this.#extents.findLast((each) => each.offset < end && offset <= each.offset + each.length);
    if (extent === undefined || offset < extent.offset) {
      extent = { offset, length: 0, buffer: this.#pool.take(streaming ? this.span.end - offset : data.length) };
      this.#charge(extent.buffer.length);
      this.#extents.push(extent);
    }
    const length = Math.max(extent.length, end - extent.offset);
    if (length > extent.buffer.length) this.#grow(extent, length);
    extent.buffer.set(data, offset - extent.offset);
    this.#length += length - extent.length;
    extent.length = length;
    this.end = Math.max(this.end, end);
  }

  overlaps(start: number, end: number): boolean {
    return this.#extents.some(({ offset, length }) => offset < end && start < offset + length);
  }

  changes(key: ByteString, chunkStart: number): Change[] {
    return this.#extents.map(({ offset, length, buffer }) => ({
      kind: "write",
      key,
      offset: offset - chunkStart,
      data: buffer.subarray(0, length),
    }));
  }

  /** Frees its memory, which may let waiting writes in before this returns. */
  settle(state: "durable" | "lost"): void {
    this.state = state;
    this.timer?.cancel();
    for (const { buffer } of this.#extents.splice(0)) this.#pool.give(buffer);
    this.#settling.resolve();
    this.#budget.give(this.#charged);
  }

  #grow(extent: Extent, length: number): void {
    const { buffer } = extent;
    extent.buffer = this.#pool.take(Math.min(GROWTH * length, this.span.end - extent.offset));
    buffer.copy(extent.buffer, 0, 0, extent.length);
    this.#charge(extent.buffer.length - buffer.length);
    this.#pool.give(buffer);
  }

  #charge(bytes: number): void {
    this.#charged += bytes;
    this.#budget.take(bytes);
  }
}
