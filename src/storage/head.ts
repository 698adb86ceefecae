import { takesWrites } from "../chain/routing-view.ts";
import { type ByteString, keyAfter } from "../core/bytes.ts";
import type { Timer } from "../core/clock.ts";
import { expectFault, Fault, must } from "../core/errors.ts";
import { makeVersion, type Version } from "../core/version.ts";
import {
  MAX_BATCH_LENGTH,
  MAX_UPDATE_TEXT,
  type Outcome,
  type UpdateReply,
  type UpdateRequest,
} from "../protocol/chunks.ts";
import type { Chain } from "../protocol/routing.ts";
import type { Call } from "../rpc/method.ts";
import { Draft } from "./draft.ts";
import { OVERHEAD_BYTES } from "./limits.ts";
import type { Replica } from "./replica.ts";
import { END_OF_SLOT_KEYS, FIRST_SLOT_KEY, forget, HORIZON_KEY, recall, remember, slotKey } from "./retry-table.ts";

/** Under a client's own deadline, so that a stalled chain does not collect copies of each request. */
const LONGEST_WAIT_MS = 10_000;

interface Request {
  readonly request: UpdateRequest;
  readonly call: Call;
  /** In memory. */
  readonly bytes: number;
  /** On disk. */
  readonly cost: number;
  readonly arrivedAt: number;
  readonly resolve: (reply: UpdateReply) => void;
  readonly reject: (fault: Fault) => void;
}

interface Answer {
  readonly to: Request;
  readonly outcome: Outcome;
  /** It may be given once this is committed. */
  readonly after: Version;
}

/** Puts client updates in order, for one chain version. They are numbered in the order that they arrive. */
export class Head {
  readonly #replica: Replica;
  readonly #chain: Chain;
  readonly #degraded: boolean;
  readonly #queue: Request[] = [];
  readonly #answers: Answer[] = [];
  readonly #room: () => number;
  /** The sum over `#answers`. */
  #pendingCost = 0;
  #expiry: Timer | undefined;
  #counter = 0;
  /** What was committed at the last sweep of the retry table, and when. */
  #mark: { readonly version: Version; readonly at: number };
  #sweep: { readonly through: Version; start: ByteString } | undefined;

  /** `room` gives the space that every target of the chain has left. */
  constructor(replica: Replica, chain: Chain, room: () => number) {
    this.#room = room;
    this.#replica = replica;
    this.#chain = chain;
    this.#degraded = !takesWrites(chain);
    this.#mark = { version: replica.log.committed, at: replica.node.host.clock.now() };
  }

  submit(request: UpdateRequest, call: Call, cost: number): Promise<UpdateReply> {
    const { node } = this.#replica;
    if (this.#chain.abandonedAt !== undefined) {
      if (call.peer.role !== "admin") throw new Fault("NotServing", 'it waits for "catena chain abandon" to finish');
    } else if (this.#degraded) {
      node.host.metrics.count("update_refused_degraded");
      throw new Fault("Degraded", "only one of its targets is serving, and a write needs two");
    }
    // A chain that keeps up is never refused on account of one that has stalled.
    if (node.admittedBytes >= node.limits.admittedBytes && this.#queue.length > 0) {
      node.host.metrics.count("update_refused_busy");
      throw new Fault("Busy", `${node.id} has too many writes waiting`);
    }
    let bytes = OVERHEAD_BYTES;
    for (const { length } of call.bulk) bytes += length;
    node.admittedBytes += bytes;
    const arrivedAt = node.host.clock.now();
    return new Promise((resolve, reject) => {
      this.#queue.push({ request, call, bytes, cost, arrivedAt, resolve, reject });
    });
  }

