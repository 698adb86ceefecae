/**
 * The embedded engine's log, shared by the processes that use it. A commit to LMDB itself takes two flushes of
 * scattered pages, and an append here takes one.
 *
 * The log runs in epochs. One ends with the record that reaches `EPOCH_BYTES`, and two files take turns to hold them.
 * A record is a u32 length, a u32 checksum and a condensed list of changes. The checksum continues that of the record before, or
 * starts from the epoch's number, so what an earlier epoch or a dead writer left in a file never passes for a record.
 *
 * The file `head` says how far the log is flushed, and readers go no further. It is never flushed itself:
 * whoever opens the log looks for records beyond it.
 */
import { constants, fstatSync, readSync, writeSync } from "node:fs";
import { type FileHandle, open } from "node:fs/promises";
import { join } from "node:path";
import { promisify } from "node:util";
import { KiB } from "../core/bytes.ts";
import { checksum } from "../core/checksum.ts";
import { Fault, must } from "../core/errors.ts";
import { decode, encode, struct, u32, u53 } from "../core/layout.ts";
import { declare, describeErrno, ERRNO, flock, LOCK_EX, LOCK_NB } from "../sys/libc.ts";
import { Changes, condense, expand } from "./journal.ts";
import { END_OF_KEYS } from "./kv.ts";
import { type ChangeTree, changesIn, type KeyChange, withChange } from "./overlay.ts";

/** Bounds the changes held in memory, and how long folding them into LMDB holds the loop. */
const EPOCH_BYTES = 512 * KiB;
/** Written ahead, since a write that extends a file must also flush the file system's journal. */
const FILE_BYTES = EPOCH_BYTES + 64 * KiB;
const FILE_NAMES = ["log.0", "log.1", "head"];
const FILE_MODE = 0o600;

const Header = struct({ length: u32, checksum: u32 });
const HEADER_BYTES = 8;
/** Twice, so that a read which meets a write half way can tell. */
const Head = struct({ position: u53, again: u53 });
const HEAD_BYTES = 16;

const LOCK_UN = 8;
const waitForLock = promisify<number, number, number>(declare("int flock(int fd, int operation)").async);

/** The changes of one epoch. */
export interface Layer {
  readonly epoch: number;
  readonly tree: ChangeTree;
}

/** Where a record lies, with its header. */
interface Place {
  readonly file: FileHandle;
  readonly offset: number;
  readonly length: number;
}

export class CommitLog {
  readonly #files: readonly FileHandle[];
  readonly #head: number;
  readonly #headBytes = Buffer.alloc(HEAD_BYTES);
  /** Oldest first: the whole epochs that LMDB may not have yet. */
  #ended: readonly Layer[] = [];
  #epoch = 0;
  #tree: ChangeTree;
  #offset = 0;
  #checksum = 0;

  static async open(dir: string, create: boolean): Promise<CommitLog> {
    const files: FileHandle[] = [];
    try {
      for (const name of FILE_NAMES) {
        const isLog = name !== "head";
        const flags = constants.O_RDWR | (isLog ? constants.O_DSYNC : 0) | (create || !isLog ? constants.O_CREAT : 0);
        files.push(await open(join(dir, name), flags, FILE_MODE));
      }
      return new CommitLog(files);
    } catch (error) {
      await Promise.all(files.map((file) => file.close()));
      throw error;
    }
  }

  private constructor(files: readonly FileHandle[]) {
    this.#files = files;
    this.#head = must(files.at(-1)).fd;
  }

  get ended(): readonly Layer[] {
    return this.#ended;
  }

  /** The changes of the epoch under way. */
  get tree(): ChangeTree {
    return this.#tree;
  }

