/** Keeps a second copy of an embedded store on the chains: a checkpoint, and the log of all that came after. */
import { KiB, MiB } from "../core/bytes.ts";
import { every, type Timer } from "../core/clock.ts";
import { expectFault, Fault } from "../core/errors.ts";
import { Backoff } from "../core/retry.ts";
import { END_OF_DATA, startJournal } from "../kv/journal.ts";
import { type Kv, transact } from "../kv/kv.ts";
import { type CheckpointTools, takeCheckpoint } from "./mirror-checkpoint.ts";
import { FIRST_ERA, LEDGER_KEY, type Ledger, writeLedger } from "./mirror-format.ts";
import { type Progress, readProgress, Shipper } from "./mirror-log.ts";
import { foundingsOf, isReadable, type Shelf } from "./mirror-shelf.ts";
import type { MetaHost } from "./namespace.ts";

export interface MirrorSettings {
  /** How long a commit waits for others to be shipped with. */
  readonly lagMs: number;
  /** The most that a piece holds, unless one row or value is larger. */
  readonly pieceBytes: number;
  /** No checkpoint is due while the log is smaller. */
  readonly minLogBytes: number;
}

const DEFAULT_SETTINGS: MirrorSettings = {
  lagMs: 250,
  // With its framing, it fits a block of 1 MiB.
  pieceBytes: 960 * KiB,
  minLogBytes: 2 * MiB,
};

/** A checkpoint is due once the log is this many times as large as the last one. Space is traded for work. */
const LOG_PER_CHECKPOINT = 3;
/** Each round also ships what a dead service left behind. */
const ROUND_MS = 1000;
/** Outlasts a failover. */
const SECURE_PATIENCE_MS = 5000;
/** After a checkpoint fails, twice as many rounds pass each time, up to this. */
const MOST_ROUNDS_SKIPPED = 64;

const EMPTY_CHECKPOINT = { number: 0, from: 0, bytes: 0, logged: 0, foundings: 0, chains: [] };

/** Turns the journal on, unless it is. A store with data in it has no second copy until its first checkpoint. */
export function beginMirror(host: MetaHost, kv: Kv, era?: number): Promise<void> {
  return transact(host, kv, async (transaction) => {
    if ((await transaction.get(LEDGER_KEY)) !== undefined) return;
    const blank = era === undefined && (await transaction.range("", END_OF_DATA, 1)).length === 0;
    const start = blank ? { era: FIRST_ERA, checkpoint: EMPTY_CHECKPOINT } : { era: era ?? FIRST_ERA + 1 };
    startJournal(transaction);
    writeLedger(transaction, { ...start, shipped: 0, logged: 0, holders: [], begun: 0 });
  });
}

/** Whether a rebuild would lack some of the store's commits. */
export function isCopyBehind(host: MetaHost, kv: Kv): Promise<boolean> {
  return transact(
    host,
    kv,
    async ({ snapshot }) => (await snapshot.get(LEDGER_KEY)) !== undefined && isBehind(await readProgress(snapshot)),
  );
}

function isBehind({ ledger, head }: Progress): boolean {
  return ledger.checkpoint === undefined || ledger.shipped < head;
}

export function mirrorTools(
  host: MetaHost,
  kv: Kv,
  shelf: Shelf,
  pieceBytes = DEFAULT_SETTINGS.pieceBytes,
): CheckpointTools {
  return { host, kv, shelf, pieceBytes, shipper: new Shipper(host, kv, shelf, pieceBytes) };
}

export class Mirror {
  /** The store, for use by this service: what is committed through it is shipped soon. */
  readonly kv: Kv;
  readonly #tools: CheckpointTools;
  readonly #settings: MirrorSettings;
  readonly #jobs: Timer[];
  #soon: Timer | undefined;
  #closed = false;
  /** Why the log is not arriving. */
  #delay: string | undefined;
  /** Why what has arrived cannot be rebuilt from, or is not being trimmed. */
  #damage: string | undefined;
  /** The last checkpoint that it tried found no room. */
  #cramped = false;
  #roundsToSkip = 0;
  #lastSkipped = 0;

  /** Only a service that is `onDuty` takes checkpoints. If several think so, they only waste effort. */
  static async open(
    host: MetaHost,
    kv: Kv,
    shelf: Shelf,
    onDuty: () => boolean,
    tuning: Partial<MirrorSettings> = {},
  ): Promise<Mirror> {
    await beginMirror(host, kv);
    const settings = { ...DEFAULT_SETTINGS, ...tuning };
    return new Mirror(mirrorTools(host, kv, shelf, settings.pieceBytes), settings, onDuty);
  }

