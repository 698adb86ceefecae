import type { ByteString } from "../core/bytes.ts";
import type { NodeInfo } from "../protocol/manager.ts";
import { deriveCredentials } from "../rpc/credentials.ts";
import type { Host } from "../sys/host.ts";
import type { Address } from "../sys/network.ts";
import { ClusterLink } from "./link.ts";

/** What every service is started with. */
export interface ServiceOptions {
  /** The cluster's id. */
  readonly cluster: string;
  readonly secret: ByteString;
  readonly managers: readonly Address[];
  /** Unique in the cluster, and the same after a restart. */
  readonly id: string;
  /** Where to listen, which is also where others connect. */
  readonly address: Address;
  /** For `catena status`. */
  readonly pid: number;
  /** The URL of the process's metrics, for `catena status`. */
  readonly metrics: string;
}

/** A running service. Starting one does not wait for any other. */
export interface Service {
  readonly address: Address;
  /** Stops serving and closes what it opened. What was passed in stays open. */
  close(): Promise<void>;
}

type ServiceRole = "manager" | "meta" | "storage";

/** A service's own way into the cluster. Its routing is empty until a manager answers. */
export function linkService(host: Host, options: ServiceOptions, role: ServiceRole): ClusterLink {
  const credentials = deriveCredentials(options.secret, { role, id: options.id });
  return new ClusterLink(host, { managers: options.managers, credentials });
}

export function describeService(options: ServiceOptions, role: ServiceRole, address: Address): NodeInfo {
  return { id: options.id, role, address, pid: options.pid, metrics: options.metrics };
}
