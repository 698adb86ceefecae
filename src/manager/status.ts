import type { ClusterStatus, NodeStatus, Space } from "../protocol/manager.ts";
import { DEFAULT_TABLE, type Routing } from "../protocol/routing.ts";
import type { Roster } from "./roster.ts";

export function spaceOf(routing: Routing, roster: Roster): Space {
  const replicas = routing.tables.find(({ id }) => id === DEFAULT_TABLE)?.replicas ?? 1;
  const free = new Map<string, number>();
  let taken = 0;
  for (const disk of roster.all().flatMap(({ storage }) => storage?.disks ?? [])) {
    if (disk.failure !== undefined) continue;
    taken += disk.used;
    free.set(disk.device, Math.min(disk.available, free.get(disk.device) ?? disk.available));
  }
  const used = Math.ceil(taken / replicas);
  const available = Math.floor([...free.values()].reduce((sum, bytes) => sum + bytes, 0) / replicas);
  return { capacity: used + available, used, available };
}

export function statusOf(primary: string, routing: Routing, roster: Roster): ClusterStatus {
  const heard = roster.all().map(({ info, storage }): NodeStatus => {
    return { info, storage, state: roster.isUp(info.role, info.id) ? "up" : "down" };
  });
  const silent = routing.nodes
    .filter(({ role, id }) => roster.get(role, id) === undefined)
    .map(({ id, role, address }): NodeStatus => ({ info: { id, role, address, pid: 0, metrics: "" }, state: "down" }));
  const serves = routing.chains.flatMap((chain) =>
    chain.targets.map(
      (target) => target.state === "serving" && roster.sight(chain, target, routing.version).health === "up-to-date",
    ),
  );
  return {
    healthy: serves.length > 0 && serves.every(Boolean) && routing.chains.every((chain) => !chain.abandonedAt),
    primary,
    routing,
    nodes: [...heard, ...silent],
    space: spaceOf(routing, roster),
  };
}
