import { KiB, MiB } from "../core/bytes.ts";
import type { Timer } from "../core/clock.ts";
import { type Fault, must } from "../core/errors.ts";
import { Writer } from "../core/layout.ts";
import { finishAll } from "../core/tasks.ts";
import type { DiskFile } from "../sys/disk.ts";
import type { FileWrite } from "./blocks.ts";
import type { Context } from "./context.ts";
import { frameGroup, HEADER_BYTES } from "./groups.ts";
import { Entry, type JournalStart } from "./records.ts";

/** A flush of space that was never written must also commit metadata, so zeros are laid ahead in steps. */
const ZEROS = Buffer.alloc(256 * KiB);
/** New updates wait while this much is on its way to blocks. */
const MAX_PAYLOAD_BYTES = 128 * MiB;
const MAX_SPARE_BYTES = MiB;

export interface Waiter {
  resolve(): void;
  reject(fault: Fault): void;
}

interface Group {
  readonly sequence: number;
  readonly out: Writer;
  /** Writes to blocks that must be durable with it. */
  readonly writes: Promise<void>[];
  readonly blockFiles: Set<DiskFile>;
  payloadBytes: number;
  readonly awaitingDurable: Waiter[];
  readonly awaitingSeal: Waiter[];
  /** Someone waits for its seal, so the next group is due at once. */
  hurried: boolean;
}

interface ClosedGroup extends Group {
  readonly file: number;
  readonly position: number;
  readonly bytes: Buffer;
  readonly empty: boolean;
}

/**
 * Appends entries and flushes them in groups, one group at a time. A group is *sealed* once the next is durable:
 * recovery then trusts it without looking at its blocks. A quiet journal is sealed by an empty group.
 */
export class Journal {
  readonly #context: Context;
  readonly #files: readonly DiskFile[];
  readonly #salt: number;
  /** How far each file has been written since it was opened. */
  readonly #written = [0, 0];
  #file: number;
  #position = 0;
  #open: Group;
  /** Closed early by a change of file. */
  readonly #queue: ClosedGroup[] = [];
  #unsealed: Group | undefined;
  #spare: Buffer | undefined;
  #payloadBytes = 0;
  #due = false;
  #writing = false;
  #timer: Timer | undefined;
  #stopped = false;

  constructor(context: Context, files: readonly DiskFile[], start: JournalStart, salt: number) {
    this.#context = context;
    this.#files = files;
    this.#salt = salt;
    this.#file = start.file;
    this.#open = this.#newGroup(start.sequence);
  }

  /** Of the current file, counting what is not yet written. */
  get usedBytes(): number {
    return this.#position + this.#open.out.at;
  }

  get congested(): boolean {
    return this.#payloadBytes >= MAX_PAYLOAD_BYTES;
  }

