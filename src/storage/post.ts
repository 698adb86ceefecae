import { serving, writers } from "../chain/routing-view.ts";
import { Fault, must } from "../core/errors.ts";
import { earlier } from "../core/version.ts";
import type { UpdateReply, UpdateRequest } from "../protocol/chunks.ts";
import { type Probed, probe } from "../protocol/replication.ts";
import type { Chain, Target } from "../protocol/routing.ts";
import type { Call } from "../rpc/method.ts";
import type { NodeContext } from "./context.ts";
import { costOf } from "./cost.ts";
import { Downstream } from "./downstream.ts";
import { Head } from "./head.ts";
import type { Replica } from "./replica.ts";
import { Rounds } from "./rounds.ts";
import { Upstream } from "./upstream.ts";

const PROBE_TIMEOUT_MS = 1000;

/** Asks the targets other than this node's own. It fails unless all of them are at this chain version. */
export function probeOthers(node: NodeContext, chain: Chain, targets: readonly Target[]): Promise<Probed[]> {
  const request = { chain: chain.id, chainVersion: chain.version };
  const others = targets.filter((target) => target.node !== node.id);
  return Promise.all(others.map((to) => node.control.call(to.node, probe, request, { timeoutMs: PROBE_TIMEOUT_MS })));
}

/** A target's place in one version of its chain, while it takes writes. Any change to the chain makes a new one. */
export class Post {
  readonly chain: Chain;
  readonly serving: boolean;
  readonly predecessor: string | undefined;
  readonly head: Head | undefined;
  readonly upstream: Upstream | undefined;
  readonly downstream: Downstream | undefined;
  readonly #replica: Replica;
  readonly #writers: readonly Target[];
  readonly #askLastWriter: Rounds<Probed[]>;
  readonly #askAll: Rounds<Probed[]>;
  #authoritative = false;
  #closed = false;

  constructor(replica: Replica, chain: Chain) {
    const { node } = replica;
    const targets = writers(chain);
    const place = targets.findIndex((target) => target.node === node.id);
    const successor = targets[place + 1]?.node;
    this.chain = chain;
    this.serving = must(targets[place]).state === "serving";
    this.predecessor = targets[place - 1]?.node;
    if (this.predecessor === undefined) this.head = new Head(replica, chain, () => this.room);
    else this.upstream = new Upstream(replica, chain, this.predecessor, !this.serving);
    if (successor !== undefined) this.downstream = new Downstream(replica, chain, successor);
    this.#replica = replica;
    this.#writers = targets;
    this.#askLastWriter = new Rounds(() => this.#probe(targets.slice(-1)));
    this.#askAll = new Rounds(() => this.#probe(targets));
  }

  /** This is the last writer, and nothing was ever committed that it has not. */
  get authoritative(): boolean {
    return this.#authoritative;
  }

  /** The least space that this target and those after it have for new data. */
  get room(): number {
    return Math.min(this.#replica.room, this.downstream?.room ?? Number.POSITIVE_INFINITY);
  }

  /** While this holds, the chain cannot have moved on without this target. */
  get isCurrent(): boolean {
    return !this.#closed && this.#replica.node.isLeased();
  }

  /** The nodes of the other complete copies. */
  get siblings(): string[] {
    return serving(this.chain).flatMap(({ node }) => (node === this.#replica.node.id ? [] : node));
  }

  /** Does whatever the log's state now allows. */
  advance(): void {
    const { log, node } = this.#replica;
    this.head?.advance();
    this.upstream?.advance();
    if (this.#closed) return;
    const { durable } = log;
    const ready = earlier(durable, this.upstream?.confirmed ?? durable);
    if (this.downstream !== undefined) {
      this.downstream.advance(ready);
      return;
    }
    log.commitThrough(ready);
    if (!this.#authoritative && (this.upstream?.caughtUp ?? log.entries.length === 0)) {
      this.#authoritative = true;
      if (!this.serving) node.announce();
    }
  }

  async update(request: UpdateRequest, call: Call): Promise<UpdateReply> {
    const { head, downstream } = this;
    if (head === undefined) throw new Fault("StaleChain", `${this.#replica.node.id} is not its head`);
    const cost = costOf(this.#replica.store, request.changes, call.bulk);
    // What was last heard may be old, so ask before refusing a write on another target's account.
    if (downstream !== undefined && cost > downstream.room) {
      downstream.room = Math.min(...(await this.#askAll.next()).map(({ room }) => room));
      this.#checkOpen();
    }
    const reply = head.submit(request, call, cost);
    this.#replica.advance();
    return reply;
  }

  /** Commits here all that the chain had committed when this was called, so that a dirty chunk can be read. */
  async catchUp(): Promise<void> {
    const { log, node } = this.#replica;
    node.host.metrics.count("read_dirty");
    const [last = { authoritative: this.#authoritative, committed: log.committed }] =
      this.downstream === undefined ? [] : await this.#askLastWriter.next();
    this.#checkOpen();
    if (last.authoritative) log.commitThrough(last.committed);
    if (!last.authoritative || log.committed < last.committed) {
      node.host.metrics.count("read_unsettled");
      throw new Fault("NotServing", "its pending updates are not settled yet");
    }
  }

  /** Stands in for a lease: any later chain version would have to be known to one of these writers. */
  async confirm(): Promise<void> {
    this.#checkOpen();
    if (this.#writers.length > 1) await this.#askAll.next();
    this.#checkOpen();
    this.#replica.node.host.metrics.count("read_without_lease");
  }

  close(): void {
    this.#closed = true;
    this.head?.close();
    this.upstream?.close();
    this.downstream?.close();
  }

  /** A round that was queued when the chain changed must not wait for a target that has left it. */
  async #probe(targets: readonly Target[]): Promise<Probed[]> {
    this.#checkOpen();
    return probeOthers(this.#replica.node, this.chain, targets);
  }

  #checkOpen(): void {
    if (this.#closed) throw new Fault("StaleChain", "its targets have changed");
  }
}
