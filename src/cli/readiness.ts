/** When a cluster that was just started counts as serving. */
import type { ClusterLink } from "../chain/link.ts";
import { retry } from "../core/retry.ts";
import { servingCount } from "../dashboard/report.ts";
import type { ClusterConfig } from "../files/cluster-file.ts";
import { type ClusterStatus, clusterStatus } from "../protocol/manager.ts";
import { asAdmin, withHost } from "./admin.ts";
import { HIDDEN_PID, poll } from "./lock.ts";

const SERVE_TIMEOUT_MS = 60_000;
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
  const serving = await poll(SERVE_TIMEOUT_MS, () => look(takesWrites));
  if (serving === undefined) return { serves: false, status: await ask() };
  const whole = serving.healthy ? serving : await poll(RESYNC_GRACE_MS, () => look(({ healthy }) => healthy));
  return { serves: true, status: whole ?? (await ask()) };
}

/** Until the manager has heard from these very processes, it may still describe their predecessors. */
function allHeard({ nodes }: ClusterStatus, running: Pids): boolean {
  const heard = new Map(nodes.filter(({ state }) => state === "up").map(({ info }) => [info.id, info.pid]));
  return [...running].every(([id, pid]) => heard.get(id) === pid || (pid === HIDDEN_PID && heard.has(id)));
}

function takesWrites({ routing: { chains, nodes } }: ClusterStatus): boolean {
  const hasMeta = nodes.some(({ role, state }) => role === "meta" && state === "up");
  const writable = chains.every((chain) => servingCount(chain) >= Math.min(2, chain.targets.length));
  return hasMeta && chains.length > 0 && writable;
}
