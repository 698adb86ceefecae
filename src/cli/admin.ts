/** Asking the manager, as the cluster's operator. */
import { ClusterLink } from "../chain/link.ts";
import type { ClusterConfig } from "../files/cluster-file.ts";
import { type ClusterStatus, clusterStatus } from "../protocol/manager.ts";
import { deriveCredentials } from "../rpc/credentials.ts";
import type { Host } from "../sys/host.ts";
import { createHost } from "../sys/system.ts";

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

export function readStatus(host: Host, cluster: ClusterConfig): Promise<ClusterStatus> {
  return asAdmin(host, cluster, ({ manager }) => manager.call(clusterStatus, undefined));
}
