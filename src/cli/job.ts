/** What a long-lived process is asked to be. It carries all that is needed, so that start-up parses no file. */
import { join } from "node:path";
import type { ByteString } from "../core/bytes.ts";
import type { ClusterConfig } from "../files/cluster-file.ts";
import type { Address } from "../sys/network.ts";
import type { DiskPlan, ServiceRole } from "./plan.ts";

export interface ServiceJob {
  readonly role: ServiceRole;
  readonly cluster: ClusterConfig;
  readonly id: string;
  readonly address: Address;
  readonly metricsPort: number;
  /** The cluster's directory. */
  readonly dir: string;
  readonly lock: string;
  /** With absolute paths. */
  readonly disks: readonly DiskPlan[];
  readonly replicas: number;
  /** How many storage nodes the first chain table is to span. */
  readonly nodes: number;
}

/** What a mount shows. By default that is all of the cluster, to read and write. */
export interface MountView {
  /** The path of the directory to show. */
  readonly subdirectory?: ByteString;
  readonly readOnly?: boolean;
}

export interface MountJob extends MountView {
  readonly role: "mount";
  readonly cluster: ClusterConfig;
  /** As `checkMountPoint` gave it. */
  readonly path: string;
}

export type Job = ServiceJob | MountJob;

/** What the process tells the command that started it. */
export interface Outcome {
  readonly failure?: string;
}

export interface Running {
  /** Resolves when it has ended, for whatever reason. The process must then exit. */
  readonly ended: Promise<void>;
  /** Asks it to end. */
  stop(): void;
}

/** The embedded KV that the services of one role share. */
export function kvDir(clusterDir: string, role: "manager" | "meta"): string {
  return join(clusterDir, role);
}

export function onStopSignal(listener: () => void): void {
  for (const signal of ["SIGINT", "SIGTERM", "SIGHUP"]) process.on(signal, listener);
}
