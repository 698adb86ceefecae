/** The public library. Only this file touches the real machine. */
import { ClusterLink } from "./chain/link.ts";
import { must } from "./core/errors.ts";
import { checkInteger, checkOptions, invalid } from "./files/arguments.ts";
import { FileClient } from "./files/client.ts";
import { Cluster } from "./files/cluster.ts";
import { readClusterFile } from "./files/cluster-file.ts";
import { deriveCredentials } from "./rpc/credentials.ts";
import { createHost } from "./sys/system.ts";

export { Fault, type FaultCode, isFault } from "./core/errors.ts";
export type { OpenFlags, Path } from "./files/arguments.ts";
export type { Cluster } from "./files/cluster.ts";
export type { FileHandle } from "./files/file-handle.ts";
export { PathFault } from "./files/path-fault.ts";
export type { Entry, Stats } from "./files/stats.ts";
export type { QuotaReport, RestoreOptions, RestoreReport, TrashEntry, TrashListing } from "./files/steward.ts";
export type { ClusterStatus, Space } from "./protocol/manager.ts";
export type { DirectoryLayout } from "./protocol/meta.ts";
export type { Usage } from "./protocol/trees.ts";

export interface ConnectOptions {
  /** A cluster.toml, or its folder. By default $CATENA_CLUSTER, else the cluster that a bare `catena up` made. */
  readonly cluster?: string;
  /** How long a call waits for a service or a chain to come back before it fails. 60,000 by default. */
  readonly patienceMs?: number;
}

/**
 * Connects to a running cluster, or fails within a few seconds.
 *
 * @example
 * const cluster = await connect();
 * await cluster.writeFile("/hello.txt", "hello\n");
 * await cluster.close();
 */
export async function connect(options: ConnectOptions = {}): Promise<Cluster> {
  const { cluster, patienceMs } = checkOptions(options, "cluster", "patienceMs");
  if (cluster !== undefined && typeof cluster !== "string") throw invalid("cluster", "a path", cluster);
  if (patienceMs !== undefined) checkInteger("patienceMs", patienceMs);
  const { secret, managers } = await readClusterFile(cluster);
  const host = createHost();
  try {
    const credentials = deriveCredentials(secret, { role: "client", id: `library-${process.pid}` });
    const link = await ClusterLink.open(host, { managers, credentials, patienceMs });
    const user = { uid: must(process.geteuid)(), gid: must(process.getegid)(), umask: process.umask() };
    return new Cluster(new FileClient(link), user, () => {
      link.close();
      host.close();
    });
  } catch (error) {
    host.close();
    throw error;
  }
}
