import {
  bool,
  byteString,
  f64,
  list,
  nothing,
  oneOf,
  optional,
  struct,
  text,
  u32,
  u53,
  type Value,
} from "../core/layout.ts";
import { method, ROLES } from "../rpc/method.ts";
import { NODE_ROLES, type NodeRole, Routing } from "./routing.ts";

export const LEASE_MS = 2000;
export const HEARTBEAT_MS = 250;
/** The holder of a lease or a term uses only this share of it, so clocks may differ in rate by 5%. */
export const CLOCK_MARGIN = 0.95;
/** How long the manager holds a `watchRouting` call when nothing changes. */
export const WATCH_MS = 10_000;

/** Whether clients find nodes of this role through the routing. */
export function isRouted(role: NodeRole): boolean {
  return role === "storage" || role === "meta";
}

/** Only `catena status` cares whether the other roles are up, so they beat less often. */
export function heartbeatPause(role: NodeRole): number {
  return isRouted(role) ? HEARTBEAT_MS : 4 * HEARTBEAT_MS;
}

/** What a target knows of itself: complete, alive but not known to be complete, or out of service. */
export const LOCAL_STATES = ["up-to-date", "online", "offline"] as const;
export type LocalState = (typeof LOCAL_STATES)[number];

/** What a process says of itself, for routing and for `catena status`. */
export const NodeInfo = struct({
  id: text,
  role: oneOf(NODE_ROLES),
  /** Empty if it takes no calls. */
  address: text,
  pid: u32,
  /** The URL of its metrics. */
  metrics: text,
  /** A storage node's first disk, or a mount's mount point. */
  dir: optional(text),
  /** Something that an operator should know, for as long as it lasts. */
  warning: optional(text),
});
export type NodeInfo = Value<typeof NodeInfo>;

export const DiskReport = struct({
  path: text,
  /** Empty if the disk could not be opened. */
  incarnation: byteString,
  /** Equal for disks that share free space, so that it is counted once. */
  device: text,
  capacity: u53,
  used: u53,
  available: u53,
  failure: optional(text),
});
export type DiskReport = Value<typeof DiskReport>;

export const SyncProgress = struct({
  checkedChunks: u53,
  copiedChunks: u53,
  copiedBytes: u53,
  /** Why its last step failed, until one succeeds. */
  obstacle: optional(text),
});
export type SyncProgress = Value<typeof SyncProgress>;

export const TargetReport = struct({
  chain: u32,
  chainVersion: u32,
  state: oneOf(LOCAL_STATES),
  /** It has found that it lost updates which it once had. */
  lacking: bool,
  sync: optional(SyncProgress),
});
export type TargetReport = Value<typeof TargetReport>;

export const StorageReport = struct({
  disks: list(DiskReport),
  /** Leaves out the targets that are serving and well, which is nearly always all of them. */
  targets: list(TargetReport),
  /** Votes: the siblings that this node cannot reach. */
  suspects: list(text),
});
export type StorageReport = Value<typeof StorageReport>;

export const Heartbeat = struct({
  node: NodeInfo,
  /** Random for each run of the process. */
  boot: byteString,
  sequence: u53,
  routingVersion: u53,
  /** The node has stopped, and gives up its lease. */
  leaving: bool,
  storage: optional(StorageReport),
});
export type Heartbeat = Value<typeof Heartbeat>;

export const heartbeat = method({
  id: 0x100,
  name: "heartbeat",
  roles: ROLES,
  request: Heartbeat,
  response: struct({
    /** Counted from when the heartbeat was sent. Zero if withheld. */
    leaseMs: f64,
    /** Present if the node's is older. The lease covers this routing's chain versions, and no earlier ones. */
    routing: optional(Routing),
  }),
});

/** Answers once there is a routing newer than `after`, or with nothing after `WATCH_MS`. */
export const watchRouting = method({
  id: 0x101,
  name: "watchRouting",
  roles: ROLES,
  request: struct({ after: u53 }),
  response: optional(Routing),
});

/** In bytes of file data, that is, after replication. */
export const Space = struct({ capacity: u53, used: u53, available: u53 });
export type Space = Value<typeof Space>;

export const clusterSpace = method({
  id: 0x102,
  name: "clusterSpace",
  roles: ROLES,
  request: nothing,
  response: Space,
});

export const NodeStatus = struct({
  info: NodeInfo,
  state: oneOf(["up", "down"]),
  storage: optional(StorageReport),
});
export type NodeStatus = Value<typeof NodeStatus>;

export const ClusterStatus = struct({
  /** There are chains, and every target is serving. */
  healthy: bool,
  /** The id of the manager that answered. */
  primary: text,
  routing: Routing,
  /** Every process heard from, managers and mounts too. */
  nodes: list(NodeStatus),
  space: Space,
});
export type ClusterStatus = Value<typeof ClusterStatus>;

export const clusterStatus = method({
  id: 0x103,
  name: "clusterStatus",
  roles: ROLES,
  request: nothing,
  response: ClusterStatus,
});

/** Unlike `watchRouting`, this fails at once on a manager that is not the primary. */
export const currentRouting = method({
  id: 0x104,
  name: "currentRouting",
  roles: ROLES,
  request: nothing,
  response: Routing,
});

/**
 * For a chain that waits for copies which will never come back. It goes on from an heir, which loses no acknowledged
 * write, and otherwise with no data: the caller must then mark what was lost, and call `reopenChain`.
 * Without `confirmed`, this only says which it would be. With it, it fails unless that is still so.
 */
export const abandonChain = method({
  id: 0x105,
  name: "abandonChain",
  roles: ["admin"],
  request: struct({ chain: u32, confirmed: optional(struct({ heir: optional(text) })) }),
  /** `absentHeirs` would lose nothing either, if they came back. */
  response: struct({ heir: optional(text), absentHeirs: list(text) }),
});

export const reopenChain = method({
  id: 0x106,
  name: "reopenChain",
  roles: ["admin"],
  request: struct({ chain: u32, abandonedAt: u32 }),
  response: nothing,
});
