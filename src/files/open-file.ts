import type { ChunkRead } from "../chain/contract.ts";
import { MiB } from "../core/bytes.ts";
import { must } from "../core/errors.ts";
import { retry } from "../core/retry.ts";
import { chunkKey } from "../placement/stripe.ts";
import * as meta from "../protocol/meta.ts";
import type { FileContext } from "./context.ts";
import { catchUpInode, expectFile, type FileInode, Stripe } from "./file-state.ts";
import type { ContentStamp } from "./handle.ts";
import { findIn, storedRanges } from "./holes.ts";
import { SharedRuns } from "./turns.ts";
import { Writer } from "./writer.ts";

/** A long read is cut into pieces of at most this size, which the replicas share. */
const PIECE_BYTES = MiB;
/** How much of one read is under way at a time. */
const WINDOW_BYTES = 16 * MiB;

/** What all of one client's handles on a file share. It caches no data. */
export class OpenFile {
  readonly id: number;
  /** Handles, and calls under way. */
  users = 0;
  /** Session handles that keep the file alive without a name. */
  readonly holds: number[] = [];
  /** Whether this client has locks on it, or believes so. */
  locked = false;
  /** As last heard from the service. Present once the file has been opened. */
  committed: FileInode | undefined;

  readonly #context: FileContext;
  readonly #checks = new SharedRuns(() => this.#check());
  #stripe: Stripe | undefined;
  #writer: Writer | undefined;

  constructor(context: FileContext, id: number, committed: FileInode | undefined) {
    this.#context = context;
    this.id = id;
    this.committed = committed;
  }

  get writer(): Writer | undefined {
    return this.#writer?.active ? this.#writer : undefined;
  }

  get stripe(): Stripe {
    this.#stripe ??= new Stripe(this.#context.link, must(this.committed).file.layout);
    return this.#stripe;
  }

  get length(): number {
    return Math.max(must(this.committed).length, this.writer?.reach ?? 0);
  }

  attributes(): FileInode {
    let committed = must(this.committed);
    const { length, writer } = this;
    if (writer?.leftHole) committed = { ...committed, file: { ...committed.file, sparse: true } };
    if (writer?.mtime) return { ...committed, length, mtime: writer.mtime, ctime: writer.mtime };
    return length === committed.length ? committed : { ...committed, length };
  }

  learn(inode: FileInode): void {
    // What a reply tells one handle is no attribute of the file.
    const shared =
      (inode.allowance ?? inode.lease) === undefined ? inode : { ...inode, allowance: undefined, lease: undefined };
    this.committed = catchUpInode(shared, this.committed);
  }

  /** As `learn`, and if it shows a truncate, also finds out what became of this client's writes. */
  async absorb(inode: FileInode): Promise<void> {
    this.learn(inode);
    await this.writer?.reconcile(inode.file.generation);
  }

