/** When a cluster that was just started counts as serving. */
import type { ClusterLink } from "../chain/link.ts";
import { takesWrites } from "../chain/routing-view.ts";
import { retry } from "../core/retry.ts";
import type { ClusterConfig } from "../files/cluster-file.ts";
import { type ClusterStatus, clusterStatus } from "../protocol/manager.ts";
import { SAFE_COPIES } from "../protocol/routing.ts";
import { asAdmin, withHost } from "./admin.ts";
import { HIDDEN_PID, poll } from "./lock.ts";

const SERVE_TIMEOUT_MS = 60_000;
/** Longer than it takes to drop a node that did not come back. After it, the rest of the cluster is worth having. */
const CHAINS_TIMEOUT_MS = 10_000;
/** A short resync is waited for. A long one goes on while the cluster serves. */
const RESYNC_GRACE_MS = 3000;

/** The pid of each service that runs, by id. */
type Pids = ReadonlyMap<string, number>;

export interface Readiness {
  readonly serves: boolean;
  readonly status: ClusterStatus;
}

export function awaitServing(cluster: ClusterConfig, running: () => Pids): Promise<Readiness> {
  return withHost((host) => asAdmin(host, cluster, (link) => watch(link, running)));
}

async function watch({ host, manager, patienceMs }: ClusterLink, running: () => Pids): Promise<Readiness> {
  const ask = () => retry(host.clock, patienceMs, "the manager", () => manager.call(clusterStatus, undefined));
  const look = async (holds: (status: ClusterStatus) => boolean) => {
    const status = await ask();
    return allHeard(status, running()) && holds(status) ? status : undefined;
  };
  const started = await poll(SERVE_TIMEOUT_MS, () => look((status) => hasServices(status) || isStuck(status)));
  if (started === undefined || isStuck(started)) return { serves: false, status: started ?? (await ask()) };
  const first = allTakeWrites(started) ? started : await poll(CHAINS_TIMEOUT_MS, () => look(allTakeWrites));
  if (first === undefined) return { serves: true, status: await ask() };
  const whole = first.healthy ? first : await poll(RESYNC_GRACE_MS, () => look(({ healthy }) => healthy));
  return { serves: true, status: whole ?? (await ask()) };
}

/** Until the manager has heard from these very processes, it may still describe their predecessors. */
function allHeard({ nodes }: ClusterStatus, running: Pids): boolean {
  const heard = new Map(nodes.filter(({ state }) => state === "up").map(({ info }) => [info.id, info.pid]));
  return [...running].every(([id, pid]) => heard.get(id) === pid || (pid === HIDDEN_PID && heard.has(id)));
}

/** Whether failed disks leave too few nodes to serve. A new cluster needs all of its nodes. */
function isStuck({ nodes, routing: { tables } }: ClusterStatus): boolean {
  const reports = nodes.flatMap(({ storage }) => storage ?? []);
  const working = reports.filter(({ disks }) => disks.some(({ failure }) => failure === undefined)).length;
  return working < reports.length && working < (tables[0] ? writeQuorum(tables[0].replicas) : reports.length);
}

/** How many of a chain's targets must serve for it to take writes. */
export function writeQuorum(replicas: number): number {
  return Math.min(SAFE_COPIES, replicas);
}

function hasServices({ routing: { chains, nodes } }: ClusterStatus): boolean {
  return chains.length > 0 && nodes.some(({ role, state }) => role === "meta" && state === "up");
}

function allTakeWrites({ routing: { chains } }: ClusterStatus): boolean {
  return chains.every(takesWrites);
}