  private constructor(tools: CheckpointTools, settings: MirrorSettings, onDuty: () => boolean) {
    const { host, kv } = tools;
    this.#tools = tools;
    this.#settings = settings;
    this.kv = {
      begin: () => {
        if (this.#closed) throw new Fault("Closed", "the metadata service is stopping");
        this.#shipSoon();
        return kv.begin();
      },
      close: () => kv.close(),
    };
    this.#jobs = [
      every(host.clock, ROUND_MS, () => this.#shipAll()),
      every(host.clock, ROUND_MS, async () => {
        if (onDuty()) await this.#review().catch(expectFault);
        else this.#damage = undefined;
      }),
    ];
  }

  /** For an operator: why the second copy is not as it should be. */
  get warning(): string | undefined {
    if (this.#delay !== undefined) return `the metadata's second copy is falling behind: ${this.#delay}`;
    return this.#damage && `the metadata's second copy ${this.#damage}`;
  }

  /** Resolves once every commit so far, by any service, is on the chains. Fails with `Busy` if that takes too long. */
  async secured(): Promise<void> {
    const { host, shipper } = this.#tools;
    const progress = await shipper.progress();
    if (!isBehind(progress)) return;
    const { promise: late, reject } = Promise.withResolvers<never>();
    const attempt = { cause: "the chains are slow", over: false };
    const timer = host.clock.after(SECURE_PATIENCE_MS, () =>
      reject(new Fault("Busy", `the metadata cannot reach its second copy: ${attempt.cause}`)),
    );
    try {
      await Promise.race([late, this.#secure(progress, attempt)]);
    } finally {
      attempt.over = true;
      timer.cancel();
    }
  }

  /** Lets no transaction begin, and ships what is left, if any chain would take it. */
  async close(): Promise<void> {
    const { host, shelf, shipper } = this.#tools;
    this.#closed = true;
    this.#soon?.cancel();
    for (const job of this.#jobs) job.cancel();
    if (shelf.writable.length === 0 || shipper.outdated !== undefined) return;
    try {
      // The second time is for commits that were under way during the first.
      for (let pass = 0; pass < 2; pass++) await this.secured().then(() => shipper.recorded());
    } catch (error) {
      host.log.warn({ cause: expectFault(error).message }, "the second copy lacks the latest changes");
    }
  }

  async #secure({ ledger, head }: Progress, attempt: { cause: string; readonly over: boolean }): Promise<void> {
    const { host, shipper } = this.#tools;
    for (const backoff = new Backoff(host.clock); !attempt.over; await backoff.pause()) {
      try {
        await shipper.shipThrough(head);
        // Only deletes can make room for a first checkpoint, so they cannot wait for it. A rebuild sees that they ran.
        if (this.#cramped) return;
        if ((ledger.checkpoint ?? (await shipper.progress()).ledger.checkpoint) !== undefined) return;
        attempt.cause = "its first checkpoint is not finished";
      } catch (error) {
        attempt.cause = expectFault(error).message;
      }
    }
  }

  #shipSoon(): void {
    if (this.#closed) return;
    this.#soon ??= this.#tools.host.clock.after(this.#settings.lagMs, () => {
      this.#soon = undefined;
      void this.#shipAll();
    });
  }

  async #shipAll(): Promise<void> {
    const { host, shelf, shipper } = this.#tools;
    if (shelf.routing.current.chains.length === 0) return;
    try {
      const { ledger, head } = await shipper.progress();
      if (ledger.shipped < head) {
        await shipper.shipThrough(head);
        // A transaction that began before this look may have committed since.
        this.#shipSoon();
      }
      this.#delay = undefined;
    } catch (error) {
      const { message } = expectFault(error);
      if (this.#delay === undefined && !this.#closed) host.log.warn({ cause: message }, "the second copy lags");
      this.#delay = message;
    }
  }

  async #review(): Promise<void> {
    const { host, shelf, shipper } = this.#tools;
    if (shelf.routing.current.chains.length === 0) return;
    const { ledger } = await shipper.progress();
    const loss = this.#lossIn(ledger);
    const { logged = 0, bytes = 0 } = ledger.checkpoint ?? {};
    if (
      loss === undefined &&
      ledger.logged - logged < Math.max(LOG_PER_CHECKPOINT * bytes, this.#settings.minLogBytes)
    ) {
      this.#damage = undefined;
      return;
    }
    const trouble = loss === undefined ? "cannot be trimmed" : `is not whole, since ${loss}`;
    if (loss !== undefined) this.#damage ??= `${trouble}; a new one is being made`;
    if (shelf.writable.length === 0 || this.#roundsToSkip-- > 0) return;
    try {
      await takeCheckpoint(this.#tools);
      this.#damage = undefined;
      this.#cramped = false;
      this.#lastSkipped = 0;
    } catch (error) {
      const { code, message } = expectFault(error);
      this.#cramped = code === "NoSpace";
      if (!this.#closed) host.log.warn({ cause: message }, "a checkpoint of the second copy failed");
      this.#damage = `${trouble}: ${message}`;
      this.#roundsToSkip = this.#lastSkipped;
      this.#lastSkipped = Math.min(MOST_ROUNDS_SKIPPED, 2 * this.#lastSkipped || 1);
    }
  }

  #lossIn({ checkpoint, holders }: Ledger): string | undefined {
    const { routing } = this.#tools.shelf;
    if (checkpoint === undefined) return "it has no checkpoint yet";
    if (foundingsOf(routing.current) > checkpoint.foundings) return "a chain was abandoned";
    const chains = [...checkpoint.chains, ...holders.map(({ chain }) => chain)];
    const dead = chains.find((chain) => !isReadable(routing.chain(chain)));
    return dead === undefined ? undefined : `chain ${dead} does not serve`;
  }
}
