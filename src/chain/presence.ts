import type { ByteString } from "../core/bytes.ts";
import type { Timer } from "../core/clock.ts";
import { expectFault } from "../core/errors.ts";
import { heartbeat, heartbeatPause, LEASE_MS, type NodeInfo, type StorageReport } from "../protocol/manager.ts";
import { RpcClient } from "../rpc/client.ts";
import type { ClusterLink } from "./link.ts";
import { ManagerClient } from "./manager-client.ts";

const BOOT_ID_LENGTH = 12;
const FAREWELL_TIMEOUT_MS = 250;

/** A process's heartbeats, and the lease that they earn. They have connections of their own, so nothing delays them. */
export class Presence {
  readonly #link: ClusterLink;
  readonly #info: NodeInfo;
  readonly #report: (() => StorageReport) | undefined;
  readonly #caller: RpcClient;
  readonly #manager: ManagerClient;
  readonly #boot: ByteString;
  #sequence = 0;
  #renouncedAt = 0;
  #leaseEnd = Number.NEGATIVE_INFINITY;
  #next: Timer | undefined;
  #hurried = false;
  #left = false;
  #complaint = "";

  constructor(link: ClusterLink, info: NodeInfo, report?: () => StorageReport) {
    this.#link = link;
    this.#info = info;
    this.#report = report;
    this.#caller = new RpcClient(link.host, link.credentials);
    this.#manager = new ManagerClient(this.#caller, link.manager.addresses);
    this.#boot = link.host.random.bytes(BOOT_ID_LENGTH);
    this.hurry();
  }

  /** While this holds, no chain goes on without this node's targets. */
  get leased(): boolean {
    return !this.#left && this.#link.host.clock.now() < this.#leaseEnd;
  }

  /** Holds no lease until a heartbeat that is sent from now on earns one. */
  renounce(): void {
    this.#leaseEnd = Number.NEGATIVE_INFINITY;
    this.#renouncedAt = this.#sequence;
    this.hurry();
  }

  /** Sends the next heartbeat now, because there is news. */
  hurry(): void {
    if (this.#hurried) return;
    this.#hurried = true;
    this.#link.host.clock.defer(() => {
      this.#hurried = false;
      this.#beat();
    });
  }

  /** Gives up the lease, so that the cluster need not wait for it to run out. */
  async close(): Promise<void> {
    this.#left = true;
    this.#next?.cancel();
    await this.#send(FAREWELL_TIMEOUT_MS);
    this.#caller.close();
  }

  #beat(): void {
    if (this.#left) return;
    this.#next?.cancel();
    this.#next = this.#link.host.clock.after(heartbeatPause(this.#info.role), () => this.#beat());
    void this.#send(LEASE_MS);
  }

  async #send(timeoutMs: number): Promise<void> {
    const { host, routing } = this.#link;
    const sentAt = host.clock.now();
    const request = {
      node: this.#info,
      boot: this.#boot,
      sequence: ++this.#sequence,
      routingVersion: routing.current.version,
      leaving: this.#left,
      storage: this.#report?.(),
    };
    try {
      const reply = await this.#manager.call(heartbeat, request, timeoutMs);
      // The lease does not cover chain versions older than this routing's, so they must go first.
      if (reply.routing !== undefined) routing.accept(reply.routing);
      if (reply.leaseMs > 0 && request.sequence > this.#renouncedAt)
        this.#leaseEnd = Math.max(this.#leaseEnd, sentAt + reply.leaseMs);
      this.#complaint = "";
    } catch (error) {
      const { code, message } = expectFault(error);
      if (code !== this.#complaint && !this.#left) host.log.warn({ cause: message }, "no manager takes heartbeats");
      this.#complaint = code;
    }
  }
}
