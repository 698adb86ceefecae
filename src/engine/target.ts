import type { ByteString } from "../core/bytes.ts";
import { assert, Fault, must } from "../core/errors.ts";
import { finishAll } from "../core/tasks.ts";
import { NO_VERSION, type Version } from "../core/version.ts";
import type { DiskFile } from "../sys/disk.ts";
import type { Context } from "./context.ts";
import type { ChunkImage, EngineEvents, TargetStore, Update } from "./contract.ts";
import type { Waiter } from "./journal.ts";
import type { TargetState } from "./ledger.ts";
import type { Recorder } from "./recorder.ts";
import type { LoggedChange } from "./records.ts";
import { imageEdits, type Staged, stage } from "./staging.ts";
import { TargetReader } from "./target-reader.ts";

/** Once an update's patches take this share of a journal file, its other changes go to blocks if they can. */
const PATCHES_SHARE = 1 / 2;

interface UpdateJob extends Waiter {
  readonly update: Update;
}

interface NoteJob extends Waiter {
  readonly note: Buffer;
}

/** One target's log. Updates are staged one at a time, so that they enter the journal in the order asked. */
export class Target extends TargetReader implements TargetStore {
  note: Buffer | undefined;

  readonly #recorder: Recorder;
  readonly #state: TargetState;
  #recovered: Update[];
  /** Not yet in the journal. A note is here only while an update is ahead of it. */
  #waiting: (UpdateJob | NoteJob)[] = [];
  #staging: Promise<void> | undefined;
  #beingStaged: UpdateJob | undefined;
  readonly #pendingKeys = new Set<ByteString>();
  /** Updates that are in the journal and not yet durable. */
  readonly #inFlight = new Set<object>();
  /** The installs under way for a key share one token, which any change to the key removes. */
  readonly #installTokens = new Map<ByteString, object>();
  readonly #installs = new Set<Promise<boolean>>();

