import { GiB } from "../core/bytes.ts";
import { sleep } from "../core/clock.ts";
import { expectFault } from "../core/errors.ts";
import { watchLease } from "../protocol/locks.ts";
import type { Inode } from "../protocol/meta.ts";
import type { FileContext } from "./context.ts";
import { DOUBT_MS } from "./meta-client.ts";

/** A holder has this long before it looks for rivals, so that a handover is shared by many appends. */
const TENURE_MS = 10;
/** The rest of an append is awaited for this many pauses. They are counted, since this process may be the slow one. */
const PAUSE_MS = 50;
const QUIET_PAUSES = 20;
/** No system call writes more. */
const LONGEST_APPEND = 2 * GiB;

export interface Appender {
  /** Runs `work` with no write beside it. */
  inTurn(work: () => Promise<void>): Promise<void>;
  /** Resolves once all writes are durable. */
  drain(): Promise<void>;
  /** Reports the length and `wanted`, and passes the reply's `lease` on. */
  commit(): Promise<void>;
}

/** One writer's right to say where the file ends. It is given up when another client asks, or after a quiet second. */
export class AppendLease {
  /** Every commit says whether the handle is to be among the file's appenders. */
  wanted = false;
  /** What the last commit answered. */
  standing: Inode["lease"];

  readonly #context: FileContext;
  readonly #inode: number;
  readonly #writer: Appender;
  /** Present while the lease is held. */
  #tenure: { asked: boolean } | undefined;
  #appends = 0;
  /** The bytes so far of an append that may have more to come. */
  #unfinished = 0;
  #doubtEnds = Number.NEGATIVE_INFINITY;

  constructor(context: FileContext, inode: number, writer: Appender) {
    this.#context = context;
    this.#inode = inode;
    this.#writer = writer;
  }

  get held(): boolean {
    return this.#tenure !== undefined;
  }

  /** The service still has this handle in the queue, or may have. */
  get owesCommit(): boolean {
    return !this.wanted && (this.standing !== undefined || this.inDoubt);
  }

  get inDoubt(): boolean {
    return this.#context.link.host.clock.now() < this.#doubtEnds;
  }

  /** A commit that asked for the lease got no answer. It could arrive after one that gives the lease up. */
  doubt(): void {
    this.#doubtEnds = this.#context.link.host.clock.now() + DOUBT_MS;
  }

  /** Within a turn. Afterwards nothing is pending, and the committed length is the file's end. */
  async take(): Promise<void> {
    await this.#writer.drain();
    this.wanted = true;
    try {
      await this.#writer.commit();
      while (this.standing !== "held") {
        this.#context.link.host.metrics.count("append_waited");
        if (await this.#watch(false)) await this.#writer.commit();
      }
    } catch (error) {
      this.wanted = false;
      this.standing ??= "queued";
      throw error;
    }
    const tenure = { asked: false };
    this.#tenure = tenure;
    void this.#keep(tenure).catch(expectFault);
  }

  /** Within the turn of each append, at its end. With `more`, the next may be the rest of the same one. */
  appended(bytes: number, more: boolean): void {
    this.#appends++;
    this.#unfinished = more && this.#unfinished + bytes < LONGEST_APPEND ? this.#unfinished + bytes : 0;
    if (this.#tenure?.asked && this.#unfinished === 0) void this.offer().catch(expectFault);
  }

  /** Gives the lease up, unless that could tear an append. */
  offer(): Promise<void> {
    return this.#giveUpIf(() => this.#unfinished === 0);
  }

  /** For a writer that has ended. */
  stop(): void {
    this.#tenure = undefined;
  }

  #giveUpIf(due: () => boolean): Promise<void> {
    return this.#writer.inTurn(async () => {
      if (!this.held || !due()) return;
      await this.#writer.drain();
      this.#tenure = undefined;
      this.#unfinished = 0;
      this.wanted = false;
      await this.#writer.commit();
    });
  }

  async #keep(tenure: { asked: boolean }): Promise<void> {
    const { clock } = this.#context.link.host;
    await sleep(clock, TENURE_MS);
    while (this.#tenure === tenure) {
      const appends = this.#appends;
      const quiet = (): boolean => this.#tenure === tenure && this.#appends === appends;
      // Without the service no one else can get the lease, and trying to give it up does no harm.
      tenure.asked ||= await this.#watch(true).catch((error) => Boolean(expectFault(error)));
      if (this.#tenure === tenure && (tenure.asked || quiet())) await this.offer();
      for (let pauses = 0; pauses < QUIET_PAUSES && quiet(); pauses++) await sleep(clock, PAUSE_MS);
      if (quiet()) await this.#giveUpIf(quiet);
    }
  }

  #watch(holding: boolean): Promise<boolean> {
    const { meta } = this.#context;
    return meta.call(watchLease, { session: meta.session, inode: this.#inode, holding }, this.#inode);
  }
}
