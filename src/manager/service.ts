import { Presence } from "../chain/presence.ts";
import { describeService, linkService, type Service, type ServiceOptions } from "../chain/service.ts";
import { every, type Timer } from "../core/clock.ts";
import { expectFault, Fault } from "../core/errors.ts";
import { type Kv, transact } from "../kv/kv.ts";
import {
  abandonChain,
  clusterSpace,
  clusterStatus,
  currentRouting,
  type Heartbeat,
  heartbeat,
  reopenChain,
  WATCH_MS,
  watchRouting,
} from "../protocol/manager.ts";
import type { Routing } from "../protocol/routing.ts";
import type { Identity } from "../rpc/method.ts";
import { RpcServer } from "../rpc/server.ts";
import type { Host } from "../sys/host.ts";
import { abandon, reopen } from "./abandon.ts";
import { Election, RENEW_MS } from "./election.ts";
import type { ClusterPlan } from "./plan.ts";
import { Primary } from "./primary.ts";
import { readRouting, readRoutingVersion } from "./routing-store.ts";
import { spaceOf, statusOf } from "./status.ts";

export interface ManagerOptions extends ServiceOptions {
  /** Shared by all of the cluster's managers. */
  readonly kv: Kv;
  readonly plan: ClusterPlan;
}

export async function startManager(host: Host, options: ManagerOptions): Promise<Service> {
  await transact(host, options.kv, (transaction) => readRoutingVersion(transaction, options.cluster));
  const server = new RpcServer(host, options.secret);
  const manager = new Manager(host, options, server);
  const address = await server.listen(options.address);
  await manager.stand();
  const standing = every(host.clock, RENEW_MS, () => manager.stand());
  const link = linkService(host, options, "manager");
  const presence = new Presence(link, describeService(options, "manager", address));
  return {
    address,
    async close() {
      standing.cancel();
      await presence.close();
      link.close();
      await manager.close();
      await server.close();
    },
  };
}

/** Time to resign, and for every other manager to notice. */
const STAND_BACK_MS = 3 * RENEW_MS;

interface Watcher {
  readonly after: number;
  readonly timer: Timer;
  readonly resolve: (routing: Routing | undefined) => void;
}

/** Stands for election, and answers for the cluster while it is the primary. */
class Manager {
  readonly #host: Host;
  readonly #options: ManagerOptions;
  readonly #election: Election;
  readonly #watchers = new Set<Watcher>();
  #primary: Primary | undefined;
  #standing: Promise<void> | undefined;
  #standingBackUntil = Number.NEGATIVE_INFINITY;
  #closed = false;

  constructor(host: Host, options: ManagerOptions, server: RpcServer) {
    this.#host = host;
    this.#options = options;
    this.#election = new Election(host, options.kv, options.id);
    server.handle(heartbeat, (request, call) => {
      checkSender(request, call.peer);
      const primary = this.#acting();
      const { routing } = primary;
      const leaseMs = primary.hear(request);
      return { leaseMs, routing: request.routingVersion < routing.version ? routing : undefined };
    });
    server.handle(watchRouting, ({ after }) => this.#watch(after));
    server.handle(currentRouting, () => this.#acting().routing);
    server.handle(abandonChain, ({ chain, confirmed }) => abandon(this.#acting(), chain, confirmed));
    server.handle(reopenChain, ({ chain, abandonedAt }) => reopen(this.#acting(), chain, abandonedAt));
    server.handle(clusterSpace, () => {
      const { routing, roster } = this.#acting();
      return spaceOf(routing, roster);
    });
    server.handle(clusterStatus, () => {
      const { routing, roster } = this.#acting();
      return statusOf(options.id, routing, roster);
    });
  }

  stand(): Promise<void> {
    this.#standing = this.#stand().catch((error) => this.#complain(error));
    return this.#standing;
  }

  async close(): Promise<void> {
    this.#closed = true;
    await this.#standing;
    this.#primary?.stop();
    for (const watcher of this.#watchers) this.#answer(watcher, undefined);
    await this.#election.resign().catch((error) => this.#complain(error));
  }

  async #stand(): Promise<void> {
    const host = this.#host;
    const { cluster, kv, plan, managers } = this.#options;
    if (host.clock.now() < this.#standingBackUntil) return this.#election.resign();
    const before = this.#primary?.acting ? this.#primary : undefined;
    const term = await this.#election.stand(before?.term.epoch);
    if (before !== undefined && term?.epoch === before.term.epoch) {
      before.term = term;
      return;
    }
    before?.stop();
    if (term === undefined || this.#closed) return;

    const routing = await transact(host, kv, (transaction) => readRouting(transaction, cluster));
    const onRouting = (next: Routing): void => this.#announce(next);
    const onCutOff = managers.length > 1 ? () => this.#standBack() : undefined;
    this.#primary = new Primary(
      host,
      { cluster, kv, plan, onRouting, onCutOff },
      term,
      routing,
      this.#election.rivalEnd,
    );
    host.metrics.count("manager_elected");
    host.log.info({ epoch: term.epoch, routing: routing.version }, "this manager is the primary");
    this.#announce(routing);
  }

  #standBack(): void {
    const { clock, log, metrics } = this.#host;
    log.warn({}, "no storage node reaches this manager, so it lets another try");
    metrics.count("manager_stood_back");
    this.#standingBackUntil = clock.now() + STAND_BACK_MS;
  }

  #complain(error: unknown): void {
    this.#host.log.warn({ cause: expectFault(error).message }, "cannot take part in the election");
  }

  #acting(): Primary {
    if (this.#primary?.acting) return this.#primary;
    throw new Fault("NotPrimary", `${this.#options.id} is not the primary manager`);
  }

  #watch(after: number): Routing | Promise<Routing | undefined> {
    if (this.#primary?.acting && this.#primary.routing.version > after) return this.#primary.routing;
    return new Promise((resolve) => {
      const timer = this.#host.clock.after(WATCH_MS, () => this.#answer(watcher, undefined));
      const watcher = { after, timer, resolve };
      this.#watchers.add(watcher);
    });
  }

  #announce(routing: Routing): void {
    for (const watcher of this.#watchers) if (routing.version > watcher.after) this.#answer(watcher, routing);
  }

  #answer(watcher: Watcher, routing: Routing | undefined): void {
    this.#watchers.delete(watcher);
    watcher.timer.cancel();
    watcher.resolve(routing);
  }
}

/** A client's key must not be enough to speak for a service. */
function checkSender({ node, storage }: Heartbeat, peer: Identity): void {
  const allowed = node.role === "mount" || (peer.role === node.role && peer.id === node.id);
  if (!allowed || (storage !== undefined && node.role !== "storage")) {
    throw new Fault("Unauthorized", `${peer.role} ${peer.id} may not send heartbeats as ${node.role} ${node.id}`);
  }
}
