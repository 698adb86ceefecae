import type { Timer } from "../core/clock.ts";
import { expectFault, Fault, isFault } from "../core/errors.ts";
import { Backoff, DEFAULT_PATIENCE_MS } from "../core/retry.ts";
import { currentRouting, HEARTBEAT_MS, WATCH_MS, watchRouting } from "../protocol/manager.ts";
import { RpcClient } from "../rpc/client.ts";
import type { Caller, Credentials } from "../rpc/method.ts";
import type { Host } from "../sys/host.ts";
import type { Address } from "../sys/network.ts";
import { ChainClient } from "./client.ts";
import type { Chains } from "./contract.ts";
import { ManagerClient } from "./manager-client.ts";
import { RoutingView } from "./routing-view.ts";

/** Long enough for a manager to restart, and short enough for a person who forgot to start one. */
const NO_MANAGER_MS = 1000;
/** Longer than an election. */
const NO_PRIMARY_MS = 10_000;
const WATCH_TIMEOUT_MS = WATCH_MS + 2000;

export interface LinkOptions {
  readonly managers: readonly Address[];
  readonly credentials: Credentials;
  /** How long a request is retried before it fails with `Unavailable`. */
  readonly patienceMs?: number;
}

/** One process's way into a cluster: its connections, a routing that stays fresh, and the chains. */
export class ClusterLink {
  readonly host: Host;
  readonly credentials: Credentials;
  readonly patienceMs: number;
  /** Its calls to a node fail with `Unreachable` as soon as a new routing has that node down. */
  readonly caller: Caller;
  readonly manager: ManagerClient;
  readonly routing = new RoutingView();
  readonly chains: Chains;
  /** Updates have connections of their own, so that no read waits behind a payload or a stalled chain. */
  readonly writes: Caller;
  readonly #pauses = new Map<Address, Timer>();
  #closed = false;

  /** Does not wait for a manager, so the routing starts empty. */
  constructor(host: Host, { managers, credentials, patienceMs = DEFAULT_PATIENCE_MS }: LinkOptions) {
    this.host = host;
    this.credentials = credentials;
    this.patienceMs = patienceMs;
    this.caller = new RpcClient(host, credentials);
    this.manager = new ManagerClient(this.caller, managers);
    this.writes = new RpcClient(host, credentials);
    this.chains = this.chainsWith(patienceMs);
    this.routing.onNodeDown(({ address }) => {
      this.caller.disconnect(address);
      this.writes.disconnect(address);
    });
    for (const address of managers) void this.#watch(address);
  }

  /** Resolves once it has the routing. Fails soon with `Unavailable` if no manager is there, or with its refusal. */
  static async open(host: Host, options: LinkOptions): Promise<ClusterLink> {
    const link = new ClusterLink(host, options);
    try {
      await link.#fetchRouting();
      return link;
    } catch (error) {
      link.close();
      throw error;
    }
  }

  /** The chains, for callers that should give up sooner or later than the rest. */
  chainsWith(patienceMs: number): Chains {
    return new ChainClient(this.host, { reads: this.caller, writes: this.writes }, this.routing, patienceMs);
  }

  close(): void {
    this.#closed = true;
    for (const pause of this.#pauses.values()) pause.cancel();
    this.caller.close();
    this.writes.close();
  }

  async #fetchRouting(): Promise<void> {
    const { clock } = this.host;
    const began = clock.now();
    const backoff = new Backoff(clock, NO_PRIMARY_MS);
    for (;;) {
      try {
        this.routing.accept(await this.manager.call(currentRouting, undefined));
        return;
      } catch (error) {
        if ((isFault(error, "Unreachable") || isFault(error, "Timeout")) && clock.now() - began >= NO_MANAGER_MS) {
          const where = this.manager.addresses.join(", ");
          throw new Fault("Unavailable", `no manager answers at ${where}; start the cluster with "catena up"`);
        }
        await backoff.after(error, "the cluster's manager");
      }
    }
  }

  /** Every manager is watched. One that is not the primary holds the call until it is. */
  async #watch(address: Address): Promise<void> {
    while (!this.#closed) {
      try {
        const request = { after: this.routing.current.version };
        const routing = await this.caller.call(address, watchRouting, request, { timeoutMs: WATCH_TIMEOUT_MS });
        if (routing !== undefined) this.routing.accept(routing);
      } catch (error) {
        if (expectFault(error).code === "Timeout") this.caller.disconnect(address);
        if (this.#closed) return;
        this.#pauses.set(
          address,
          this.host.clock.after(HEARTBEAT_MS, () => this.#watch(address)),
        );
        return;
      }
    }
  }
}
