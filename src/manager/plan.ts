import { DEFAULT_CHAINS_PER_DISK, placeChains } from "../placement/chain-table.ts";
import { type Chain, type ChainTable, DEFAULT_TABLE, type Target } from "../protocol/routing.ts";
import type { Roster } from "./roster.ts";

/** What a new cluster is to be. It matters only until the first chain table exists. */
export interface ClusterPlan {
  readonly storageNodes: number;
  readonly replicas: number;
  readonly chainsPerDisk?: number;
}

/** The first table and its chains, once every planned storage node has shown its disks. */
export function firstTable(plan: ClusterPlan, roster: Roster): { table: ChainTable; chains: Chain[] } | undefined {
  const { storageNodes, replicas, chainsPerDisk = DEFAULT_CHAINS_PER_DISK } = plan;
  const disks = roster
    .all()
    .filter(({ info }) => roster.isUp(info.role, info.id))
    .sort((a, b) => (a.info.id < b.info.id ? -1 : 1))
    .flatMap(({ info, storage }) =>
      (storage?.disks ?? []).flatMap(({ incarnation, failure }, disk): Target[] =>
        failure === undefined ? [{ node: info.id, disk, incarnation, state: "serving", heir: false }] : [],
      ),
    );
  if (new Set(disks.map(({ node }) => node)).size < Math.max(storageNodes, replicas)) return undefined;
  const placed = placeChains(disks, replicas, chainsPerDisk * disks.length);
  const chains = placed.map((targets, i) => ({ id: i + 1, version: 1, targets, foundedAt: 0 }));
  return { table: { id: DEFAULT_TABLE, replicas, chains: chains.map(({ id }) => id) }, chains };
}
