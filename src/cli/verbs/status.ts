import type { ByteString } from "../../core/bytes.ts";
import { statusPageUrl } from "../../dashboard/address.ts";
import { describeStatus, servingCount, syncProgress } from "../../dashboard/report.ts";
import { readClusterFile } from "../../files/cluster-file.ts";
import type { ClusterStatus } from "../../protocol/manager.ts";
import { readStatus, withHost } from "../admin.ts";
import { emit, say, sayColumns } from "../terminal.ts";

export async function run(flags: { cluster?: string; json?: boolean }): Promise<void> {
  const cluster = await readClusterFile(flags.cluster);
  const status = await withHost((host) => readStatus(host, cluster));
  if (flags.json) return emit(`${JSON.stringify(toJson(status, cluster.secret), undefined, 2)}\n`);

  const { verdict, space, tables } = describeStatus(status);
  say(verdict);
  const warnings = status.nodes.flatMap(({ info, state }) => (state === "up" && info.warning) || []);
  for (const warning of new Set(warnings)) if (!verdict.endsWith(warning)) say(`Also, ${warning}`);
  say(`Space: ${space}`);
  const dashboard = dashboardOf(status, cluster.secret);
  if (dashboard !== undefined) say(`Status page: ${dashboard}`);
  for (const { header, rows } of tables) {
    say();
    sayColumns([header, ...rows]);
  }
  for (const hint of hints(status)) {
    say();
    say(hint);
  }
}

function hints({ routing: { chains } }: ClusterStatus): string[] {
  const unfinished = chains
    .filter(({ abandonedAt }) => abandonedAt !== undefined)
    .map(
      ({ id }) => `Chain ${id} serves no one until "catena chain abandon ${id}" finishes. If it stopped, run it again.`,
    );
  if (chains.every((chain) => servingCount(chain) > 0)) return unfinished;
  const lost = 'Start the nodes that are "lastsrv". If their disks are gone for good, see "catena chain abandon ID".';
  return [lost, ...unfinished];
}

/** Undefined in the moment between a manager's election and its first heartbeat. */
function dashboardOf({ nodes, primary }: ClusterStatus, secret: ByteString): string | undefined {
  const manager = nodes.find(({ info }) => info.id === primary);
  return manager && statusPageUrl(manager.info.metrics, secret);
}

function toJson(status: ClusterStatus, secret: ByteString): object {
  return {
    healthy: status.healthy,
    dashboard: dashboardOf(status, secret),
    primary: status.primary,
    space: status.space,
    nodes: status.nodes.map(({ info, state, storage }) => ({
      ...info,
      state,
      disks: storage?.disks.map(({ incarnation: _, device: __, ...disk }) => disk),
    })),
    chains: status.routing.chains.map(({ id, version, targets }) => ({
      id,
      version,
      targets: targets.map(({ node, disk, state }) => ({ node, disk, state, sync: syncProgress(status, id, node) })),
    })),
  };
}
