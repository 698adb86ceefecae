import type { ClusterLink } from "../chain/link.ts";
import type { ByteString } from "../core/bytes.ts";
import { Fault, isFault, isRetryable, must } from "../core/errors.ts";
import { DEFAULT_PATIENCE_MS, retry } from "../core/retry.ts";
import { rendezvous } from "../placement/rendezvous.ts";
import { type RequestId, renew, SESSION_ID_LENGTH } from "../protocol/meta.ts";
import type { RoutedNode } from "../protocol/routing.ts";
import type { Method } from "../rpc/method.ts";

/** For the first attempt, so that a service cut off from this client alone is left in time. Then it doubles. */
const FIRST_TIMEOUT_MS = 2500;
const LONGEST_TIMEOUT_MS = 10_000;
/** After this long, drift could matter, and the service's clock is read again. */
const CLOCK_READING_MS = 600_000;
/** How long the files of a service that failed this client go to others. */
const SHUN_MS = 30_000;
/** For this long a stray copy of a change may still take effect. Then the service refuses it as too old. */
export const DOUBT_MS = 4 * DEFAULT_PATIENCE_MS;

/**
 * Calls whichever metadata service answers. It stays with one until that fails. A call with a `home`, which is an
 * inode, goes to the service that all clients pick for that file, so that their updates meet in one process.
 */
export class MetaClient {
  readonly session: ByteString;
  readonly #link: ClusterLink;
  #service: RoutedNode | undefined;
  /** By service, when it last failed a call. */
  readonly #failedAt = new Map<string, number>();
  #sequence = 0;
  #clockReadAt = Number.NEGATIVE_INFINITY;
  #clockReading = 0;
  #readingClock: Promise<void> | undefined;
  #closed = false;

  constructor(link: ClusterLink) {
    this.#link = link;
    this.session = link.host.random.bytes(SESSION_ID_LENGTH);
  }

  /** For a request that is safe to repeat. */
  call<Request, Response>(method: Method<Request, Response>, request: Request, home?: number): Promise<Response> {
    const { host, caller, patienceMs } = this.#link;
    let timeoutMs = FIRST_TIMEOUT_MS;
    return retry(host.clock, patienceMs, "the metadata service", async () => {
      if (this.#closed) throw closedClient();
      const service = home === undefined ? this.#choose() : this.#homeOf(home);
      try {
        return await caller.call(service.address, method, request, { timeoutMs });
      } catch (error) {
        if (isFault(error, "Timeout")) timeoutMs = Math.min(2 * timeoutMs, LONGEST_TIMEOUT_MS);
        if (isRetryable(error)) this.#leave(service);
        throw error;
      }
    });
  }

  /** Adds a request id, which every attempt carries, so that the change takes effect once. */
  mutate<Request extends { readonly id: RequestId }, Response>(
    method: Method<Request, Response>,
    request: Omit<Request, "id">,
    home?: number,
  ): Promise<Response> {
    return this.callOnce(method, (id) => ({ ...request, id }) as Request, home);
  }

  /** As `mutate`, for a request that keeps its id elsewhere. */
  async callOnce<Request, Response>(
    method: Method<Request, Response>,
    request: (id: RequestId) => Request,
    home?: number,
  ): Promise<Response> {
    const { clock } = this.#link.host;
    if (clock.now() - this.#clockReadAt > CLOCK_READING_MS) {
      this.#readingClock ??= this.renew(false).finally(() => {
        this.#readingClock = undefined;
      });
      await this.#readingClock;
    }
    const issuedAt = Math.floor(this.#clockReading + clock.now() - this.#clockReadAt);
    try {
      return await this.call(method, request({ session: this.session, sequence: ++this.#sequence, issuedAt }), home);
    } catch (error) {
      // The service's clock may have been set.
      if (isFault(error, "OutcomeUnknown")) this.#clockReadAt = Number.NEGATIVE_INFINITY;
      throw error;
    }
  }

  /** Reads the service's clock, and keeps the session's handles alive if it has any. */
  async renew(hasHandles: boolean): Promise<void> {
    const { now } = await this.call(renew, { session: hasHandles ? this.session : undefined });
    this.#clockReading = now;
    this.#clockReadAt = this.#link.host.clock.now();
  }

  /** Ends all retrying. */
  close(): void {
    this.#closed = true;
  }

  #choose(): RoutedNode {
    const { routing, host } = this.#link;
    const known = this.#service;
    if (known !== undefined && known.state === "up" && routing.node(known.id) === known) return known;
    const services = this.#candidates();
    if (services.length === 0) throw new Fault("NotServing", 'none has joined the cluster; start one with "catena up"');
    this.#service = services.find(({ id }) => id === known?.id) ?? must(services[host.random.below(services.length)]);
    return this.#service;
  }

  #homeOf(inode: number): RoutedNode {
    const since = this.#link.host.clock.now() - SHUN_MS;
    const trusted = this.#candidates().filter(({ id }) => (this.#failedAt.get(id) ?? since) <= since);
    return trusted.length > 0 ? rendezvous(inode, trusted) : this.#choose();
  }

  #leave(service: RoutedNode): void {
    this.#failedAt.set(service.id, this.#link.host.clock.now());
    if (this.#service !== service) return;
    const services = this.#candidates();
    this.#service = services[(services.findIndex(({ id }) => id === service.id) + 1) % services.length];
    this.#link.host.metrics.count("meta_failover");
  }

  /** If all are marked down, the routing may be the stale one: its manager may be down too. */
  #candidates(): RoutedNode[] {
    const all = this.#link.routing.current.nodes.filter(({ role }) => role === "meta");
    const up = all.filter(({ state }) => state === "up");
    return up.length > 0 ? up : all;
  }
}

/** Whether a change that failed in this way may have been made, or may yet be. */
export function isInDoubt(error: unknown): boolean {
  return isFault(error, "Unavailable") || isFault(error, "OutcomeUnknown");
}

export function closedClient(): Fault {
  return new Fault("Closed", "this connection to the cluster has been closed");
}
