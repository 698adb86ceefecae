/**
 * A key-value store in memory that outlives the processes which use it, as a database server would.
 *
 *   const store = new FakeKv();
 *   const kv = store.connect(process.host);
 *   store.faults.unknownChance = 0.1;
 */
import { sleep } from "../../src/core/clock.ts";
import { Fault } from "../../src/core/errors.ts";
import { addRow } from "../../src/kv/journal.ts";
import { type Attempt, END_OF_KEYS, type Kv, type Pair } from "../../src/kv/kv.ts";
import { conflict, OptimisticAttempt, type Proposal } from "../../src/kv/optimistic.ts";
import { type ChangeTree, changesIn, Overlay, type View, withChange } from "../../src/kv/overlay.ts";
import type { Host } from "../../src/sys/host.ts";

export interface KvFaults {
  /** A commit waits up to this long before it is decided, and as long again before it is answered. */
  maxDelayMs: number;
  /** Of a conflict for no reason, which real engines also report. */
  conflictChance: number;
  /** Of `CommitUnknown`. Half of those commits are applied. */
  unknownChance: number;
  /** An outage: nothing begins, and commits under way end as unknown. */
  down: boolean;
}

const RESOLUTION = 1_000_000;
const NOTHING: View = { get: () => undefined, scan: () => [] };
/** Cleared keys stay in the tree, and slow its scans, until it is rebuilt. */
const COMMITS_PER_REBUILD = 1024;

export class FakeKv {
  /** May be changed at any time. */
  readonly faults: KvFaults;
  /** How many transactions that write have been applied. */
  commits = 0;
  /** Runs as each of them is. */
  onCommit: (() => void) | undefined;
  readonly #newest = new Overlay(NOTHING);

  constructor(faults: Partial<KvFaults> = {}) {
    this.faults = { maxDelayMs: 0.2, conflictChance: 0, unknownChance: 0, down: false, ...faults };
  }

  /** A process's own connection. Its delays run on that process's clock, so they stop when it is paused or killed. */
  connect(host: Pick<Host, "clock" | "random" | "metrics">): Kv {
    const underWay = new Set<Promise<unknown>>();
    let closed = false;
    const checkOpen = (): void => {
      if (closed) throw new Fault("Closed", "the key-value store is closed");
    };
    const submit = (proposal: Proposal): Promise<void> => {
      checkOpen();
      const commit = this.#commit(host, proposal).finally(() => underWay.delete(commit));
      underWay.add(commit);
      return commit;
    };
    return {
      begin: (): Attempt => {
        checkOpen();
        if (this.faults.down) throw new Fault("Unreachable", "the key-value store is down");
        return new OptimisticAttempt({ view: new Overlay(NOTHING, this.#newest.tree), release() {} }, submit);
      },
      async close() {
        closed = true;
        await Promise.allSettled(underWay);
      },
    };
  }

  /** Everything stored, in key order. */
  dump(): Pair[] {
    return [...this.#newest.scan("", END_OF_KEYS)];
  }

  #apply(proposal: Proposal, wallMs: number): boolean {
    const draft = new Overlay(this.#newest);
    if (!proposal.applyTo(draft)) return false;
    addRow(draft, wallMs);
    for (const { key, value } of changesIn(draft.tree, "", END_OF_KEYS)) this.#newest.change(key, value);
    this.onCommit?.();
    return true;
  }

  async #commit({ clock, random, metrics }: Pick<Host, "clock" | "random" | "metrics">, proposal: Proposal) {
    const { faults } = this;
    const fraction = () => random.below(RESOLUTION) / RESOLUTION;
    await sleep(clock, fraction() * faults.maxDelayMs);
    const unknown = faults.down || fraction() < faults.unknownChance;
    const dropped = faults.down || fraction() < (unknown ? 0.5 : faults.conflictChance);
    const applied = !dropped && this.#apply(proposal, clock.wall());
    if (applied && ++this.commits % COMMITS_PER_REBUILD === 0) {
      this.#newest.tree = this.dump().reduce<ChangeTree>(withChange, undefined);
    }
    await sleep(clock, fraction() * faults.maxDelayMs);
    if (unknown || faults.down) {
      metrics.count(applied ? "fake_kv_unknown_applied" : "fake_kv_unknown_dropped");
      throw new Fault("CommitUnknown", "the connection to the key-value store broke during a commit");
    }
    if (!applied) throw conflict();
  }
}