  /** The entry is flushed soon, or at once if somebody waits for it. */
  append(entry: Entry): void {
    if (this.#stopped) return;
    Entry.write(this.#open.out, entry);
    this.#scheduleLazy();
  }

  /** Starts writing to blocks. The entries appended next are durable only with this. */
  writeBlocks(write: FileWrite): void {
    const { reserve, health } = this.#context;
    this.#open.writes.push(reserve.write(write).catch((error) => void health.fail(error)));
    this.#open.payloadBytes += write.length;
    this.#payloadBytes += write.length;
    this.alsoFlush(write.file);
  }

  alsoFlush(file: DiskFile): void {
    this.#open.blockFiles.add(file);
  }

  /** Tells `waiter` once all that was appended is durable. */
  whenDurable(waiter: Waiter): void {
    this.#open.awaitingDurable.push(waiter);
    this.#flushSoon();
  }

  /** Runs `action` once all that was appended is sealed, if ever, without hurrying that. */
  afterSeal(action: () => void): void {
    this.#open.awaitingSeal.push({ resolve: action, reject() {} });
  }

  /** Seals all that was appended, now. */
  seal(): Promise<void> {
    return new Promise((resolve, reject) => {
      this.#open.awaitingSeal.push({ resolve, reject });
      this.#open.hurried = true;
      this.#flushSoon();
    });
  }

  /** Moves to the other file, which a checkpoint must have made obsolete. Resolves once the old one is sealed. */
  async rotate(): Promise<JournalStart> {
    const sealed = this.seal();
    this.#queue.push(this.#closeGroup());
    this.#file = 1 - this.#file;
    this.#position = 0;
    const start = { file: this.#file, sequence: this.#open.sequence };
    await sealed;
    return start;
  }

  /** Seals what was appended and ignores what follows. Resolves with where the next run may start. */
  async stop(): Promise<JournalStart> {
    this.#stopped = true;
    this.#timer?.cancel();
    await this.seal();
    return { file: this.#file, sequence: this.#open.sequence };
  }

  #newGroup(sequence: number): Group {
    const out = new Writer(this.#spare);
    this.#spare = undefined;
    out.claim(HEADER_BYTES);
    return {
      sequence,
      out,
      writes: [],
      blockFiles: new Set(),
      payloadBytes: 0,
      awaitingDurable: [],
      awaitingSeal: [],
      hurried: false,
    };
  }

  #closeGroup(): ClosedGroup {
    const group = this.#open;
    const position = this.#position;
    const empty = group.out.at === HEADER_BYTES;
    const bytes = frameGroup(group.out, group.sequence, this.#salt, this.#context.sizes.journalAlignBytes);
    this.#position += bytes.length;
    this.#open = this.#newGroup(group.sequence + 1);
    this.#due = false;
    return Object.assign(group, { file: this.#file, position, bytes, empty });
  }

  #flushSoon(): void {
    this.#due = true;
    if (this.#writing) return;
    this.#writing = true;
    this.#context.host.clock.defer(this.#writeNext);
  }

  /** Under load the timer finds that groups have gone out meanwhile, and adds none of its own. */
  #scheduleLazy(): void {
    const { host, sizes, health } = this.#context;
    if (this.#timer || this.#stopped || health.fault) return;
    const { sequence } = this.#open;
    this.#timer = host.clock.after(sizes.lazyMs, () => {
      this.#timer = undefined;
      if (this.#writing || (this.#open.out.at === HEADER_BYTES && !this.#unsealed)) return;
      if (this.#open.sequence === sequence) this.#flushSoon();
      else this.#scheduleLazy();
    });
  }

  readonly #writeNext = async (): Promise<void> => {
    const { host, health } = this.#context;
    const group = this.#queue.shift() ?? this.#closeGroup();
    try {
      // The group and its blocks are flushed side by side, so an update waits for one flush.
      await (group.blockFiles.size === 0
        ? this.#write(group)
        : finishAll([this.#write(group), this.#flushBlocks(group)]));
    } catch (error) {
      await Promise.all(group.writes);
      health.fail(error);
    }
    this.#payloadBytes -= group.payloadBytes;
    if (group.out.buffer.length <= MAX_SPARE_BYTES) this.#spare = group.out.buffer;

    const { fault } = health;
    const waiters = [...(this.#unsealed?.awaitingSeal ?? []), ...group.awaitingDurable];
    const needsSeal = group.awaitingSeal.length > 0 || !group.empty;
    this.#unsealed = needsSeal ? group : undefined;
    this.#due ||= group.hurried;
    this.#writing = this.#due || this.#queue.length > 0;
    for (const waiter of waiters) {
      if (fault) waiter.reject(fault);
      else waiter.resolve();
    }
    if (this.#writing) host.clock.defer(this.#writeNext);
    else if (needsSeal || this.#open.out.at > HEADER_BYTES) this.#scheduleLazy();
  };

  async #write(group: ClosedGroup): Promise<void> {
    const file = must(this.#files[group.file]);
    const end = group.position + group.bytes.length;
    const parts = [group.bytes];
    if (end > must(this.#written[group.file])) {
      const ahead = Math.max(0, Math.min(ZEROS.length, this.#context.sizes.journalBytes - end));
      if (ahead > 0) parts.push(ZEROS.subarray(0, ahead));
      this.#written[group.file] = end + ahead;
    }
    await this.#context.reserve.write({ file, parts, position: group.position });
    await file.flush();
  }

  async #flushBlocks(group: Group): Promise<void> {
    await Promise.all(group.writes);
    this.#context.health.check();
    await finishAll([...group.blockFiles].map((file) => file.flush()));
  }
}
