import { encodeUtf8 } from "../core/bytes.ts";
import type { Timer } from "../core/clock.ts";
import { expectFault, Fault } from "../core/errors.ts";
import { type Kv, transact } from "../kv/kv.ts";
import { CLOCK_MARGIN, type Heartbeat, isRouted, LEASE_MS } from "../protocol/manager.ts";
import type { Chain, RoutedNode, Routing } from "../protocol/routing.ts";
import type { Host } from "../sys/host.ts";
import { holdsEpoch, type Term } from "./election.ts";
import { type ClusterPlan, firstTable } from "./plan.ts";
import { Roster } from "./roster.ts";
import { writeRouting } from "./routing-store.ts";
import { nextChain } from "./transition.ts";
import { Votes } from "./votes.ts";

const REVIEW_MS = 125;
/** While all is well and no lease is half spent. An idle manager then wakes less often. */
const CALM_REVIEW_MS = 500;
/** A review this far overdue means that heartbeats may be waiting unread. */
const LATE_MS = 475;

export interface PrimaryOptions {
  readonly cluster: string;
  readonly kv: Kv;
  readonly plan: ClusterPlan;
  /** Undefined if there is no other manager. Otherwise, told when this one has stopped because it hears no storage. */
  readonly onCutOff: (() => void) | undefined;
  /** Told of each routing once it is durable. */
  onRouting(routing: Routing): void;
}

/** A manager's work for one term: it grants leases, and changes the routing as they end and targets recover. */
export class Primary {
  readonly roster: Roster;
  term: Term;
  #routing: Routing;
  readonly #host: Host;
  readonly #options: PrimaryOptions;
  readonly #votes: Votes;
  #timer: Timer;
  #pauseMs = REVIEW_MS;
  #reviewedAt: number;
  /** While a routing is being stored: the nodes that it takes out of a chain. A lease must not cross that. */
  #leaving: Set<string> | undefined;
  #stopped = false;

