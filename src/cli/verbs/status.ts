import type { ByteString } from "../../core/bytes.ts";
import { statusPageUrl } from "../../dashboard/address.ts";
import { describeStatus, syncProgress } from "../../dashboard/report.ts";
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
  say(`Space: ${space}`);
  const dashboard = dashboardOf(status, cluster.secret);
  if (dashboard !== undefined) say(`Status page: ${dashboard}`);
  for (const { header, rows } of tables) {
    say();
    sayColumns([header, ...rows]);
  }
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