  /**
   * For a reply that `added` write handles. The sum rises by one with each open for writing, stays when that ends, and
   * rises with any cut or truncate.
   */
  stamp(inode: FileInode, added: number): ContentStamp | undefined {
    const { generation, contentVersion, writers } = inode.file;
    // A generation that the writer has not heard of may be the one that ended its handle.
    const open = added + (this.writer?.state === "open" && this.writer.reconciled >= generation ? 1 : 0);
    if (writers > open && writers > open + this.#context.session.finishedWriters(inode.id)) return undefined;
    const sum = generation + contentVersion + writers;
    return { before: sum - added, after: sum };
  }

  /** A new chain table can reach the metadata service before it reaches this client. */
  async awaitRouting(): Promise<void> {
    const { host, patienceMs } = this.#context.link;
    await retry(host.clock, patienceMs, "the file's chain table", async () => this.stripe);
  }

  /** Waits out a writer that is closing or has failed. */
  async awaitWriter(): Promise<void> {
    while (this.#writer && this.#writer.state !== "open" && this.#writer.state !== "ended") await this.#writer.gone;
  }

  /** Takes over a new write handle, and counts one more user of the writer. `inode` is from the reply that made it. */
  async joinWriter(handle: number, inode: FileInode): Promise<Writer> {
    while (this.#writer && this.#writer.state !== "ended") {
      if (this.#writer.state === "open") {
        this.#context.session.release(handle, this.id);
        this.#writer.join(inode);
        return this.#writer;
      }
      await this.#writer.gone;
    }
    this.#writer = new Writer(this.#context, this, handle, inode);
    return this.#writer;
  }

  /** Flushes the writer, if any. One that fails is waited out, so that its late writes are fenced. */
  async flush(): Promise<void> {
    try {
      if (this.#writer?.state === "open") await this.#writer.flush();
    } finally {
      await this.awaitWriter();
    }
  }

  /** The first offset from `start` that is data, or a hole. Failing that, `limit` or the end of the file. */
  async seek(start: number, wanted: "data" | "hole", limit: number): Promise<number> {
    const { link, pages } = this.#context;
    for (await this.#checks.run(); ;) {
      const generation = this.#generation();
      const range = { start, end: Math.max(start, Math.min(limit, this.length)) };
      if (start === range.end || !this.attributes().file.sparse) return wanted === "data" ? start : range.end;
      await pages?.writeBack(this.id);
      await this.writer?.pending.drain();
      const found = await findIn(storedRanges(link.chains, this.stripe, this.attributes(), range), range, wanted);
      // As for a read: a gap is a hole only if no truncate or delete made it.
      await this.#checks.run();
      if (this.#generation() === generation) return found;
    }
  }

  async truncate(length: number): Promise<FileInode> {
    await this.awaitWriter();
    // No fence stops a truncate without a handle, and a writer that has failed may have lost its lock too.
    if (this.locked && this.#writer?.hasHandles) this.#writer.check();
    if (this.#writer?.state === "open") await this.#writer.truncate(length);
    else
      await this.absorb(
        expectFile(await this.#context.meta.mutate(meta.truncate, { inode: this.id, length, quiet: [] }, this.id)),
      );
    return this.attributes();
  }

  read(offset: number, into: Uint8Array): Promise<number> {
    return into.length <= WINDOW_BYTES ? this.#readWindow(offset, into) : this.#readWindows(offset, into);
  }

  async #readWindows(offset: number, into: Uint8Array): Promise<number> {
    for (let done = 0; ;) {
      const length = await this.#readWindow(offset + done, into.subarray(done, done + WINDOW_BYTES));
      done += length;
      if (length < WINDOW_BYTES) return done;
    }
  }

  async #readWindow(offset: number, into: Uint8Array): Promise<number> {
    for (;;) {
      // Both are taken before the read: all data below this length is already on the chains, or is waited for here.
      const generation = this.#generation();
      const end = Math.min(offset + into.length, this.length);
      if (end <= offset) return 0;
      const ownWrites = this.writer?.pending.drainRange(offset, end);
      if (ownWrites) await ownWrites;

      const reads = this.#plan(offset, end, into);
      const lengths = await this.#context.link.chains.read(reads);
      if (!zeroGaps(reads, lengths)) return end - offset;

      // A gap is a hole only if no truncate or delete made it.
      await this.#checks.run();
      if (this.#generation() === generation && this.length >= end) return end - offset;
      this.#context.link.host.metrics.count("read_met_truncate");
    }
  }

  #plan(offset: number, end: number, into: Uint8Array): ChunkRead[] {
    const { stripe } = this;
    const reads: ChunkRead[] = [];
    for (let at = offset; at < end;) {
      const chunk = Math.floor(at / stripe.chunkSize);
      const inChunk = at - chunk * stripe.chunkSize;
      const length = Math.min(end - at, stripe.chunkSize - inChunk, PIECE_BYTES);
      const part = length === into.length ? into : into.subarray(at - offset, at - offset + length);
      reads.push({ chain: stripe.chainOf(chunk), key: chunkKey(this.id, chunk), offset: inChunk, into: part });
      at += length;
    }
    return reads;
  }

  /** The generation that `length` is right for. */
  #generation(): number {
    const { generation } = must(this.committed).file;
    return Math.min(generation, this.writer?.reconciled ?? generation);
  }

  /** Unlike `getattr`, an open waits for a truncate under way, which may be cutting writes that are not yet reported. */
  async #check(): Promise<void> {
    this.#context.link.host.metrics.count("hole_checked");
    await this.absorb(expectFile(await this.#context.meta.call(meta.open, { inode: this.id, via: [] })));
  }
}

/** Zeroes what absent and short chunks left unfilled, and tells whether there was any. */
function zeroGaps(reads: readonly ChunkRead[], lengths: readonly number[]): boolean {
  let gaps = false;
  for (let i = 0; i < reads.length; i++) {
    const { into } = must(reads[i]);
    const length = must(lengths[i]);
    if (length === into.length) continue;
    into.fill(0, Math.max(length, 0));
    gaps = true;
  }
  return gaps;
}
