import type { ByteString } from "../core/bytes.ts";
import type { Clock } from "../core/clock.ts";
import {
  HEARTBEAT_MS,
  type Heartbeat,
  heartbeatPause,
  isRouted,
  LEASE_MS,
  type NodeInfo,
  type StorageReport,
  type TargetReport,
} from "../protocol/manager.ts";
import type { Chain, NodeRole, Target } from "../protocol/routing.ts";
import type { Sighting } from "./transition.ts";

/** How long `catena status` goes on listing a mount that fell silent. */
const FORGET_MOUNT_MS = 60_000;

/** The latest word from one process. */
export interface Attendant {
  readonly info: NodeInfo;
  readonly boot: ByteString;
  readonly sequence: number;
  readonly routingVersion: number;
  readonly storage: StorageReport | undefined;
  readonly targets: ReadonlyMap<number, TargetReport>;
  readonly heardAt: number;
  leaseEnd: number;
  /** Until then, another run of this node may hold a lease. */
  readonly formerLeaseEnd: number;
}

/** Who has sent heartbeats to this primary, and how long their leases may last. Kept in memory only. */
export class Roster {
  readonly #clock: Clock;
  readonly #attendants = new Map<string, Attendant>();
  /** Until then, any node may hold a lease from an earlier primary. */
  #graceEnd: number;

  constructor(clock: Clock, graceEnd: number) {
    this.#clock = clock;
    this.#graceEnd = graceEnd;
  }

  all(): Attendant[] {
    return [...this.#attendants.values()];
  }

  get(role: NodeRole, id: string): Attendant | undefined {
    return this.#attendants.get(keyOf(role, id));
  }

  /** Records a heartbeat, and says whether it earned a lease. */
  hear({ node, boot, sequence, routingVersion, leaving, storage }: Heartbeat, renew: boolean): boolean {
    const now = this.#clock.now();
    const before = this.get(node.role, node.id);
    const sameRun = before?.boot === boot;
    if (sameRun && sequence <= before.sequence) return false;
    const earlier = before === undefined ? this.#graceEnd : lastLeaseEnd(before);
    const held = sameRun ? before.leaseEnd : earlier;
    this.#attendants.set(keyOf(node.role, node.id), {
      info: node,
      boot,
      sequence,
      routingVersion,
      storage,
      targets: new Map(storage?.targets.map((report) => [report.chain, report])),
      heardAt: now,
      leaseEnd: leaving ? Math.min(held, now) : renew ? now + silenceLimit(node.role) : held,
      formerLeaseEnd: sameRun ? before.formerLeaseEnd : earlier,
    });
    if (leaving && node.role === "mount") this.#attendants.delete(keyOf(node.role, node.id));
    return renew && !leaving;
  }

  /** The manager's own loop stalled after `since`, so silence in that time proves nothing. */
  forgive(since: number): void {
    const end = this.#clock.now() + LEASE_MS;
    if (this.#graceEnd > since) this.#graceEnd = Math.max(this.#graceEnd, end);
    for (const node of this.#attendants.values()) {
      if (node.leaseEnd > since) node.leaseEnd = Math.max(node.leaseEnd, end);
    }
  }

  forgetSilentMounts(): void {
    const before = this.#clock.now() - FORGET_MOUNT_MS;
    for (const [key, { info, heardAt }] of this.#attendants) {
      if (info.role === "mount" && heardAt < before) this.#attendants.delete(key);
    }
  }

  /** Undefined while it is too early to tell. */
  isUp(role: NodeRole, id: string): boolean | undefined {
    const now = this.#clock.now();
    const node = this.get(role, id);
    if (node !== undefined) return now < node.leaseEnd;
    return now < this.#graceEnd ? undefined : false;
  }

  /** No service is accused, or has missed heartbeats for half a lease. */
  isCalm(): boolean {
    const soon = this.#clock.now() + LEASE_MS / 2;
    return this.all().every(
      ({ info, leaseEnd, storage }) => !isRouted(info.role) || (leaseEnd > soon && !storage?.suspects.length),
    );
  }

  accuses(accuser: string, accused: string): boolean {
    return this.get("storage", accuser)?.storage?.suspects.includes(accused) ?? false;
  }

  /** A quick way to know that `sight` would not find a serving target gone. */
  isWell({ node: id, disk, incarnation }: Target): boolean {
    const node = this.get("storage", id);
    const report = node?.storage?.disks[disk];
    if (node === undefined || report?.incarnation !== incarnation || report.failure !== undefined) return false;
    return node.targets.size === 0 && this.#clock.now() < node.leaseEnd;
  }

  sight(chain: Chain, target: Target, routingVersion: number): Sighting {
    const now = this.#clock.now();
    const goneAfter = (since: number): Sighting => (now < since ? { health: "unheard" } : { health: "gone", since });
    const node = this.get("storage", target.node);
    if (node === undefined) return goneAfter(this.#graceEnd);
    if (now >= node.leaseEnd) return goneAfter(lastLeaseEnd(node));

    // This run of the node has stopped serving the target before it says so. Only another run could still be.
    const disk = node.storage?.disks[target.disk];
    const report = node.targets.get(chain.id);
    if (disk === undefined || disk.failure !== undefined || report?.state === "offline") {
      return goneAfter(node.formerLeaseEnd);
    }
    const { incarnation } = disk;
    const needsItsData = target.state !== "waiting" && target.state !== "offline";
    if (needsItsData && incarnation !== target.incarnation) return goneAfter(node.formerLeaseEnd);

    // A target that serves and is well goes unmentioned, which means nothing from a node with an older routing.
    const current =
      report === undefined
        ? target.state === "serving" && node.routingVersion === routingVersion
        : report.chainVersion === chain.version;
    if (!current) return { health: "unheard" };
    const cutOff = chain.targets.some(
      ({ node: other, state }) =>
        state === "serving" && (this.accuses(other, target.node) || this.accuses(target.node, other)),
    );
    return { health: report?.state ?? "up-to-date", heardAt: node.heardAt, incarnation, cutOff };
  }
}

function keyOf(role: NodeRole, id: string): string {
  return `${role} ${id}`;
}

function lastLeaseEnd(node: Attendant): number {
  return Math.max(node.leaseEnd, node.formerLeaseEnd);
}

function silenceLimit(role: NodeRole): number {
  return (LEASE_MS * heartbeatPause(role)) / HEARTBEAT_MS;
}
