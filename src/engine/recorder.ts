import type { IndexStore } from "../kv/index-store.ts";
import type { Allocator } from "./allocator.ts";
import { writeCheckpoint } from "./checkpoint.ts";
import type { Context } from "./context.ts";
import type { Journal } from "./journal.ts";
import type { Ledger } from "./ledger.ts";
import type { Checkpoint, Entry } from "./records.ts";

/** The rest of a journal file takes new entries while the last checkpoint is still being written. */
const ROTATE_SHARE = 3 / 4;

/** Keeps the ledger, the journal and the index in step. */
export class Recorder {
  readonly ledger: Ledger;
  readonly journal: Journal;
  readonly allocator: Allocator;

  readonly #context: Context;
  readonly #store: IndexStore;
  readonly #run: Pick<Checkpoint, "incarnation" | "restarts">;
  #checkpointing: Promise<void> | undefined;
  #closing = false;

  constructor(
    context: Context,
    store: IndexStore,
    run: Pick<Checkpoint, "incarnation" | "restarts">,
    parts: Pick<Recorder, "ledger" | "journal" | "allocator">,
  ) {
    this.#context = context;
    this.#store = store;
    this.#run = run;
    this.ledger = parts.ledger;
    this.journal = parts.journal;
    this.allocator = parts.allocator;
  }

  record(entry: Entry): void {
    const freed = this.ledger.apply(entry);
    this.journal.append(entry);
    if (freed.length > 0) {
      // Until the seal, recovery may still look into these blocks, or give them back to their owners.
      this.journal.afterSeal(() =>
        this.#context.handles.afterHolders(() => {
          for (const block of freed) this.allocator.release(block);
        }),
      );
    }
    this.#checkpointIfDue();
  }

  /** What new data must wait for, if anything, before it asks again. */
  backlog(): Promise<void> | undefined {
    const { host, sizes, health } = this.#context;
    health.check();
    if (this.#checkpointing && (this.journal.usedBytes >= sizes.journalBytes || this.#indexLoad() >= 2)) {
      host.metrics.count("engine_waited_for_checkpoint");
      return this.#checkpointing;
    }
    if (!this.journal.congested) return undefined;
    return new Promise((resolve, reject) => this.journal.whenDurable({ resolve, reject }));
  }

  async close(): Promise<void> {
    this.#closing = true;
    await this.#checkpointing;
    const { health } = this.#context;
    const stopped = this.journal.stop();
    await writeCheckpoint(this.#context, this.#store, this.ledger, { ...this.#run, closed: true }, stopped).catch(
      (error) => health.fail(error),
    );
  }

  /** Reaches 1 when the changed records call for a checkpoint. */
  #indexLoad(): number {
    const { sizes } = this.#context;
    const { changedCount, changedBytes } = this.ledger.chunks;
    return Math.max(changedCount / sizes.dirtyChunks, (2 * changedBytes) / sizes.cacheBytes);
  }

  #checkpointIfDue(): void {
    const { sizes, health } = this.#context;
    if (this.#checkpointing || this.#closing || health.fault) return;
    if (this.journal.usedBytes < ROTATE_SHARE * sizes.journalBytes && this.#indexLoad() < 1) return;
    const checkpoint = { ...this.#run, closed: false };
    this.#checkpointing = writeCheckpoint(this.#context, this.#store, this.ledger, checkpoint, this.journal.rotate())
      .catch((error) => health.fail(error))
      .then(() => {
        this.#checkpointing = undefined;
        this.#checkpointIfDue();
      });
  }
}