  /** Runs `work` as the only writer. A waiter holds a second lock meanwhile, so that a busy writer cannot starve it. */
  async locked<T>(work: () => Promise<T>): Promise<T> {
    const turnstile = this.#fileOf(0).fd;
    while (!tryLock(turnstile)) await waitForLock(turnstile, LOCK_EX);
    while (!tryLock(this.#head)) await waitForLock(this.#head, LOCK_EX);
    flock(turnstile, LOCK_UN);
    try {
      return await work();
    } finally {
      flock(this.#head, LOCK_UN);
    }
  }

  /** Under the lock, before any other use. Returns false if flushed records are missing. */
  async recover(folded: number): Promise<boolean> {
    for (const file of [this.#fileOf(0), this.#fileOf(1)]) {
      const { size } = await file.stat();
      if (size < FILE_BYTES) await writeAll(file, Buffer.alloc(FILE_BYTES - size), size);
    }
    this.#forget(folded);
    let last: Place | undefined;
    for (let place = this.#readRecord(); place; place = this.#readRecord()) last = place;
    const head = this.#readHead() ?? 0;
    if (this.#position < head) return false;
    // Its writer may have died before its flush. Or that failed, and the page cache holds pages that it will never write.
    if (last && this.#position > head)
      await writeAll(last.file, readAt(last.file.fd, last.offset, last.length), last.offset);
    this.#publish(this.#position);
    return true;
  }

  /**
   * Takes in what other processes have committed, given that LMDB holds the first `folded` epochs.
   * Returns false if it met a write, or if they have reused a file, so that `folded` is out of date.
   */
  catchUp(folded: number): boolean {
    this.#forget(folded);
    const head = this.#readHead();
    if (head === undefined) return false;
    while (this.#position < head) if (!this.#readRecord()) return false;
    return true;
  }

  /** Under the lock, caught up, and with at most one ended epoch, since the one before that shares this one's file. */
  async append(tree: ChangeTree): Promise<void> {
    const changes = [...changesIn(tree, "", END_OF_KEYS)];
    const body = encode(Changes, condense(changes));
    const header = { length: body.length, checksum: checksum(body, this.#checksum) };
    const file = this.#fileOf(this.#epoch);
    try {
      await writeAll(file, Buffer.concat([encode(Header, header), body]), this.#offset);
      this.#publish(this.#epoch * EPOCH_BYTES + Math.min(this.#offset + HEADER_BYTES + body.length, EPOCH_BYTES));
    } catch (error) {
      // The record may be whole in the page cache, where whoever opens the log next would find it.
      await Promise.allSettled([writeAll(file, Buffer.alloc(HEADER_BYTES), this.#offset)]);
      throw error;
    }
    this.#advance(changes, header.length, header.checksum);
  }

  async close(): Promise<void> {
    await Promise.all(this.#files.map((file) => file.close()));
  }

  get #position(): number {
    return this.#epoch * EPOCH_BYTES + this.#offset;
  }

  #fileOf(epoch: number): FileHandle {
    return must(this.#files[epoch % 2]);
  }

  #forget(folded: number): void {
    if (this.#epoch < folded) this.#begin(folded);
    while ((this.#ended[0]?.epoch ?? folded) < folded) this.#ended = this.#ended.slice(1);
  }

  #begin(epoch: number): void {
    this.#epoch = epoch;
    this.#tree = undefined;
    this.#offset = 0;
    this.#checksum = epoch >>> 0;
  }

  #advance(changes: readonly KeyChange[], length: number, sum: number): void {
    for (const change of changes) this.#tree = withChange(this.#tree, change);
    this.#offset += HEADER_BYTES + length;
    this.#checksum = sum;
    if (this.#offset < EPOCH_BYTES) return;
    this.#ended = [...this.#ended, { epoch: this.#epoch, tree: this.#tree }];
    this.#begin(this.#epoch + 1);
  }

  /** From the page cache, where a writer has just put it. */
  #readRecord(): Place | undefined {
    const file = this.#fileOf(this.#epoch);
    const offset = this.#offset;
    const header = decode(Header, readAt(file.fd, offset, HEADER_BYTES));
    const start = offset + HEADER_BYTES;
    if (header.length === 0 || start + header.length > fstatSync(file.fd).size) return undefined;
    const body = readAt(file.fd, start, header.length);
    if (checksum(body, this.#checksum) !== header.checksum) return undefined;
    this.#advance(expand(decode(Changes, body)), header.length, header.checksum);
    return { file, offset, length: HEADER_BYTES + header.length };
  }

  #readHead(): number | undefined {
    if (readSync(this.#head, this.#headBytes, 0, HEAD_BYTES, 0) < HEAD_BYTES) return undefined;
    const { position, again } = decode(Head, this.#headBytes);
    return position === again ? position : undefined;
  }

  #publish(position: number): void {
    writeSync(this.#head, encode(Head, { position, again: position }), 0, HEAD_BYTES, 0);
  }
}

function tryLock(fd: number): boolean {
  const result = flock(fd, LOCK_EX | LOCK_NB);
  if (result === 0 || result === -ERRNO.EWOULDBLOCK) return result === 0;
  throw new Fault("Unsupported", `cannot lock the key-value store: ${describeErrno(result)}; use a local file system`);
}

function readAt(fd: number, position: number, length: number): Buffer {
  const buffer = Buffer.alloc(length);
  readSync(fd, buffer, 0, length, position);
  return buffer;
}

async function writeAll(file: FileHandle, data: Buffer, position: number): Promise<void> {
  for (let done = 0; done < data.length;) {
    done += (await file.write(data, done, data.length - done, position + done)).bytesWritten;
  }
}
