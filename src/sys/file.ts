import type { FileHandle } from "node:fs/promises";
import { MiB, totalLength } from "../core/bytes.ts";
import { assert, Fault } from "../core/errors.ts";
import type { Metrics } from "../core/metrics.ts";
import type { DiskFile } from "./disk.ts";
import type { Done, Driver } from "./driver.ts";
import type { BufferPool } from "./host.ts";
import { describeErrno, ERRNO, KERNEL_PAGE_BYTES, readCached } from "./libc.ts";
import type { Loop } from "./loop.ts";
import { addressOf, Unwritten } from "./memory.ts";

const FALLOC_FL_KEEP_SIZE = 1;
const FALLOC_FL_PUNCH_HOLE = 2;
/** Copying more than this from the page cache would hold the loop up for over a millisecond. */
const MAX_INLINE_READ = 4 * MiB;
const ZEROS_PER_WRITE = MiB;

export interface FileContext {
  readonly loop: Loop;
  readonly driver: Driver;
  readonly metrics: Metrics;
  readonly pool: BufferPool;
}

export interface Handles {
  readonly cached: FileHandle;
  /** Absent if the file system has no direct I/O. */
  readonly direct: FileHandle | undefined;
  /** Each write is durable when it returns, which saves the flush its own trip to the kernel. */
  readonly synchronous: boolean;
}

/** Takes an errno of either sign. */
export function diskFault(action: string, path: string, errno: number): Fault {
  const cause = `cannot ${action} ${path}: ${describeErrno(errno)}`;
  return Math.abs(errno) === ERRNO.ENOSPC || Math.abs(errno) === ERRNO.EDQUOT
    ? new Fault("NoSpace", `${cause}; free some space or add a disk`)
    : new Fault("DiskFailed", `${cause}; check the path, its permissions and its device`);
}

/** Turns the failure of a `node:fs` call into a fault, and lets anything else through. */
export async function orDiskFault<T>(action: string, path: string, call: Promise<T>): Promise<T> {
  try {
    return await call;
  } catch (error) {
    const { errno } = error as NodeJS.ErrnoException;
    throw errno === undefined ? error : diskFault(action, path, errno);
  }
}

export class SystemFile implements DiskFile {
  readonly initialLength: number;
  private readonly context: FileContext;
  private readonly path: string;
  private readonly handles: Handles;
  private readonly fd: number;
  private directFd: number | undefined;
  /** False while a synchronous file has had only writes. */
  private needsFlushes: boolean;
  private readonly onClosed: () => void;
  /** The length that the file has once all that was asked of it is done. */
  private length: number;
  private readsFromCache = true;
  /** Set while the file grows without `fallocate`. Truncation would cut off a write that overtook it. */
  private growing: Promise<void> | undefined;
  private lastFlush: Promise<void> = Promise.resolve();
  private nextFlush: Promise<void> | undefined;
  /** Calls that still need the descriptor. Closing it sooner could send them to whichever file gets its number. */
  private users = 0;
  private onUnused: (() => void) | undefined;
  private closing: Promise<void> | undefined;

  constructor(context: FileContext, path: string, handles: Handles, length: number, onClosed: () => void) {
    this.context = context;
    this.path = path;
    this.handles = handles;
    this.fd = handles.cached.fd;
    this.directFd = handles.direct?.fd;
    this.needsFlushes = !handles.synchronous;
    this.initialLength = this.length = length;
    this.onClosed = onClosed;
  }

  read(into: Uint8Array, position: number, done: (fault: Fault | undefined) => void): void {
    checkOffset(position);
    const { loop, metrics } = this.context;
    if (this.closing) {
      loop.complete(() => done(this.closedFault()));
      return;
    }
    const cached = this.tryCache(into, position);
    if (cached === into.length) {
      loop.complete(() => done(undefined));
      return;
    }
    metrics.count("disk_reads_off_loop");
    this.users++;
    this.readRest(into.subarray(cached), position + cached, (fault) => {
      this.release();
      done(fault);
    });
  }

  write(parts: readonly Uint8Array[], position: number, unread = false): Promise<void> {
    checkOffset(position);
    return this.use(() =>
      this.handles.synchronous
        ? this.writeThrough(parts, position)
        : this.writeAll(parts, position, unread && fitsDirect(parts, position)),
    );
  }

  /**
   * The kernel reports a lost write to one flush only, and then calls the pages clean.
   * So flushes take turns, those that wait share the next, and a failure is passed on to all later ones.
   */
  flush(): Promise<void> {
    if (!this.needsFlushes && !this.closing) return this.lastFlush;
    return this.use(() => {
      this.needsFlushes = !this.handles.synchronous;
      this.nextFlush ??= this.lastFlush.then(async () => {
        this.nextFlush = undefined;
        const result = await new Promise<number>((done) => this.context.driver.fdatasync(this.fd, done));
        if (result < 0) throw diskFault("flush", this.path, result);
      });
      this.lastFlush = this.nextFlush;
      return this.nextFlush;
    });
  }

  allocate(position: number, length: number): Promise<void> {
    return this.use(async () => {
      if (length === 0) return;
      const reserved = await this.fallocate("allocate space in", 0, position, length);
      this.length = Math.max(this.length, position + length);
      if (!reserved) await this.grow();
    });
  }

