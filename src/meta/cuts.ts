/**
 * Carries out the cuts that inodes record. Any number of services may work on one at once, and any may die or stall.
 *
 * A cut to generation g works under the odd generation g - 1, which no client ever holds. Its first update to a chain
 * shuts out older writers, and its last raises the fence to g, which shuts out the cut itself. Clients learn of g
 * only after that, so a late copy of the cut cannot take what they have written since.
 */
import type { Chains, Change } from "../chain/contract.ts";
import { prefixEnd } from "../core/bytes.ts";
import { Fault, isFault } from "../core/errors.ts";
import { chunkKey, fenceKey, MAX_FILE_CHUNKS } from "../placement/stripe.ts";
import { MAX_RANGE_REMOVALS } from "../protocol/chunks.ts";
import type { Layouts } from "./layouts.ts";
import { afterCut, fileOf } from "./lifecycle.ts";
import { CUTS, type Cut, cutKey, type InodeRecord, trailingNumber } from "./records.ts";
import type { Store } from "./store.ts";

const CUTS_AT_ONCE = 64;

export function workingGeneration(cut: Cut): number {
  return cut.generation - 1;
}

export class Cuts {
  readonly #store: Store;
  readonly #chains: Chains;
  readonly #layouts: Layouts;
  /** By inode and generation, so that those who wait for one cut share the work. */
  readonly #underWay = new Map<string, Promise<boolean>>();

  constructor(store: Store, chains: Chains, layouts: Layouts) {
    this.#store = store;
    this.#chains = chains;
    this.#layouts = layouts;
  }

  /** Resolves once the cut that the file has now, if any, is finished, or the cut that replaces it. */
  async finish(inode: number): Promise<void> {
    for (let finished = false; !finished;) {
      const record = await this.#store.run((space) => space.find(inode));
      if (record?.cut === undefined) return;
      const name = `${inode}.${record.cut.generation}`;
      const work =
        this.#underWay.get(name) ?? this.#carryOut(record, record.cut).finally(() => this.#underWay.delete(name));
      this.#underWay.set(name, work);
      finished = await work;
    }
  }

  /** Finishes the cuts that no request is waiting for. One that fails does not hold up the others. */
  async finishAll(): Promise<void> {
    const failures: unknown[] = [];
    for await (const page of this.#store.pages(CUTS, prefixEnd(CUTS), CUTS_AT_ONCE)) {
      this.#store.host.metrics.count("meta_cut_resumed", page.length);
      const outcomes = await Promise.allSettled(page.map(({ key }) => this.finish(trailingNumber(key))));
      for (const outcome of outcomes) if (outcome.status === "rejected") failures.push(outcome.reason);
    }
    if (failures.length > 0) throw failures.find((failure) => !isFault(failure)) ?? failures[0];
  }

  /** Resolves false if the cut was replaced meanwhile: its successor may still take what is written now. */
  async #carryOut(record: InodeRecord, cut: Cut): Promise<boolean> {
    const { id } = record.inode;
    const chains = this.#layouts.chains(fileOf(record).layout, cut.places);
    await this.#store.secured();
    await Promise.all(chains.map((chain, place) => this.#cutChain(chain, place, record, cut)));
    return this.#store.run(async (space) => {
      const current = await space.find(id);
      if (current === undefined || fileOf(current).generation >= cut.generation) return true;
      if (current.cut?.generation !== cut.generation) return false;
      space.save({ ...current, inode: afterCut(current), cut: undefined });
      space.kv.clear(cutKey(id));
      return true;
    });
  }

  async #cutChain(chain: number, place: number, record: InodeRecord, cut: Cut): Promise<void> {
    const key = fenceKey(record.inode.id);
    const working = workingGeneration(cut);
    const trims = cut.trims ? trimming(record, place) : [];
    const update = (generation: number) =>
      this.#chains.update(
        chain,
        [{ kind: "fence", key, generation }, ...trims],
        [{ kind: "generation", key, generation: working }],
      );
    try {
      // The last update cannot be repeated, so it must have less to remove than one update can.
      let more = cut.trims && Math.ceil(cut.chunks / fileOf(record).layout.stripe) >= MAX_RANGE_REMOVALS;
      while (more) ({ more } = await update(working));
      await update(cut.generation);
    } catch (error) {
      // A cut is safe to repeat, so an unknown outcome is only a reason to try again.
      if (isFault(error, "OutcomeUnknown")) throw new Fault("Busy", error.message);
      if (!isFault(error, "StaleFile")) throw error;
      this.#store.host.metrics.count("meta_cut_overtaken");
    }
  }
}

/** What takes the bytes past the file's length from the chain at this place of its stripe. */
function trimming(record: InodeRecord, place: number): Change[] {
  const { id, length } = record.inode;
  const { chunkSize, stripe } = fileOf(record).layout;
  const kept = Math.ceil(length / chunkSize);
  const changes: Change[] = [{ kind: "removeRange", start: chunkKey(id, kept), end: chunkKey(id, MAX_FILE_CHUNKS) }];
  if (length % chunkSize > 0 && (kept - 1) % stripe === place) {
    changes.push({ kind: "truncate", key: chunkKey(id, kept - 1), length: length % chunkSize });
  }
  return changes;
}