  advance(): void {
    const { log, node } = this.#replica;
    while (this.#answers[0] !== undefined && this.#answers[0].after <= log.committed) {
      const { to, outcome } = must(this.#answers.shift());
      this.#pendingCost -= to.cost;
      this.#reply(to, outcome);
    }

    const { pendingUpdates, pendingBytes } = node.limits;
    const mayNumber = (): boolean => log.entries.length < pendingUpdates && this.#pendingCost < pendingBytes;
    while (mayNumber() && this.#isFree(this.#queue[0])) this.#number();
    while (mayNumber() && this.#sweep !== undefined && !log.isPending(HORIZON_KEY)) this.#sweepPage(this.#sweep);
    if (this.#queue.length > 0) this.#expiry ??= node.host.clock.after(LONGEST_WAIT_MS / 2, () => this.#expire());
  }

  /** Starts to forget the outcomes that are older than the chain promises to remember. */
  age(): void {
    const { log, node } = this.#replica;
    const now = node.host.clock.now();
    if (now - this.#mark.at < node.limits.retryMemoryMs) return;
    this.#sweep ??= { through: this.#mark.version, start: FIRST_SLOT_KEY };
    this.#mark = { version: log.committed, at: now };
  }

  /** What was numbered is still driven to the tail. A retry finds its outcome, whoever is head by then. */
  close(): void {
    this.#expiry?.cancel();
    const fault = new Fault("StaleChain", "its targets have changed");
    for (const { to } of this.#answers.splice(0)) this.#fail(to, fault);
    for (const waiting of this.#queue.splice(0)) this.#fail(waiting, fault);
  }

  #expire(): void {
    const { node } = this.#replica;
    const oldest = node.host.clock.now() - LONGEST_WAIT_MS / 2;
    while (this.#queue[0] !== undefined && this.#queue[0].arrivedAt <= oldest) {
      node.host.metrics.count("update_waited_too_long");
      this.#fail(must(this.#queue.shift()), new Fault("Busy", "earlier writes to it have not finished"));
    }
    this.#expiry = undefined;
    this.#replica.advance();
  }

  /** A chunk has one pending version at most, and a condition is judged on committed state. */
  #isFree(next: Request | undefined): next is Request {
    if (next === undefined) return false;
    const { log } = this.#replica;
    // What is pending may not have taken its space yet.
    if (this.#pendingCost > 0 && this.#pendingCost + next.cost > this.#room()) return false;
    const { slot, conditions, changes } = next.request;
    return !(
      log.isPending(slotKey(slot)) ||
      conditions.some(({ key }) => log.isPending(key)) ||
      changes.some((change) =>
        change.kind === "removeRange" ? log.anyPendingIn(change.start, change.end) : log.isPending(change.key),
      )
    );
  }

  /** Makes one update of the requests at the front of the queue. */
  #number(): void {
    const { log, node } = this.#replica;
    const draft = this.#draft();
    const kept: (() => void)[] = [];
    const costBefore = this.#pendingCost;
    const fits = ({ call, cost }: Request): boolean =>
      draft.weight < MAX_UPDATE_TEXT &&
      draft.segments + call.bulk.length <= MAX_BATCH_LENGTH &&
      this.#pendingCost - costBefore + cost <= node.limits.mergedBytes;

    const freePayloads = (): void => {
      for (const release of kept) release();
    };

    let next: Request | undefined;
    do {
      const taken = must(this.#queue.shift());
      const { segments } = draft;
      try {
        this.#take(draft, taken);
      } catch (error) {
        const fault = expectFault(error);
        this.#fail(taken, fault);
        if (fault.code !== "BadChecksum") {
          freePayloads();
          throw fault;
        }
        node.host.metrics.count("update_bad_payload");
      }
      if (draft.segments > segments) kept.push(taken.call.keep());
      next = this.#queue[0];
    } while (this.#isFree(next) && fits(next));

    if (kept.length > 1) node.host.metrics.count("update_merged");
    const update = draft.finish();
    if (update !== undefined) log.append(update, freePayloads);
  }

  #take(draft: Draft, to: Request): void {
    const { metrics } = this.#replica.node.host;
    const { request, call, cost } = to;
    const earlier = recall(draft, request);
    if (earlier === "forgotten") {
      metrics.count("update_forgotten");
      this.#reply(to, undefined);
    } else if (earlier !== "new") {
      metrics.count("update_repeated");
      // The first attempt may be in this very draft.
      if (draft.weight === 0) this.#reply(to, earlier);
      else this.#answerAfter(draft, to, earlier);
    } else {
      // A refusal is recorded too, so it passes down the chain and cannot come from a stale head.
      const outcome = draft.apply(request, call.bulk, cost > this.#room() && !request.fromReserve);
      remember(draft, request, outcome);
      this.#answerAfter(draft, to, outcome);
    }
  }

  #answerAfter({ version }: Draft, to: Request, outcome: Outcome): void {
    this.#pendingCost += to.cost;
    this.#answers.push({ to, outcome, after: version });
  }

  #sweepPage(sweep: { readonly through: Version; start: ByteString }): void {
    const { log, store, node } = this.#replica;
    const page = store.list(sweep.start, END_OF_SLOT_KEYS, node.limits.pageChunks);
    if (page.length < node.limits.pageChunks) this.#sweep = undefined;
    else sweep.start = keyAfter(must(page.at(-1)).key);
    const old = page
      .filter(({ key, version }) => version <= sweep.through && !log.isPending(key))
      .map(({ key }) => key);
    if (old.length === 0) return;
    node.host.metrics.count("retry_table_swept");
    const draft = this.#draft();
    forget(draft, old, sweep.through);
    log.append(must(draft.finish()), () => {});
  }

  #draft(): Draft {
    const { store, engine } = this.#replica;
    return new Draft(store, makeVersion(this.#chain.version, engine.restarts, ++this.#counter));
  }

  #reply(to: Request, outcome: Outcome | undefined): void {
    const { log, node } = this.#replica;
    node.admittedBytes -= to.bytes;
    to.resolve({ outcome, committed: log.committed, memoryMs: node.limits.retryMemoryMs });
  }

  #fail(to: Request, fault: Fault): void {
    this.#replica.node.admittedBytes -= to.bytes;
    to.reject(fault);
  }
}