  deallocate(position: number, length: number): Promise<void> {
    return this.use(async () => {
      const mode = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
      if (length === 0 || (await this.fallocate("free space in", mode, position, length))) return;
      const end = Math.min(position + length, this.length);
      const zeros = Buffer.alloc(ZEROS_PER_WRITE);
      for (let at = position; at < end; at += zeros.length) await this.writeAll([zeros.subarray(0, end - at)], at);
    });
  }

  close(): Promise<void> {
    this.closing ??= this.closeWhenUnused();
    return this.closing;
  }

  /** How many bytes at the start of `into` the page cache supplied. */
  private tryCache(into: Uint8Array, position: number): number {
    if (into.length === 0 || into.length > MAX_INLINE_READ || !this.readsFromCache) return 0;
    const result = readCached(this.fd, into, position);
    if (result === -ERRNO.EOPNOTSUPP) this.readsFromCache = false;
    return Math.max(result, 0);
  }

  private readRest(into: Uint8Array, position: number, done: (fault: Fault | undefined) => void): void {
    this.context.driver.read(this.fd, into, position, (result) => {
      if (result === -ERRNO.EINTR) return this.readRest(into, position, done);
      if (result < 0) return done(diskFault("read", this.path, result));
      if (result === 0) into.fill(0);
      else if (result < into.length) return this.readRest(into.subarray(result), position + result, done);
      done(undefined);
    });
  }

  /** A journal's writes are small, so copying one to aligned memory costs less than the page cache would. */
  private async writeThrough(parts: readonly Uint8Array[], position: number): Promise<void> {
    const { pool } = this.context;
    const joined = pool.take(totalLength(parts));
    let at = 0;
    for (const part of parts) {
      joined.set(part, at);
      at += part.length;
    }
    try {
      await this.writeAll([joined], position, fitsDirect([joined], position));
    } finally {
      pool.give(joined);
    }
  }

  private async writeAll(parts: readonly Uint8Array[], position: number, direct = false): Promise<void> {
    while (this.growing) await this.growing;
    const unwritten = new Unwritten(parts);
    if (!unwritten.isEmpty) this.length = Math.max(this.length, position + totalLength(parts));
    for (let at = position; !unwritten.isEmpty;) {
      const fd = direct && at === position ? (this.directFd ?? this.fd) : this.fd;
      const written = await new Promise<number>((done) => this.context.driver.writev(fd, unwritten.next(), at, done));
      // The device wants a coarser alignment.
      if (written === -ERRNO.EINVAL && fd !== this.fd) this.directFd = undefined;
      else if (written > 0) {
        unwritten.advance(written);
        at += written;
      } else if (written !== -ERRNO.EINTR) throw diskFault("write", this.path, written || ERRNO.EIO);
    }
  }

  /** False if the file system does not support it. */
  private async fallocate(action: string, mode: number, position: number, length: number): Promise<boolean> {
    checkOffset(position);
    checkOffset(length);
    const result = await uninterrupted((done) => this.context.driver.fallocate(this.fd, mode, position, length, done));
    this.needsFlushes = true;
    if (result === 0) return true;
    if (result !== -ERRNO.EOPNOTSUPP) throw diskFault(action, this.path, result);
    this.context.metrics.count("disk_fallocate_unsupported");
    return false;
  }

  /** Extends the file with a hole. Nothing is reserved, so a full device shows at the write instead. */
  private async grow(): Promise<void> {
    while (this.growing) await this.growing;
    const grown = orDiskFault("extend", this.path, this.handles.cached.truncate(this.length));
    const finish = (): void => {
      this.growing = undefined;
    };
    this.growing = grown.then(finish, finish);
    await grown;
  }

  private async use(call: () => Promise<void>): Promise<void> {
    if (this.closing) throw this.closedFault();
    this.users++;
    try {
      await call();
    } finally {
      this.release();
    }
  }

  private release(): void {
    if (--this.users === 0) this.onUnused?.();
  }

  private closedFault(): Fault {
    return new Fault("DiskFailed", `${this.path} has been closed`);
  }

  private async closeWhenUnused(): Promise<void> {
    if (this.users > 0) {
      await new Promise<void>((resolve) => {
        this.onUnused = resolve;
      });
    }
    const { cached, direct } = this.handles;
    await orDiskFault("close", this.path, Promise.all([cached.close(), direct?.close()])).finally(this.onClosed);
  }
}

/** The drivers would take a negative number or NaN for some other place in the file. */
function checkOffset(offset: number): void {
  assert(Number.isSafeInteger(offset) && offset >= 0, "a file offset is a whole number");
}

/** Whole pages only: one that a direct write shares with a cached write makes the next flush fail. */
function fitsDirect(parts: readonly Uint8Array[], position: number): boolean {
  const fits = (amount: number): boolean => amount % KERNEL_PAGE_BYTES === 0;
  return fits(position) && parts.every((part) => fits(part.length) && fits(addressOf(part)));
}

async function uninterrupted(call: (done: Done) => void): Promise<number> {
  for (;;) {
    const result = await new Promise(call);
    if (result !== -ERRNO.EINTR) return result;
  }
}
