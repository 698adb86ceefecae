import { Fault } from "../core/errors.ts";
import type { Inode } from "../protocol/meta.ts";
import type { OpenFile } from "./open-file.ts";
import type { Writer } from "./writer.ts";

export interface Access {
  /** Every handle may read. */
  readonly write?: boolean;
  /** Writes ignore their offset, and go to the end of the file. */
  readonly append?: boolean;
}

/**
 * Pages cached under an earlier open of the file are still good if its `after` equals this open's `before`.
 * This client's own opens and writes keep that so. A truncate, or a writer elsewhere, does not.
 */
export interface ContentStamp {
  readonly before: number;
  readonly after: number;
}

export interface Opening {
  readonly file: OpenFile;
  /** Present, and already counting this handle, if it may write. */
  readonly writer: Writer | undefined;
  readonly append: boolean;
  readonly stamp: ContentStamp | undefined;
  /** Gives up the locks that were taken through the handle, if there may be any. */
  readonly unlock: () => Promise<unknown> | undefined;
  readonly onClosed: () => void;
}

/** One open of a file. Once a delayed write is lost, every later write, sync, flush and close of it fails. */
export class Handle {
  /** Absent if another client had the file open for writing, so that no cached page can be trusted. */
  readonly stamp: ContentStamp | undefined;
  readonly #opening: Opening;
  readonly #file: OpenFile;
  #closed: Promise<void> | undefined;
  #revoked: Fault | undefined;

  constructor(opening: Opening) {
    this.#opening = opening;
    this.#file = opening.file;
    this.stamp = opening.stamp;
  }

  get id(): number {
    return this.#file.id;
  }

  get length(): number {
    return this.#file.length;
  }

  /** The file as this client last saw it, with its own writes. Asks no service. */
  get inode(): Inode {
    return this.#file.attributes();
  }

  /** Fills `into`, which is borrowed until then, and resolves with the count: fewer only at the end of the file. */
  read(offset: number, into: Uint8Array): Promise<number> {
    const refusal = this.#refusal();
    return refusal ? Promise.reject(refusal) : this.#file.read(offset, into);
  }

  /**
   * The first offset from `offset` that is data, or a hole. Failing that, `limit` or the end of the file. Holes are
   * whole chunks and the ends of chunks: other zeros count as data.
   */
  seek(offset: number, wanted: "data" | "hole", limit = Number.POSITIVE_INFINITY): Promise<number> {
    const refusal = this.#refusal();
    return refusal ? Promise.reject(refusal) : this.#file.seek(offset, wanted, limit);
  }

  /** Resolves, with the offset used, once all of `data` is copied. That waits only if too much is dirty. */
  async write(offset: number, data: Uint8Array): Promise<number> {
    return this.#writer().write(this.#opening.append ? undefined : offset, data);
  }

  /** As `write`, at the end of the file. With `more`, no other client's append comes before the next one here. */
  async append(data: Uint8Array, more: boolean): Promise<number> {
    return this.#writer().write(undefined, data, more);
  }

  /** Makes the file at least this long, with a hole. */
  async extend(length: number): Promise<void> {
    await this.#writer().extend(length);
  }

  /** Zeroes a range that is not empty, and frees its whole chunks. The length stays. */
  async punch(offset: number, length: number): Promise<void> {
    await this.#writer().punch({ start: offset, end: offset + length });
  }

  /** Fails if a write has been lost. */
  checkWrites(): void {
    this.#opening.writer?.check();
  }

  /** A lock that was taken through it is lost, so it reads and writes no more. */
  revoke(fault: Fault): void {
    this.#revoked = fault;
  }

  async truncate(length: number): Promise<Inode> {
    await this.#writer().truncate(length);
    return this.inode;
  }

  /** `fsync`: this client's writes to the file, and the length, are durable. Overwrites need no metadata service. */
  async sync(): Promise<void> {
    this.#check();
    await (this.#opening.writer ?? this.#file.writer)?.sync();
  }

  /** What `close(2)` promises, with the handle left open: as `sync`, and the mtime too. Free if it cannot write. */
  async flush(): Promise<void> {
    if (this.#closed) throw closedHandle();
    await this.#opening.writer?.flush();
  }

  /** Flushes, and ends the handle even if that fails. May be called again. */
  close(): Promise<void> {
    const { writer, unlock, onClosed } = this.#opening;
    const leave = (): Promise<void> => writer?.leave() ?? Promise.resolve();
    this.#closed ??= (unlock()?.then(leave) ?? leave()).finally(onClosed);
    return this.#closed;
  }

  #refusal(): Fault | undefined {
    return this.#closed ? closedHandle() : this.#revoked;
  }

  #check(): void {
    const refusal = this.#refusal();
    if (refusal) throw refusal;
  }

  #writer(): Writer {
    this.#check();
    if (!this.#opening.writer) throw new Fault("BadHandle", "the file is not open for writing");
    return this.#opening.writer;
  }
}

function closedHandle(): Fault {
  return new Fault("BadHandle", "the file has been closed");
}