  constructor(context: Context, chain: number, recorder: Recorder, events: EngineEvents, recovered: Update[]) {
    super(context, chain, recorder.ledger.chunks, events);
    this.#recorder = recorder;
    this.#state = recorder.ledger.target(chain);
    this.#recovered = recovered;
    this.note = this.#state.note;
    for (const { changes } of this.#state.pending) for (const { key } of changes) this.#pendingKeys.add(key);
  }

  get committed(): Version {
    return this.#state.committed;
  }

  takeRecovered(): Update[] {
    const recovered = this.#recovered;
    this.#recovered = [];
    return recovered;
  }

  saveNote(note: Buffer): Promise<void> {
    return new Promise((resolve, reject) => {
      this.checkUsable();
      this.note = Buffer.from(note);
      this.#waiting.push({ note: this.note, resolve, reject });
      this.#logNotes();
    });
  }

  prepare(update: Update): Promise<void> {
    return new Promise((resolve, reject) => {
      this.checkUsable();
      for (const { key, base } of update.changes) {
        assert(!this.#pendingKeys.has(key), "no key of an update is pending");
        assert((this.chunk(key)?.version ?? NO_VERSION) === base, "an update's base is the committed version");
        this.#pendingKeys.add(key);
        this.#installTokens.delete(key);
      }
      this.#waiting.push({ update, resolve, reject });
      this.#staging ??= this.#stageAll();
    });
  }

  commit(version: Version): void {
    const oldest = this.#state.pending[0];
    assert(oldest?.version === version, "the oldest pending update commits first");
    assert(!this.#inFlight.has(oldest), "an update is durable before it commits");
    for (const { key } of oldest.changes) this.#pendingKeys.delete(key);
    this.#recorder.record({ kind: "commit", chain: this.chain });
  }

  discardAfter(version: Version): void {
    if (this.#forgetAfter(version)) this.#recorder.record({ kind: "discard", chain: this.chain, after: version });
  }

  restartLog(committed: Version): void {
    this.#forgetAfter(NO_VERSION);
    this.#recorder.record({ kind: "restart", chain: this.chain, committed });
  }

  async install(key: ByteString, image: ChunkImage | undefined): Promise<boolean> {
    this.checkUsable();
    if (this.#pendingKeys.has(key)) return false;
    const installing = this.#install(key, image);
    this.#installs.add(installing);
    try {
      return await installing;
    } catch (error) {
      throw this.context.health.fail(error);
    } finally {
      this.#installs.delete(installing);
    }
  }

  /** Refuses new work, and waits until the rest is in the journal. */
  async close(): Promise<void> {
    this.closed = new Fault("Closed", "the disk is closed");
    await Promise.allSettled([this.#staging, ...this.#installs]);
  }

  async #stageAll(): Promise<void> {
    try {
      while (this.#waiting.length > 0) {
        this.#beingStaged = this.#waiting[0] as UpdateJob;
        await this.#stageFirst(this.#beingStaged);
      }
    } catch (error) {
      const fault = this.context.health.fail(error);
      for (const job of [must(this.#beingStaged), ...this.#waiting.splice(0)]) job.reject(fault);
    }
    this.#beingStaged = undefined;
    this.#staging = undefined;
  }

  /** A discard may take the job out of the queue at any `await`. */
  async #stageFirst(job: UpdateJob): Promise<void> {
    const { allocator, journal } = this.#recorder;
    const { version, changes } = job.update;
    const { journalBytes } = this.context.sizes;
    const staged: Staged[] = [];
    const unflushed = new Set<DiskFile>();
    let patchBytes = 0;
    let heldBytes = 0;
    for (const { key, edits } of changes) {
      if (this.#waiting[0] !== job) break;
      const spareJournal = patchBytes >= PATCHES_SHARE * journalBytes;
      let change = await stage(this.context, allocator, this.chunk(key), edits, spareJournal);
      for (const write of change.writes) write.unread = this.events.isReadElsewhere?.(this.chain, key);
      // A one-byte change may copy a whole chunk, so an update's size does not bound what its writes hold in memory.
      if (change.delta?.fresh && heldBytes >= journalBytes) change = await this.#writeAhead(change, unflushed);
      for (const { length } of change.writes) heldBytes += length;
      for (const run of change.delta?.runs ?? []) if (run.kind === "patch") patchBytes += run.data.length;
      staged.push(change);
      if (change.damaged && this.#waiting[0] === job) this.reportDamage(key);
    }
    for (let backlog = this.#recorder.backlog(); backlog; backlog = this.#recorder.backlog()) await backlog;
    if (this.#waiting[0] !== job) {
      this.context.host.metrics.count("engine_discarded_while_staged");
      for (const change of staged) this.#abandon(change);
      job.resolve();
      return;
    }

    this.#waiting.shift();
    for (const file of unflushed) journal.alsoFlush(file);
    const logged = staged.map(({ outlines, delta, writes }, at): LoggedChange => {
      for (const write of writes) journal.writeBlocks(write);
      return { key: must(changes[at]).key, outlines, delta };
    });
    const entry = { kind: "prepare", chain: this.chain, version, changes: logged } as const;
    this.#inFlight.add(entry);
    journal.whenDurable({
      resolve: () => {
        this.#inFlight.delete(entry);
        job.resolve();
      },
      reject: job.reject,
    });
    this.#recorder.record(entry);
    this.#logNotes();
  }

  /** Notes wait for their seal, after which no damage can make one vanish unnoticed. */
  #logNotes(): void {
    for (let job = this.#waiting[0]; job && "note" in job; job = this.#waiting[0]) {
      this.#waiting.shift();
      this.#recorder.journal.seal().then(job.resolve, job.reject);
      this.#recorder.record({ kind: "note", chain: this.chain, note: job.note });
    }
  }

  /** Returns whether any of the updates is in the journal. */
  #forgetAfter(version: Version): boolean {
    const logged = this.#state.pending.filter((update) => update.version > version);
    const jobs = this.#waiting.filter((job): job is UpdateJob => "update" in job && job.update.version > version);
    for (const { changes } of [...logged, ...jobs.map((job) => job.update)]) {
      for (const { key } of changes) this.#pendingKeys.delete(key);
    }
    // The job being staged may still look at its data, so it settles when its staging ends.
    if (jobs[0] === this.#beingStaged) jobs.shift();
    this.#waiting = this.#waiting.filter((job) => "note" in job || job.update.version <= version);
    for (const job of jobs) job.resolve();
    this.#recovered = this.#recovered.filter((update) => update.version <= version);
    this.#logNotes();
    return logged.length > 0;
  }

  /** The block is written before the entry is recorded, because that makes the chunk visible. */
  async #install(key: ByteString, image: ChunkImage | undefined): Promise<boolean> {
    const { allocator, journal } = this.#recorder;
    const token = this.#installTokens.get(key) ?? {};
    this.#installTokens.set(key, token);
    const staged = await stage(this.context, allocator, undefined, image ? imageEdits(image) : []);
    const unflushed = new Set<DiskFile>();
    for (const write of staged.writes) write.unread = true;
    await this.#writeAhead(staged, unflushed);
    for (let backlog = this.#recorder.backlog(); backlog; backlog = this.#recorder.backlog()) await backlog;
    if (this.#installTokens.get(key) !== token) {
      this.context.host.metrics.count("engine_install_overtaken");
      this.#abandon(staged);
      return false;
    }

    this.#installTokens.delete(key);
    for (const file of unflushed) journal.alsoFlush(file);
    const sealed = journal.seal();
    const delta = image && { ...must(staged.delta), attributes: image.attributes };
    this.#recorder.record({ kind: "install", chain: this.chain, key, version: image?.version ?? NO_VERSION, delta });
    await sealed;
    return true;
  }

  /** Only for a fresh block, which nothing else can touch. Returns the change without its writes. */
  async #writeAhead(change: Staged, unflushed: Set<DiskFile>): Promise<Staged> {
    for (const { file } of change.writes) unflushed.add(file);
    await finishAll(change.writes.map((write) => this.context.reserve.write(write)));
    return { ...change, writes: [] };
  }

  #abandon({ delta }: Staged): void {
    if (delta?.fresh) this.#recorder.allocator.release(must(delta.block));
  }
}
