import { bool, byteString, list, oneOf, optional, struct, text, u32, u53, type Value } from "../core/layout.ts";

/** In the order that a chain lists its targets. */
export const TARGET_STATES = ["serving", "lastsrv", "syncing", "waiting", "offline"] as const;
export type TargetState = (typeof TARGET_STATES)[number];

export const NODE_ROLES = ["manager", "meta", "storage", "s3", "mount"] as const;
export type NodeRole = (typeof NODE_ROLES)[number];

/** One replica of a chain. A node holds at most one target of each chain. */
export const Target = struct({
  node: text,
  /** The disk's place in its node's list. */
  disk: u32,
  /** The formatting of the disk that this state speaks of. */
  incarnation: byteString,
  state: oneOf(TARGET_STATES),
  /** The chain has acknowledged no write since this target stopped serving, because too few others did. */
  heir: bool,
});
export type Target = Value<typeof Target>;

/** A write is acknowledged only while this many targets serve, unless the chain has fewer. */
export const SAFE_COPIES = 2;

/** Targets run from head to tail. Any change raises the version. */
export const Chain = struct({
  id: u32,
  version: u32,
  targets: list(Target),
  /** The version at which an operator last made one target the start of a new history, or 0. */
  foundedAt: u32,
  /** The version at which its data was given up. Until that is cleared, it takes only an administrator's updates. */
  abandonedAt: optional(u32),
});
export type Chain = Value<typeof Chain>;

/** A fixed list of chain ids. Layouts point into it, so it never changes. */
export const ChainTable = struct({ id: u32, replicas: u32, chains: list(u32) });
export type ChainTable = Value<typeof ChainTable>;

/** Where new files go unless their directory says otherwise. */
export const DEFAULT_TABLE = 1;

export const RoutedNode = struct({
  id: text,
  role: oneOf(NODE_ROLES),
  address: text,
  state: oneOf(["up", "down"]),
});
export type RoutedNode = Value<typeof RoutedNode>;

/** All that a client needs to find data. A later routing has a higher version. */
export const Routing = struct({
  version: u53,
  /** The metadata and storage services. */
  nodes: list(RoutedNode),
  chains: list(Chain),
  tables: list(ChainTable),
});
export type Routing = Value<typeof Routing>;

/** What one storage disk remembers of the routing. */
export interface DiskMemory extends Pick<Target, "node" | "disk" | "incarnation"> {
  readonly cluster: string;
  /** What its node was given to keep. */
  readonly setup: string;
  /** The storage nodes. */
  readonly nodes: readonly Pick<RoutedNode, "id" | "address">[];
  readonly tables: readonly ChainTable[];
  /** Of every target of every chain. */
  readonly places: readonly { readonly chain: number; readonly node: string; readonly disk: number }[];
  /** Its own targets: the last version of its chain that each saw, and whether it has all that its log gave it. */
  readonly targets: readonly { readonly chain: Chain; readonly whole: boolean }[];
}

/** Told why a rebuild may lose more than the last moments. It throws unless the operator accepts that. */
export type Doubt = (reason: string) => void;
