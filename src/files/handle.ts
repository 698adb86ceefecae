import { Fault } from "../core/errors.ts";
import type { Inode } from "../protocol/meta.ts";
import type { OpenFile } from "./open-file.ts";
import type { Writer } from "./writer.ts";

export interface Access {
  /** Every handle may read. */
  readonly write?: boolean;
  /** Writes ignore their offset, and go to the end of the file as this client knows it. */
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
  readonly onClosed: () => void;
}

/** One open of a file. Once a delayed write is lost, every later write, sync, flush and close of it fails. */
export class Handle {
  /** Absent if another client had the file open for writing, so that no cached page can be trusted. */
  readonly stamp: ContentStamp | undefined;
  readonly #opening: Opening;
  readonly #file: OpenFile;
  #closed: Promise<void> | undefined;

  constructor(opening: Opening) {
    this.#opening = opening;
    this.#file = opening.file;
    this.stamp = opening.stamp;
  }

  /** The file as this client last saw it, with its own writes. Asks no service. */
  get inode(): Inode {
    return this.#file.attributes();
  }

  /** Fills `into`, which is borrowed until then, and resolves with the count: fewer only at the end of the file. */
  read(offset: number, into: Uint8Array): Promise<number> {
    return this.#closed ? Promise.reject(closedHandle()) : this.#file.read(offset, into);
  }

  /** Resolves, with the offset used, once all of `data` is copied. That waits only if too much is dirty. */
  async write(offset: number, data: Uint8Array): Promise<number> {
    return this.#writer().write(this.#opening.append ? undefined : offset, data);
  }

  async truncate(length: number): Promise<Inode> {
    await this.#writer().truncate(length);
    return this.inode;
  }

  /** `fsync`: this client's writes to the file, and the length, are durable. Overwrites need no metadata service. */
  async sync(): Promise<void> {
    if (this.#closed) throw closedHandle();
    await (this.#opening.writer ?? this.#file.writer)?.sync();
  }

  /** What `close(2)` promises, with the handle left open: as `sync`, and the mtime too. Free if it cannot write. */
  async flush(): Promise<void> {
    if (this.#closed) throw closedHandle();
    await this.#opening.writer?.flush();
  }

  /** Flushes, and ends the handle even if that fails. May be called again. */
  close(): Promise<void> {
    this.#closed ??= (this.#opening.writer?.leave() ?? Promise.resolve()).finally(this.#opening.onClosed);
    return this.#closed;
  }

  #writer(): Writer {
    if (this.#closed) throw closedHandle();
    if (!this.#opening.writer) throw new Fault("BadHandle", "the file is not open for writing");
    return this.#opening.writer;
  }
}

function closedHandle(): Fault {
  return new Fault("BadHandle", "the file has been closed");
}
