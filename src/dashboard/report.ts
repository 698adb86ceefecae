/** A cluster's status as people read it. `catena status` and the status page show the same words and tables. */
import { KiB } from "../core/bytes.ts";
import type { ClusterStatus, NodeStatus, SyncProgress } from "../protocol/manager.ts";
import type { Chain } from "../protocol/routing.ts";

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
const MAX_CHAINS_SHOWN = 20;

export interface Table {
  readonly header: readonly string[];
  readonly rows: readonly (readonly string[])[];
}

export interface Report {
  readonly verdict: string;
  readonly space: string;
  readonly tables: readonly Table[];
}

export function formatBytes(bytes: number): string {
  let unit = 0;
  while (unit < UNITS.length - 1 && bytes >= KiB ** (unit + 1)) unit++;
  return `${(bytes / KiB ** unit).toFixed(unit === 0 ? 0 : 1)} ${UNITS[unit]}`;
}

export function plural(count: number, noun: string): string {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}

export function servingCount(chain: Chain): number {
  return chain.targets.filter((target) => target.state === "serving").length;
}

/** How far the resync of `node`'s target in `chain` has come, if one is under way. */
export function syncProgress(status: ClusterStatus, chain: number, node: string): SyncProgress | undefined {
  const reports = status.nodes.find(({ info }) => info.id === node)?.storage?.targets;
  return reports?.find((report) => report.chain === chain)?.sync;
}

export function describeStatus(status: ClusterStatus): Report {
  const { used, available } = status.space;
  const ailing = status.routing.chains.filter((chain) => servingCount(chain) < chain.targets.length);
  ailing.sort((a, b) => servingCount(a) - servingCount(b));
  const tables: Table[] = [
    { header: ["Node", "Role", "State", "PID", "Address"], rows: status.nodes.map(nodeRow) },
    { header: ["Disk", "Node", "Used", "Free", "State"], rows: status.nodes.flatMap(diskRows) },
    { header: ["Chain", "Version", "Targets, head first"], rows: chainRows(status, ailing) },
  ];
  return {
    verdict: verdict(status, ailing),
    space: `${formatBytes(used)} used, ${formatBytes(available)} free, after replication`,
    tables: tables.filter((table) => table.rows.length > 0),
  };
}

function verdict({ healthy, routing, nodes }: ClusterStatus, ailing: readonly Chain[]): string {
  if (routing.chains.length === 0) return "Starting: the storage nodes have not all joined yet";
  const chains = plural(routing.chains.length, "chain");
  const lost = ailing.filter((chain) => servingCount(chain) === 0).length;
  if (lost > 0) return `Unavailable: no target is serving in ${lost} of ${chains}`;
  if (!nodes.some(({ info, state }) => info.role === "meta" && state === "up")) {
    return "Unavailable: no metadata service is up";
  }
  if (ailing.length > 0) return `Degraded: a target is not serving in ${ailing.length} of ${chains}`;
  if (!healthy) return "Degraded: a node has stopped answering, or has only just started";
  const warned = nodes.find(({ info, state }) => state === "up" && info.warning !== undefined);
  if (warned !== undefined) return `Degraded: ${warned.info.warning}`;
  return `Healthy: every target of ${chains} is serving`;
}

function nodeRow({ info, state }: NodeStatus): string[] {
  return [info.id, info.role, state, state === "up" ? String(info.pid) : "-", info.address || (info.dir ?? "")];
}

function diskRows({ info, state, storage }: NodeStatus): string[][] {
  return (storage?.disks ?? []).map(({ path, used, available, failure }) => {
    const health = failure === undefined ? state : `failed: ${failure}`;
    return [path, info.id, formatBytes(used), formatBytes(available), health];
  });
}

function chainRows(status: ClusterStatus, ailing: readonly Chain[]): string[][] {
  const rows = ailing.slice(0, MAX_CHAINS_SHOWN).map(({ id, version, targets }) => {
    const described = targets.map(({ node, state }) => {
      const sync = syncProgress(status, id, node);
      const progress =
        sync && ` (${plural(sync.checkedChunks, "chunk")} checked, ${formatBytes(sync.copiedBytes)} copied)`;
      return `${node} ${state}${progress ?? ""}${sync?.obstacle ? `, but ${sync.obstacle}` : ""}`;
    });
    return [String(id), String(version), described.join(", ")];
  });
  if (ailing.length > rows.length) rows.push(["...", "", `and ${ailing.length - rows.length} more`]);
  return rows;
}