  /** `rivalEnd` is when the last lease from an earlier primary may end, if that is more than a lease away. */
  constructor(host: Host, options: PrimaryOptions, term: Term, routing: Routing, rivalEnd: number) {
    this.#host = host;
    this.#options = options;
    this.term = term;
    this.#routing = routing;
    this.#reviewedAt = host.clock.now();
    this.roster = new Roster(host.clock, Math.max(rivalEnd, this.#reviewedAt + LEASE_MS));
    this.#votes = new Votes(host);
    this.#timer = host.clock.after(REVIEW_MS, () => this.#tick());
  }

  get routing(): Routing {
    return this.#routing;
  }

  /** Once false, it stays so: the next term starts from the KV again. */
  get acting(): boolean {
    if (this.#host.clock.now() >= this.term.end) this.stop();
    return !this.#stopped;
  }

  stop(): void {
    this.#stopped = true;
    this.#timer.cancel();
  }

  /** Returns the length of the lease granted. Waits for neither disk nor KV. */
  hear(heartbeat: Heartbeat): number {
    const { id, role } = heartbeat.node;
    const withheld = role === "storage" && (this.#leaving?.has(id) || this.#votes.isConvicted(id));
    if (withheld) this.#host.metrics.count("manager_lease_withheld");
    if (!this.roster.hear(heartbeat, !withheld)) return 0;
    return Math.min(LEASE_MS * CLOCK_MARGIN, this.term.end - this.#host.clock.now());
  }

  /** An operator's change. Resolves once it is durable. */
  async replaceChain(chain: Chain): Promise<void> {
    if (this.#leaving !== undefined) throw new Fault("Busy", "the manager is storing another change");
    const { version, chains } = this.#routing;
    const next = chains.map((other) => (other.id === chain.id ? chain : other));
    await this.#publish({ ...this.#routing, version: version + 1, chains: next });
    if (this.#routing.version === version) throw new Fault("NotPrimary", "the manager could not store the change");
  }

  #tick(): void {
    if (!this.acting) return;
    this.#review();
    if (this.#stopped) return;
    const { chains } = this.#routing;
    const calm = chains.length > 0 && this.#leaving === undefined && chains.every((chain) => this.#isSettled(chain));
    this.#pauseMs = calm && this.roster.isCalm() ? CALM_REVIEW_MS : REVIEW_MS;
    this.#timer = this.#host.clock.after(this.#pauseMs, () => this.#tick());
  }

  #review(): void {
    const now = this.#host.clock.now();
    if (now - this.#reviewedAt > this.#pauseMs + LATE_MS) {
      this.#host.metrics.count("manager_ran_late");
      this.roster.forgive(this.#reviewedAt);
    }
    this.#reviewedAt = now;
    if (this.#leaving !== undefined) return;

    this.roster.forgetSilentMounts();
    const before = this.#routing;
    const storage = before.nodes.filter(({ role }) => role === "storage");
    const { onCutOff } = this.#options;
    // This manager may be the one that is cut off, and it must not then declare every chain dead.
    if (onCutOff && storage.length > 0 && storage.every(({ id }) => this.roster.isUp("storage", id) === false)) {
      this.stop();
      onCutOff();
      return;
    }
    this.#votes.count(before.chains, this.roster);
    const first = before.tables.length === 0 ? firstTable(this.#options.plan, this.roster) : undefined;
    const next: Routing = {
      version: before.version + 1,
      nodes: this.#nextNodes(),
      chains: first?.chains ?? before.chains.map((chain) => this.#nextChain(chain)),
      tables: first === undefined ? before.tables : [first.table],
    };
    if (differs(before.nodes, next.nodes) || differs(before.chains, next.chains)) void this.#publish(next);
  }

  #nextChain(chain: Chain): Chain {
    if (this.#isSettled(chain)) return chain;
    return nextChain(chain, (target) => this.roster.sight(chain, target, this.#routing.version));
  }

  #isSettled({ targets }: Chain): boolean {
    return targets.every((target) => target.state === "serving" && this.roster.isWell(target));
  }

  #nextNodes(): RoutedNode[] {
    const nodes = new Map(this.#routing.nodes.map((node) => [node.id, node]));
    for (const { info } of this.roster.all()) {
      const { id, role, address } = info;
      if (isRouted(role) && nodes.get(id)?.address !== address) nodes.set(id, { id, role, address, state: "up" });
    }
    // In the order that the KV gives them back, so that one version is always one routing.
    const sorted = [...nodes.values()].sort((a, b) => (encodeUtf8(a.id) < encodeUtf8(b.id) ? -1 : 1));
    return sorted.map((node) => {
      const up = this.roster.isUp(node.role, node.id);
      return up === undefined || up === (node.state === "up") ? node : { ...node, state: up ? "up" : "down" };
    });
  }

  async #publish(next: Routing): Promise<void> {
    const { cluster, kv, onRouting } = this.#options;
    const { log, metrics } = this.#host;
    const before = this.#routing;
    const changed = next.chains.filter((chain, i) => chain !== before.chains[i]);
    this.#leaving = new Set(before.chains.flatMap((chain, i) => departures(chain, next.chains[i])));
    try {
      const stored = await transact(this.#host, kv, async (transaction) => {
        if (!(await holdsEpoch(transaction, this.term.epoch))) return false;
        writeRouting(transaction, cluster, before, next);
        return true;
      });
      if (!stored) {
        metrics.count("manager_fenced");
        this.stop();
        return;
      }
    } catch (error) {
      // It may have been stored all the same, so only the KV knows the routing now.
      log.warn({ cause: expectFault(error).message }, "cannot store the routing");
      metrics.count("manager_publish_failed");
      this.stop();
      return;
    }
    this.#routing = next;
    this.#leaving = undefined;
    log.info({ version: next.version, nodes: describeNodes(before, next), chains: changed.map(describe) }, "routing");
    onRouting(next);
  }
}

function differs<T>(before: readonly T[], next: readonly T[]): boolean {
  return next.some((item, i) => item !== before[i]);
}

/** The nodes that serve in one version of a chain and not in the next. */
function departures(before: Chain, next: Chain | undefined): string[] {
  if (before === next) return [];
  const stays = (node: string) => next?.targets.some((target) => target.node === node && target.state === "serving");
  return before.targets.filter(({ node, state }) => state === "serving" && !stays(node)).map(({ node }) => node);
}

function describe({ id, version, targets }: Chain): string {
  return `${id} v${version}: ${targets.map(({ node, state }) => `${node} ${state}`).join(", ")}`;
}

function describeNodes(before: Routing, next: Routing): string[] {
  return next.nodes.filter((node) => !before.nodes.includes(node)).map(({ id, state }) => `${id} ${state}`);
}
