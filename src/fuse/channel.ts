/** The connection to the kernel: reads requests from /dev/fuse, and writes each one's answer exactly once. */
import { write } from "node:fs";
import { type ByteString, KiB, NO_BYTES } from "../core/bytes.ts";
import { assert } from "../core/errors.ts";
import * as libc from "../sys/libc.ts";
import { ERRNO } from "../sys/libc.ts";
import type { SystemHost } from "../sys/system.ts";
import { OUT_HEADER, ROOT_NODE, setInt64 } from "./abi.ts";
import { Dropper } from "./dropper.ts";
import { invalidation, NO_PAGES, nameInvalidation } from "./notices.ts";
import { MAX_TRANSFER } from "./reply.ts";
import { type Header, Inbox, type Operation, type Request } from "./request.ts";
import { Stalls } from "./stalls.ts";

/** The kernel refuses a read that could not hold the largest write with its headers. */
const INBOX_LENGTH = MAX_TRANSFER + 4 * KiB;
/** Requests read in one turn share their frames to the servers. The bound lets replies in between. */
const REQUESTS_PER_TURN = 64;
const MAX_SPARE_INBOXES = 16;

const newInbox = (root: number): Inbox => new Inbox(Buffer.allocUnsafeSlow(INBOX_LENGTH), root);

export type Served = Request<Exclude<Operation, "interrupt">>;

export class Channel {
  /** Resolves once the connection has ended and the descriptor is closed. */
  readonly ended: Promise<void>;
  /** The inode of the directory that is mounted. */
  readonly root: number;
  readonly #host: SystemHost;
  readonly #device: number;
  readonly #spareInboxes: Inbox[] = [];
  #inbox: Inbox;
  readonly #header = Buffer.alloc(OUT_HEADER.SIZE);
  readonly #headerView = new DataView(this.#header.buffer, this.#header.byteOffset, OUT_HEADER.SIZE);
  readonly #stalls: Stalls;
  readonly #dropper: Dropper;
  readonly #notices = new Set<Promise<void>>();
  readonly #ending = Promise.withResolvers<void>();
  #watch: { close(): void } | undefined;

  constructor(host: SystemHost, device: number, root: number) {
    this.root = root;
    this.#inbox = newInbox(root);
    this.#host = host;
    this.#device = device;
    this.#dropper = new Dropper(device);
    this.#stalls = new Stalls(host.clock, ({ header }) => {
      if (this.fail(header, ERRNO.EINTR)) host.metrics.count("fuse_interrupted");
    });
    this.ended = this.#ending.promise.then(async () => {
      await Promise.all(this.#notices);
      libc.close(device);
    });
  }

  get isOpen(): boolean {
    return this.#watch !== undefined;
  }

  /** A request's data is good only until `serve` returns, unless that calls `keepData`. */
  start(serve: (request: Served) => void): void {
    this.#watch = this.#host.watch(this.#device, () => this.#drain(serve));
  }

  /** Keeps the data of the request being served where it is, until the function returned is called. */
  keepData(): () => void {
    const kept = this.#inbox;
    this.#inbox = this.#spareInboxes.pop() ?? newInbox(this.root);
    return () => {
      if (this.#spareInboxes.length < MAX_SPARE_INBOXES) this.#spareInboxes.push(kept);
    };
  }

  /** Programs that still use the mount get ENOTCONN. */
  close(): void {
    this.#watch?.close();
    this.#watch = undefined;
    this.#stalls.close();
    this.#dropper.close();
    this.#ending.resolve();
  }

  /** Whether a program still waits for the answer. */
  isAwaited(header: Header): boolean {
    return this.#stalls.has(header.unique);
  }

  /** As `Stalls` has it. */
  interruption(header: Header): AbortSignal {
    return this.#stalls.interruption(header.unique);
  }

  /** False if the kernel no longer waits for the answer. Then whatever the answer would hand over is still ours. */
  reply(header: Header, body: Uint8Array = NO_BYTES): boolean {
    return this.#send(header.unique, 0, body);
  }

  fail(header: Header, errno: number): boolean {
    return this.#send(header.unique, errno, NO_BYTES);
  }

  /** As `expireAttributes`, and drops a file's pages too. Never await it for a page that the request in hand locks. */
  dropPages(file: number, offset = 0, length = 0): Promise<void> {
    return this.#drop(invalidation(file, offset, length));
  }

  /** Waits for whoever holds the directory's lock. */
  dropName(parent: number, name: ByteString): Promise<void> {
    return this.#drop(nameInvalidation(parent === this.root ? ROOT_NODE : parent, name));
  }

  /** Makes the kernel ask for a node's attributes again. It leaves the pages alone, and so waits for no request. */
  async expireAttributes(node: number): Promise<void> {
    if (!this.isOpen) return;
    const message = invalidation(node === this.root ? ROOT_NODE : node, NO_PAGES);
    // It fails only where the kernel has let go of the node, or of the mount.
    const notice = new Promise<void>((resolve) => write(this.#device, message, () => resolve()));
    this.#notices.add(notice);
    await notice;
    this.#notices.delete(notice);
  }

  async #drop(notice: DataView): Promise<void> {
    const drop = async (): Promise<void> => {
      if (this.isOpen) await this.#dropper.drop(notice);
    };
    // If its process has died, another is started.
    await drop().catch(drop);
  }

  #drain(serve: (request: Served) => void): void {
    for (let count = 0; count < REQUESTS_PER_TURN && this.isOpen; count++) {
      const length = libc.read(this.#device, this.#inbox.buffer);
      if (length === -ERRNO.EAGAIN || length === -ERRNO.EINTR) return;
      if (length === -ERRNO.ENODEV || length === -ERRNO.ECONNABORTED) {
        this.close();
        return;
      }
      const request = this.#inbox.decode(length);
      if (request === undefined) {
        this.#host.log.warn({ result: length }, "the kernel failed to deliver a request");
      } else if (request.op === "interrupt") {
        this.#stalls.interrupt(request.target);
      } else {
        if (request.op !== "forget") this.#stalls.begin(request);
        serve(request);
      }
    }
  }

  #send(unique: number, errno: number, body: Uint8Array): boolean {
    if (!this.#stalls.end(unique)) return false;
    this.#headerView.setUint32(OUT_HEADER.len, OUT_HEADER.SIZE + body.length, true);
    this.#headerView.setInt32(OUT_HEADER.error, -errno, true);
    setInt64(this.#headerView, OUT_HEADER.unique, unique);
    const result = libc.writev(this.#device, [this.#header, body]);
    assert(result !== -ERRNO.EINVAL, "the kernel understands the reply");
    return result >= 0;
  }
}
