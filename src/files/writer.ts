import type { Change } from "../chain/contract.ts";
import type { Timer } from "../core/clock.ts";
import { expectFault, Fault, isFault } from "../core/errors.ts";
import { Backoff } from "../core/retry.ts";
import { finishAll } from "../core/tasks.ts";
import { checkLength, chunkKey, fenceKey, MAX_FILE_CHUNKS } from "../placement/stripe.ts";
import * as meta from "../protocol/meta.ts";
import { AppendLease } from "./append-lease.ts";
import type { Batch } from "./batch.ts";
import type { FileContext } from "./context.ts";
import { catchUpInode, expectFile, type FileInode, type Stripe } from "./file-state.ts";
import { punchChanges, type Range } from "./holes.ts";
import { isInDoubt } from "./meta-client.ts";
import { SharedRuns, Turns } from "./turns.ts";
import { WriteBehind } from "./write-behind.ts";

/** The open file, as its writer sees it. */
export interface WrittenFile {
  readonly stripe: Stripe;
  readonly length: number;
  learn(inode: FileInode): void;
}

/**
 * All of one client's writing to one file, under one handle of its session. Data goes first, and lengths follow.
 * The first lost write ends it: carrying on would let a later `fsync` vouch for a file with a gap in it.
 */
export class Writer {
  /** No handle may join once it is closing. Once it has failed, its writes no longer count for reads or lengths. */
  state: "open" | "closing" | "failed" | "ended" = "open";
  /** The end of the furthest write, durable or not. */
  reach = 0;
  /** When the file was last written, until that is committed. */
  mtime: meta.Time | undefined;
  /** `reach` allows for every truncate up to this generation. */
  reconciled: number;
  readonly #going = Promise.withResolvers<void>();
  /** Resolves once it has ended. */
  readonly gone = this.#going.promise;
  readonly pending: WriteBehind;

  readonly #context: FileContext;
  readonly #file: WrittenFile;
  readonly #handle: number;
  /** Writes and truncates take turns, so that an append is whole and a truncate finds the handle quiet. */
  readonly #turns = new Turns();
  readonly #commits = new SharedRuns(() => this.#commit());
  /** By generation, how far the retired writes reach past the committed length. */
  readonly #unreported = new Map<number, number>();
  /** Only from replies that prove the handle, so that its generation, width and length belong together. */
  #inode: FileInode;
  /** From the last reply that proved a handle. */
  #allowance: number | undefined;
  #endWanted: number | undefined;
  #lease: AppendLease | undefined;
  /** How many holes it has left that are not yet reported. */
  #holes = 0;
  #users = 1;
  #widthWanted = 0;
  #drainedForClose = false;
  #failure: Fault | undefined;
  #reportTimer: Timer | undefined;

  constructor(context: FileContext, file: WrittenFile, handle: number, inode: FileInode) {
    this.#context = context;
    this.#file = file;
    this.#handle = handle;
    this.#inode = inode;
    this.#allowance = inode.allowance;
    this.reconciled = inode.file.generation;
    this.pending = new WriteBehind(context, file.stripe.chunkSize, {
      deliver: (batch) => this.#deliver(batch),
      retire: (batch) => this.#retire(batch),
      fail: (fault) => this.#fail(fault),
    });
  }

  get active(): boolean {
    return this.state === "open" || this.state === "closing";
  }

  get hasHandles(): boolean {
    return this.#users > 0;
  }

  get leftHole(): boolean {
    return this.#holes > 0;
  }

