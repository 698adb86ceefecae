/**
 * Gives back the space of deleted files. A file that was never cut has had no writer since its last clean close, so its
 * chunks are simply removed. Any other may still be visited by a lost writer or a late cut. It is fenced for good
 * as its chunks go, and after a long wait the fences go too, with anything that slipped in.
 */
import type { Chains, Change } from "../chain/contract.ts";
import { type ByteString, prefixEnd } from "../core/bytes.ts";
import { expectFault, type Fault } from "../core/errors.ts";
import { decode } from "../core/layout.ts";
import type { Pair } from "../kv/kv.ts";
import { chunkKey, fenceKey, MAX_FILE_CHUNKS } from "../placement/stripe.ts";
import { MAX_RANGE_REMOVALS } from "../protocol/chunks.ts";
import type { Layouts } from "./layouts.ts";
import { BURIED, DELETED, Garbage, type GarbageQueue, garbageKey, trailingNumber } from "./records.ts";
import type { Store } from "./store.ts";

/** A file takes at most two changes on a chain, so a batch is one update to each. */
const FILES_PER_BATCH = 256;
/** The fence of a deleted file. */
export const LAST_GENERATION = Number.MAX_SAFE_INTEGER;

interface Job {
  readonly key: ByteString;
  readonly inode: number;
  readonly garbage: Garbage;
  readonly chains: readonly number[];
}

interface Pass {
  readonly files: number;
  /** What they spanned, in whole chunks: no less than was freed. */
  readonly bytes: number;
  /** Of a chain on which some files had to stay queued. */
  readonly fault: Fault | undefined;
}

export class Collector {
  readonly #store: Store;
  readonly #chains: Chains;
  readonly #layouts: Layouts;
  readonly #fenceLingerMs: number;

  constructor(store: Store, chains: Chains, layouts: Layouts, fenceLingerMs: number) {
    this.#store = store;
    this.#chains = chains;
    this.#layouts = layouts;
    this.#fenceLingerMs = fenceLingerMs;
  }

  async collectDeleted(): Promise<Pass> {
    return whole(await this.collectReachable());
  }

  /** As `collectDeleted`, but a chain that fails is no error. */
  collectReachable(): Promise<Pass> {
    return this.#drain(DELETED, prefixEnd(DELETED));
  }

  async collectBuried(): Promise<Pass> {
    const due = Math.max(0, Math.floor(this.#store.host.clock.wall() - this.#fenceLingerMs));
    return whole(await this.#drain(BURIED, garbageKey(BURIED, due, 0)));
  }

  /** One pass. Files on a chain that fails stay queued, and the pass spends no more time on that chain. */
  async #drain(queue: GarbageQueue, end: ByteString): Promise<Pass> {
    let files = 0;
    let bytes = 0;
    const failed = new Map<number, Fault>();
    for await (const page of this.#store.pages(queue, end, FILES_PER_BATCH)) {
      const jobs = page.map((pair) => this.#job(pair));
      await this.#store.secured();
      await Promise.all(
        Array.from(sharesByChain(queue, jobs), async ([chain, shares]) => {
          if (failed.has(chain)) return;
          await this.#apply(chain, shares).catch((error: unknown) => failed.set(chain, expectFault(error)));
        }),
      );
      const done = jobs.filter((job) => !job.chains.some((chain) => failed.has(chain)));
      await this.#dequeue(queue, done);
      files += done.length;
      for (const { garbage } of done) bytes += garbage.chunks * garbage.layout.chunkSize;
    }
    return { files, bytes, fault: failed.values().next().value };
  }

  #job({ key, value }: Pair): Job {
    const garbage = decode(Garbage, value);
    return { key, inode: trailingNumber(key), garbage, chains: this.#layouts.chains(garbage.layout, garbage.places) };
  }

  /** An update takes a few large files at most, so that it stays small however many of them were deleted. */
  async #apply(chain: number, shares: readonly Share[]): Promise<void> {
    let batch: Change[] = [];
    let removals = 0;
    for (const [i, { changes, chunks }] of shares.entries()) {
      batch.push(...changes);
      removals += chunks;
      if (removals < MAX_RANGE_REMOVALS && i < shares.length - 1) continue;
      while ((await this.#chains.update(chain, batch)).more) this.#store.host.metrics.count("meta_collect_repeated");
      batch = [];
      removals = 0;
    }
  }

  async #dequeue(queue: GarbageQueue, jobs: readonly Job[]): Promise<void> {
    const { clock, metrics } = this.#store.host;
    const now = Math.floor(clock.wall());
    await this.#store.run(async (space) => {
      for (const { key, inode, garbage } of jobs) {
        space.kv.clear(key);
        if (queue === DELETED && garbage.fenced) space.write(Garbage, garbageKey(BURIED, now, inode), garbage);
      }
    });
    metrics.count(queue === DELETED ? "meta_files_collected" : "meta_fences_collected", jobs.length);
  }
}

function whole(pass: Pass): Pass {
  if (pass.fault !== undefined) throw pass.fault;
  return pass;
}

/** One file's work on one chain, and how many chunks that is expected to remove. */
interface Share {
  readonly changes: readonly Change[];
  readonly chunks: number;
}

function sharesByChain(queue: GarbageQueue, jobs: readonly Job[]): Map<number, Share[]> {
  const byChain = new Map<number, Share[]>();
  for (const { inode, garbage, chains } of jobs) {
    const chunks = queue === DELETED ? Math.ceil(garbage.chunks / garbage.layout.stripe) : 0;
    const changes: Change[] = [
      { kind: "removeRange", start: chunkKey(inode, 0), end: chunkKey(inode, MAX_FILE_CHUNKS) },
    ];
    const key = fenceKey(inode);
    if (queue === BURIED) changes.push({ kind: "remove", key });
    else if (garbage.fenced) changes.push({ kind: "fence", key, generation: LAST_GENERATION });
    for (const chain of chains) {
      const shares = byChain.get(chain) ?? [];
      shares.push({ changes, chunks });
      byChain.set(chain, shares);
    }
  }
  return byChain;
}
