import { Fault } from "../core/errors.ts";
import { checkInteger, dataBytes, type Path, viewBytes } from "./arguments.ts";
import type { FileClient, Handle } from "./client.ts";
import { naming } from "./path-fault.ts";
import { Stats } from "./stats.ts";
import { Turns } from "./turns.ts";

/** An open file of the library. Calls may overlap, and writes take effect in the order that they were made. */
export class FileHandle implements AsyncDisposable {
  readonly path: Path;
  readonly #client: FileClient;
  readonly #handle: Handle;
  #position = 0;
  /** Reads that use the position take turns, since only their end tells where the next begins. */
  readonly #turns = new Turns();

  constructor(client: FileClient, handle: Handle, path: Path) {
    this.#client = client;
    this.#handle = handle;
    this.path = path;
  }

  /**
   * Fills `into` from `position`, or from where the last call without one ended.
   * Resolves with the number of bytes read, which is fewer only at the end of the file.
   */
  read(into: ArrayBufferView, position?: number, ...surplus: []): Promise<number> {
    return naming("read", [this.path], () => {
      refuseSurplus(surplus);
      const bytes = viewBytes("the buffer", into);
      if (position !== undefined) return this.#handle.read(checkInteger("the position", position), bytes);
      return this.#turns.take(async () => {
        const length = await this.#handle.read(this.#position, bytes);
        this.#position += length;
        return length;
      });
    });
  }

  /** Writes all of `data`, which may be reused once this resolves. It is durable after `sync` or `close`. */
  write(data: string | ArrayBufferView, position?: number, ...surplus: []): Promise<void> {
    return naming("write", [this.path], async () => {
      refuseSurplus(surplus);
      const bytes = dataBytes(data);
      if (position !== undefined) checkInteger("the position", position);
      const offset = position ?? this.#position;
      if (position === undefined) this.#position += bytes.length;
      await this.#handle.write(offset, bytes);
    });
  }

  /** Resolves once every earlier write is durable. */
  sync(): Promise<void> {
    return naming("sync", [this.path], () => this.#handle.sync());
  }

  truncate(length = 0): Promise<void> {
    return naming("truncate", [this.path], async () => {
      checkInteger("the length", length);
      await this.#handle.truncate(length);
    });
  }

  /** Asks the cluster, so that later reads reach what other clients have added and synced. */
  stat(): Promise<Stats> {
    return naming("stat", [this.path], async () => new Stats(await this.#client.getattr(this.#handle.inode.id)));
  }

  /** Resolves once every earlier write is durable. The file is closed even if it fails. */
  close(): Promise<void> {
    return naming("close", [this.path], () => this.#handle.close());
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

/** In `node:fs` the second argument is a place in the buffer. Taking it for the position would move the data. */
function refuseSurplus(surplus: readonly unknown[]): void {
  if (surplus.length === 0) return;
  throw new Fault("Invalid", "it takes no offset or length; pass a subarray and then the position in the file");
}