  check(): void {
    if (this.#failure) throw this.#failure;
  }

  /** `reply` is that of the open. */
  join(reply: FileInode): void {
    this.#allowance = reply.allowance;
    this.#users++;
  }

  /** Appends if `offset` is absent, with `more` as `AppendLease` has it. Resolves with the offset used. */
  write(offset: number | undefined, data: Uint8Array, more = false): Promise<number> {
    return this.#turns.take(async () => {
      this.check();
      if (data.length === 0) return offset ?? this.#file.length;
      if (offset === undefined && !this.#lease?.held) await this.#takeLease();
      const at = offset ?? this.#file.length;
      checkLength(this.#inode.file.layout, at + data.length);
      if (!this.#allows(at + data.length)) await this.#askAllowance(at + data.length);
      if (at > this.#file.length) this.#holes++;
      await this.pending.add(at, data, offset === undefined);
      this.check();
      this.reach = Math.max(this.reach, at + data.length);
      this.#touch();
      if (offset === undefined) this.#lease?.appended(data.length, more);
      return at;
    });
  }

  /** Unlike a truncate, it never takes what another client has added. */
  extend(length: number): Promise<void> {
    return this.#turns.take(async () => {
      checkLength(this.#inode.file.layout, length);
      if (!this.#allows(length)) await this.#askAllowance(length);
      await this.#settle();
      // A report for a generation that a truncate has ended is ignored.
      do {
        this.#report(this.#inode.file.generation, length);
        if (length > this.#inode.length) this.#holes++;
        this.#touch();
        await this.#commits.run();
      } while (this.#inode.length < length);
    });
  }

  punch({ start, end }: Range): Promise<void> {
    return this.#turns.take(async () => {
      await this.#settle();
      this.#holes++;
      this.#touch();
      // The reply has the width, which another writer may have raised.
      await this.#commits.run();
      const range = { start, end: Math.min(end, this.#inode.file.layout.chunkSize * MAX_FILE_CHUNKS) };
      if (range.start >= range.end) return;
      const punches = Array.from(punchChanges(this.#inode, range), async ([place, changes]) => {
        while ((await this.#update(place, changes)).more);
      });
      await finishAll(punches).catch((error) => {
        // It may yet be carried out, and take later writes with it.
        if (!isFault(error, "NoSpace")) this.#fail(expectFault(error));
        throw error;
      });
    });
  }

  /** Makes earlier writes durable, then the length. */
  async sync(): Promise<void> {
    await this.#drain();
    if (this.#unreported.size > 0) await this.#commits.run();
  }

  /** As `sync`, and commits the mtime too, and gives up the append lease. */
  async flush(): Promise<void> {
    if (this.#lease?.wanted) await this.#lease.offer();
    await this.#drain();
    if (this.#owesCommit()) await this.#commits.run();
  }

  /** Flushes for a handle that is closing. The last one ends the writer, in the same commit. */
  async leave(): Promise<void> {
    if (--this.#users > 0) return this.flush();
    this.check();
    this.state = "closing";
    try {
      await this.#drain();
      this.#drainedForClose = true;
      if (this.#owesCommit()) return await this.#commits.run();
      this.#context.session.release(this.#handle, this.#inode.id);
      this.#end();
    } catch (error) {
      this.#fail(expectFault(error));
      throw error;
    }
  }

  truncate(length: number): Promise<void> {
    return this.#turns.take(async () => {
      checkLength(this.#inode.file.layout, length);
      await this.#settle();
      if (this.#owesCommit()) await this.#commits.run();
      while (!(await this.#cut(length))) await this.#takeLease();
      this.#catchUp();
    });
  }

  /** Finds out which of its writes have outlived the truncates up to `generation`. */
  async reconcile(generation: number): Promise<void> {
    try {
      while (this.active && this.reconciled < generation) {
        this.#context.link.host.metrics.count("writer_reconciled");
        // Batches sent from now on carry at least this generation, and the commit rules on all earlier ones.
        const known = this.#inode.file.generation;
        await this.#drain();
        await this.#commits.run();
        this.reach = Math.max(this.pending.reach(), ...this.#unreported.values());
        this.reconciled = Math.max(this.reconciled, known);
      }
    } catch (error) {
      // A writer that has failed or closed meanwhile has no writes left to account for.
      if (this.active || !isFault(error)) throw error;
    }
  }

  /** Within a turn, with nothing to report. False if the append lease must be taken first. */
  async #cut(length: number): Promise<boolean> {
    try {
      const request = { inode: this.#inode.id, length, quiet: [this.#handle] };
      this.#learn(await this.#context.meta.mutate(meta.truncate, request, request.inode));
      return true;
    } catch (error) {
      if (isFault(error, "Appending")) return false;
      // Unless refused, it may yet be carried out, without the fences that would turn this handle's later writes back.
      if (!isFault(error, "QuotaExceeded")) this.#fail(expectFault(error));
      throw error;
    }
  }

  /** Within a turn. */
  async #takeLease(): Promise<void> {
    this.#lease ??= new AppendLease(this.#context, this.#inode.id, {
      inTurn: (work) => this.#turns.take(work),
      drain: () => this.#settle(),
      commit: () => this.#commits.run().then(() => this.check()),
    });
    try {
      await this.#lease.take();
    } catch (error) {
      this.#commitSoon();
      throw error;
    }
    this.#catchUp();
  }

  /** After a reply that has ruled on all of its writes. */
  #catchUp(): void {
    this.reach = 0;
    this.reconciled = this.#inode.file.generation;
  }

  #touch(): void {
    this.mtime = meta.timeFromMs(this.#context.link.host.clock.wall());
  }

  #allows(end: number): boolean {
    return this.#allowance === undefined || end <= this.#allowance;
  }

  /** Within a turn. */
  async #askAllowance(end: number): Promise<void> {
    await this.#settle();
    this.#endWanted = end;
    try {
      await this.#commits.run();
    } finally {
      this.#endWanted = undefined;
    }
    if (!this.#allows(end)) throw new Fault("QuotaExceeded", "a directory above the file has reached its quota");
  }

  #owesCommit(): boolean {
    return this.#unreported.size > 0 || this.mtime !== undefined || this.#lease?.owesCommit === true;
  }

  async #drain(): Promise<void> {
    await this.#turns.passed();
    await this.#settle();
  }

  async #settle(): Promise<void> {
    await this.pending.drain();
    this.check();
  }

  async #deliver(batch: Batch): Promise<void> {
    const { chunk } = batch.span;
    const { id, file } = this.#inode;
    const changes = batch.changes(chunkKey(id, chunk), chunk * file.layout.chunkSize);
    batch.generation = (await this.#update(chunk % file.layout.stripe, changes)).generation;
  }

  /** Changes the chain at a place of the stripe, under whichever generation that takes. */
  async #update(place: number, changes: readonly Change[]): Promise<{ generation: number; more: boolean }> {
    const { chains, host, patienceMs } = this.#context.link;
    const chain = this.#file.stripe.chainOf(place);
    const key = fenceKey(this.#inode.id);
    let backoff: Backoff | undefined;
    for (;;) {
      const { generation, width, layout } = this.#inode.file;
      if (place >= width) {
        host.metrics.count("file_widened");
        this.#widthWanted = Math.max(this.#widthWanted, Math.min(layout.stripe, Math.max(2 * width, place + 1)));
      } else {
        try {
          const update = () => chains.update(chain, changes, [{ kind: "generation", key, generation }]);
          const { more } = await update().catch((refusal) => this.#context.room.retry(refusal, update));
          return { generation, more };
        } catch (error) {
          if (!isFault(error, "StaleFile")) throw error;
          host.metrics.count("write_fenced");
          backoff ??= new Backoff(host.clock, patienceMs);
          await backoff.after(new Fault("Busy", "it keeps being truncated"), "the file");
          if (this.#inode.file.generation > generation) continue;
        }
      }
      await this.#commits.run();
      this.check();
    }
  }

  #retire({ generation, vouches }: Batch): void {
    this.#report(generation, vouches);
    this.#commitSoon();
  }

  #report(generation: number, end: number): void {
    if (generation !== this.#inode.file.generation || end > this.#inode.length) {
      this.#unreported.set(generation, Math.max(end, this.#unreported.get(generation) ?? 0));
    }
  }

  #commitSoon(): void {
    if (this.state !== "open") return;
    this.#reportTimer ??= this.#context.link.host.clock.after(this.#context.reportDelayMs, () => {
      this.#reportTimer = undefined;
      if (this.#owesCommit()) void this.#commits.run().catch(expectFault);
    });
  }

  async #commit(): Promise<void> {
    if (this.state === "ended") return this.check();
    const written = Array.from(this.#unreported, ([generation, end]) => ({ generation, end }));
    const { mtime } = this;
    const width = this.#widthWanted > this.#inode.file.width ? this.#widthWanted : undefined;
    const close = this.#drainedForClose && this.state === "closing";
    const holes = this.#holes;
    const asks = { width, wanted: this.#endWanted, append: this.#lease?.wanted, close };
    try {
      const request = { handle: this.#handle, written, mtime, sparse: holes > 0, ...asks };
      const reply = await this.#context.meta.mutate(meta.sync, request, this.#inode.id);
      this.#learn(reply);
      if (this.#lease) this.#lease.standing = reply.lease;
      if (this.#lease?.inDoubt) this.#commitSoon();
    } catch (error) {
      // A commit can be made again later, unless the handle itself is gone.
      if (isInDoubt(error)) {
        if (asks.append) this.#lease?.doubt();
        this.#commitSoon();
        throw error;
      }
      this.#fail(expectFault(error));
      throw this.#failure ?? error;
    }
    for (const { generation, end } of written) {
      if (this.#unreported.get(generation) === end) this.#unreported.delete(generation);
    }
    this.#holes -= holes;
    if (this.mtime === mtime) this.mtime = undefined;
    if (close) {
      this.#context.session.forget();
      this.#end();
    }
  }

  #learn(reply: meta.Inode): void {
    this.#allowance = reply.allowance;
    this.#inode = catchUpInode(expectFile(reply), this.#inode);
    this.#file.learn(this.#inode);
  }

  #fail(cause: Fault): void {
    if (!this.active) return;
    const { metrics, log } = this.#context.link.host;
    metrics.count("writer_failed");
    log.warn({ inode: this.#inode.id, code: cause.code }, `writes to a file were lost: ${cause.message}`);
    this.state = "failed";
    this.#failure = new Fault(cause.code, `writes since the last sync may be lost: ${cause.message}`);
    this.pending.stop();
    this.#lease?.stop();
    void this.#context.session.abandon(this.#handle, this.#salvage()).then(() => this.#end());
  }

  /** Keeps what was durable before the loss. */
  async #salvage(): Promise<void> {
    await this.pending.drain();
    if (this.#unreported.size > 0) await this.#commits.run().catch(expectFault);
  }

  #end(): void {
    this.state = "ended";
    this.#lease?.stop();
    this.#reportTimer?.cancel();
    this.#going.resolve();
  }
}
