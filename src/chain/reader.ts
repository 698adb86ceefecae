import { MiB } from "../core/bytes.ts";
import { checksum } from "../core/checksum.ts";
import { expectFault, Fault, must } from "../core/errors.ts";
import { Backoff } from "../core/retry.ts";
import { MAX_BATCH_LENGTH, type ReadResult, read, type WireRead } from "../protocol/chunks.ts";
import type { RoutedNode } from "../protocol/routing.ts";
import type { Caller } from "../rpc/method.ts";
import type { Host } from "../sys/host.ts";
import { ABSENT, type ChunkRead } from "./contract.ts";
import { type RoutingView, usualReader } from "./routing-view.ts";

/** For the first attempt. Each timeout adds as much again, so that a slow cluster still gets through. */
export const READ_TIMEOUT_MS = 2000;
/** Past this, another replica's help is worth more than the saved message. */
const BATCH_BYTES = MiB;
/** A hot chunk, or a slow node, spills reads to other replicas once its usual one owes this much more. */
const SPILL_BYTES = 4 * MiB;
/** How long reads avoid a node that did not answer. */
const SHUN_MS = 5000;
/** Between rounds the replicas can mend each other, page by page. */
const CORRUPT_ROUNDS = 4;

/** One call of `read`. It settles only when no buffer is lent any more. */
interface Job {
  readonly lengths: number[];
  readonly resolve: (lengths: number[]) => void;
  readonly reject: (error: unknown) => void;
  unfinished: number;
  failure: Fault | undefined;
}

interface Trouble {
  readonly backoff: Backoff;
  /** The bad copies that each node has given or reported. */
  readonly corrupt: Map<string, number>;
  turn: number;
  timeouts: number;
}

interface Item {
  readonly job: Job;
  readonly index: number;
  readonly read: ChunkRead;
  trouble: Trouble | undefined;
}

interface Batch {
  readonly node: RoutedNode;
  readonly items: Item[];
  bytes: number;
  timeoutMs: number;
}

/** Spreads reads over serving targets, in one message for each node and turn, and checks what comes back. */
export class ChainReader {
  readonly #host: Host;
  readonly #caller: Caller;
  readonly #routing: RoutingView;
  readonly #patienceMs: number;
  readonly #open = new Map<RoutedNode, Batch>();
  /** The bytes asked of each node and not yet answered. */
  readonly #owed = new Map<string, number>();
  readonly #shunned = new Set<string>();
  #shunnedUntil = 0;
  #flushDue = false;

  constructor(host: Host, caller: Caller, routing: RoutingView, patienceMs: number) {
    this.#host = host;
    this.#caller = caller;
    this.#routing = routing;
    this.#patienceMs = patienceMs;
  }

  read(reads: readonly ChunkRead[]): Promise<number[]> {
    return new Promise((resolve, reject) => {
      const lengths = reads.map(() => ABSENT);
      const job: Job = { lengths, resolve, reject, unfinished: reads.length, failure: undefined };
      if (reads.length === 0) resolve(lengths);
      reads.forEach((read, index) => {
        this.#route({ job, index, read, trouble: undefined });
      });
    });
  }

