/** Asking the manager, as the cluster's operator. */
import { ClusterLink } from "../chain/link.ts";
import type { ClusterConfig } from "../files/cluster-file.ts";
import { type ClusterStatus, clusterStatus, type NodeStatus } from "../protocol/manager.ts";
import { deriveCredentials } from "../rpc/credentials.ts";
import type { Host } from "../sys/host.ts";
import { createHost } from "../sys/system.ts";

const ID_WIDTH = 32;

/** Closes the host afterwards, so that the command can end. */
export async function withHost<T>(action: (host: Host) => Promise<T>): Promise<T> {
  const host = createHost();
  return action(host).finally(() => host.close());
}

export async function asAdmin<T>(
  host: Host,
  { managers, secret }: ClusterConfig,
  action: (link: ClusterLink) => Promise<T>,
): Promise<T> {
  const credentials = deriveCredentials(secret, { role: "admin", id: "command" });
  const link = await ClusterLink.open(host, { managers, credentials });
  return action(link).finally(() => link.close());
}

/** With the nodes in order of their ids. */
export async function readStatus(host: Host, cluster: ClusterConfig): Promise<ClusterStatus> {
  const status = await asAdmin(host, cluster, ({ manager }) => manager.call(clusterStatus, undefined));
  // Shorter first, so that storage-9 comes before storage-10.
  const key = ({ info }: NodeStatus) => `${info.role} ${info.id.padStart(ID_WIDTH)}`;
  return { ...status, nodes: status.nodes.toSorted((a, b) => (key(a) < key(b) ? -1 : 1)) };
}
