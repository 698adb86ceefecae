import { expectFault, type Fault, must } from "../core/errors.ts";
import { Batch, type Span } from "./batch.ts";
import type { FileContext } from "./context.ts";

export interface Destination {
  /** Resolves once the batch is durable. */
  deliver(batch: Batch): Promise<void>;
  /** Told of durable batches in the order that they were begun, and of none after one that was lost. */
  retire(batch: Batch): void;
  fail(fault: Fault): void;
}

/** The writes to one file that are not yet durable. Spans go side by side, and each span's batches in order. */
export class WriteBehind {
  readonly #context: FileContext;
  readonly #chunkSize: number;
  readonly #destination: Destination;
  /** The unsettled batches of each span, by its start. Only the first may be on its way. */
  readonly #queues = new Map<number, Batch[]>();
  /** Oldest first. */
  readonly #unretired: Batch[] = [];
  #lastEnd = -1;
  #stopped = false;

  constructor(context: FileContext, chunkSize: number, destination: Destination) {
    this.#context = context;
    this.#chunkSize = chunkSize;
    this.#destination = destination;
  }

  /** How far the batches that have not retired reach. */
  reach(): number {
    return this.#unretired.reduce((reach, { end }) => Math.max(reach, end), 0);
  }

  /** Copies `data`, waiting for the budget as needed. One call at a time. Once stopped, it drops what is left.
   * If it is to stay `whole`, no length ends within it. */
  async add(offset: number, data: Uint8Array, whole: boolean): Promise<void> {
    const { budget, link } = this.#context;
    for (let done = 0; done < data.length;) {
      const at = offset + done;
      const span = this.#spanAt(at);
      const piece = data.subarray(done, span.end - offset);
      const vouches = whole && done + piece.length < data.length ? offset : at + piece.length;
      if (budget.spent) {
        link.host.metrics.count("write_pushed_back");
        await budget.whenFree(() => this.#addPiece(span, at, piece, vouches));
      } else this.#addPiece(span, at, piece, vouches);
      done += piece.length;
    }
  }

  /** Sends all that is here now, and resolves once it has settled. */
  async drain(): Promise<void> {
    await this.#hurry([...this.#queues.values()].flat());
  }

  /** As `drain`, for the writes that touch a range. Returns nothing if there are none. */
  drainRange(start: number, end: number): Promise<unknown> | undefined {
    if (this.#queues.size === 0) return undefined;
    const batches: Batch[] = [];
    for (let at = start; at < end;) {
      const span = this.#spanAt(at);
      const queue = this.#queues.get(span.start);
      if (queue?.some((batch) => batch.overlaps(start, end))) batches.push(...queue);
      at = span.end;
    }
    return batches.length === 0 ? undefined : this.#hurry(batches);
  }

  /** Drops every batch that is not on its way, and takes no more. */
  stop(): void {
    this.#stopped = true;
    for (const [start, queue] of this.#queues) {
      const dropped = queue.splice(queue[0]?.state === "sent" ? 1 : 0);
      if (queue.length === 0) this.#queues.delete(start);
      for (const batch of dropped) batch.settle("lost");
    }
  }

  #spanAt(offset: number): Span {
    const chunk = Math.floor(offset / this.#chunkSize);
    const { spanBytes } = this.#context;
    const start = offset - ((offset % this.#chunkSize) % spanBytes);
    return { chunk, start, end: Math.min(start + spanBytes, (chunk + 1) * this.#chunkSize) };
  }

  #addPiece(span: Span, offset: number, data: Uint8Array, vouches: number): void {
    if (this.#stopped) return;
    const batch = this.#openBatch(span);
    batch.add(offset, data, offset === span.start && offset === this.#lastEnd);
    batch.vouches = Math.max(batch.vouches, vouches);
    this.#lastEnd = offset + data.length;
    if (batch.full || this.#lastEnd === span.end) this.#makeDue(batch);
    else if (batch.state === "gathering") {
      batch.timer ??= this.#context.link.host.clock.after(this.#context.writeDelayMs, () => this.#makeDue(batch));
    }
  }

  #openBatch(span: Span): Batch {
    const queue = this.#queues.get(span.start) ?? [];
    const last = queue.at(-1);
    if (last !== undefined && last.state !== "sent" && !last.full) return last;
    const batch = new Batch(span, this.#context.link.host.pool, this.#context.budget);
    queue.push(batch);
    this.#queues.set(span.start, queue);
    this.#unretired.push(batch);
    return batch;
  }

  #hurry(batches: readonly Batch[]): Promise<unknown> {
    for (const batch of batches) this.#makeDue(batch);
    return Promise.all(batches.map(({ settled }) => settled));
  }

  #makeDue(batch: Batch): void {
    if (batch.state !== "gathering") return;
    batch.state = "due";
    batch.timer?.cancel();
    if (this.#queues.get(batch.span.start)?.[0] === batch) void this.#send(batch);
  }

  async #send(batch: Batch): Promise<void> {
    batch.state = "sent";
    let fault: Fault | undefined;
    try {
      await this.#destination.deliver(batch);
    } catch (error) {
      fault = expectFault(error);
      this.#destination.fail(fault);
    }
    const queue = must(this.#queues.get(batch.span.start));
    queue.shift();
    const [next] = queue;
    if (next === undefined) this.#queues.delete(batch.span.start);
    else if (next.state === "due") void this.#send(next);
    batch.settle(fault ? "lost" : "durable");
    while (this.#unretired[0]?.state === "durable") this.#destination.retire(must(this.#unretired.shift()));
  }
}