  #route(item: Item): void {
    const nodes = this.#routing.servingNodes(item.read.chain);
    if (nodes.length === 0) {
      void this.#retry(item, new Fault("NotServing", "none of its targets is serving"));
      return;
    }
    const { trouble } = item;
    const node = trouble === undefined ? this.#choose(nodes, item.read) : must(nodes[trouble.turn++ % nodes.length]);
    let batch = this.#open.get(node);
    if (batch === undefined) {
      batch = { node, items: [], bytes: 0, timeoutMs: READ_TIMEOUT_MS };
      this.#open.set(node, batch);
    }
    batch.items.push(item);
    batch.bytes += item.read.into.length;
    if (trouble !== undefined) batch.timeoutMs = Math.max(batch.timeoutMs, READ_TIMEOUT_MS * (1 + trouble.timeouts));
    if (batch.bytes >= BATCH_BYTES || batch.items.length === MAX_BATCH_LENGTH) void this.#send(batch);
    else if (!this.#flushDue) {
      this.#flushDue = true;
      this.#host.clock.defer(this.#flush);
    }
  }

  /** The chunk's usual replica, unless that is much further behind than another. */
  #choose(all: readonly RoutedNode[], { key }: ChunkRead): RoutedNode {
    let chosen = must(usualReader(this.#shunned.size === 0 ? all : this.#trusted(all), key));
    let owed = (this.#owed.get(chosen.id) ?? 0) - SPILL_BYTES;
    if (owed <= 0) return chosen;
    for (const node of this.#trusted(all)) {
      const other = this.#owed.get(node.id) ?? 0;
      if (other < owed) [chosen, owed] = [node, other];
    }
    return chosen;
  }

  #trusted(nodes: readonly RoutedNode[]): readonly RoutedNode[] {
    if (this.#host.clock.now() >= this.#shunnedUntil) this.#shunned.clear();
    const trusted = nodes.filter(({ id }) => !this.#shunned.has(id));
    return trusted.length > 0 ? trusted : nodes;
  }

  readonly #flush = (): void => {
    this.#flushDue = false;
    for (const batch of this.#open.values()) void this.#send(batch);
  };

  async #send({ node, items, bytes, timeoutMs }: Batch): Promise<void> {
    this.#open.delete(node);
    const receive = items.map((item) => item.read.into);
    let results: readonly ReadResult[];
    this.#owed.set(node.id, (this.#owed.get(node.id) ?? 0) + bytes);
    try {
      results = await this.#caller.call(node.address, read, items.map(toWire), { timeoutMs, receive });
      if (results.length !== items.length) throw new Fault("Malformed", `${node.id} answered the wrong reads`);
    } catch (error) {
      this.#shunned.add(node.id);
      this.#shunnedUntil = this.#host.clock.now() + SHUN_MS;
      for (const item of items) void this.#retry(item, expectFault(error), node);
      return;
    } finally {
      this.#owed.set(node.id, must(this.#owed.get(node.id)) - bytes);
    }
    for (let i = 0; i < items.length; i++) this.#accept(must(items[i]), must(results[i]), node);
  }

  #accept(item: Item, { status, length, checksum: expected }: ReadResult, node: RoutedNode): void {
    const { into } = item.read;
    if (status === "absent") finish(item.job);
    else if (status === "NotServing") void this.#retry(item, new Fault(status, `${node.id} is not serving it`), node);
    else if (status === "found" && checksum(length === into.length ? into : into.subarray(0, length)) === expected) {
      item.job.lengths[item.index] = length;
      finish(item.job);
    } else {
      this.#host.metrics.count("read_bad_copy");
      void this.#retry(item, new Fault("Corrupt", `${node.id} has a damaged copy`), node);
    }
  }

  async #retry(item: Item, fault: Fault, node?: RoutedNode): Promise<void> {
    const { chain } = item.read;
    const nodes = this.#routing.servingNodes(chain);
    item.trouble ??= {
      backoff: new Backoff(this.#host.clock, this.#patienceMs),
      corrupt: new Map(),
      turn: nodes.findIndex(({ id }) => id === node?.id) + 1,
      timeouts: 0,
    };
    const { trouble } = item;
    try {
      if (fault.code === "Timeout") trouble.timeouts++;
      if (fault.code === "Corrupt" && node !== undefined) {
        const { corrupt } = trouble;
        // The node does not know yet if the mismatch was found here. Asking it again, to verify, tells it.
        if (!corrupt.has(node.id)) trouble.turn += nodes.length - 1;
        corrupt.set(node.id, (corrupt.get(node.id) ?? 0) + 1);
        if (nodes.length > 0 && nodes.every(({ id }) => (corrupt.get(id) ?? 0) >= CORRUPT_ROUNDS)) {
          throw new Fault("BadChecksum", `every copy of this data on chain ${chain} is damaged or lost`);
        }
      }
      await trouble.backoff.after(fault, `chain ${chain}`);
      this.#route(item);
    } catch (error) {
      item.job.failure ??= expectFault(error);
      finish(item.job);
    }
  }
}

function toWire({ read: { chain, key, offset, into, relaxed }, trouble }: Item): WireRead {
  const mode = trouble?.corrupt.size ? "verify" : relaxed ? "relaxed" : "normal";
  return { chain, key, offset, length: into.length, mode };
}

function finish(job: Job): void {
  if (--job.unfinished > 0) return;
  if (job.failure === undefined) job.resolve(job.lengths);
  else job.reject(job.failure);
}
