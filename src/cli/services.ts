/** Starting and stopping the processes of a cluster on this machine. Callers hold the directory's lock. */
import { resolve } from "node:path";
import { expectFault, Fault, isFault } from "../core/errors.ts";
import type { ClusterConfig } from "../files/cluster-file.ts";
import type { ClusterDir } from "./cluster-dir.ts";
import type { ServiceJob } from "./job.ts";
import { HIDDEN_PID, poll } from "./lock.ts";
import { addressOf, type Plan, type ServicePlan, type ServiceRole, withRole } from "./plan.ts";
import { spawnJob } from "./spawn.ts";
import { isErrno, warn } from "./terminal.ts";

const STOP_TIMEOUT_MS = 30_000;
/** The manager goes before storage, so that it sees no node leave and the next start has nothing to resync. */
const STOP_ORDER: readonly ServiceRole[] = ["meta", "manager", "storage"];

export function isRunning(dir: ClusterDir, service: ServicePlan): boolean {
  return dir.pidOf(service) !== undefined;
}

/** Starts them side by side. Resolves with the faults of those that did not start. */
export async function startServices(
  dir: ClusterDir,
  plan: Plan,
  cluster: ClusterConfig,
  services: readonly ServicePlan[],
): Promise<Fault[]> {
  const jobOf = (service: ServicePlan): ServiceJob => ({
    ...service,
    cluster,
    address: addressOf(plan, service),
    dir: dir.path,
    lock: dir.lockOf(service),
    disks: service.disks.map((disk) => ({ ...disk, path: resolve(dir.path, disk.path) })),
    replicas: plan.replicas,
    nodes: withRole(plan, "storage").length,
  });
  const starts = await Promise.allSettled(services.map((service) => spawnJob(jobOf(service), dir.logOf(service))));
  return starts.flatMap((start) => (start.status === "rejected" ? [expectFault(start.reason)] : []));
}

export async function stopServices(dir: ClusterDir, services: readonly ServicePlan[]): Promise<void> {
  for (const role of STOP_ORDER) {
    await Promise.all(services.filter((service) => service.role === role).map((service) => stop(dir, service)));
  }
}

/** Unmounts the cluster's mounts, then stops it. A busy mount stops nothing. False if nothing was running. */
export async function takeDown(dir: ClusterDir, plan: Plan): Promise<boolean> {
  const { mountsOf, unmount } = await import("./mounts.ts");
  const mounts = mountsOf(plan.id);
  const losses: Fault[] = [];
  // The later one may lie inside the earlier.
  for (const path of mounts.toReversed()) {
    await unmount(path).catch((error) => {
      if (isFault(error, "WritesLost")) losses.push(error);
      else if (!isFault(error, "NotFound")) throw error;
    });
  }
  const running = plan.services.filter((service) => isRunning(dir, service));
  await stopServices(dir, running);
  for (const loss of losses) throw loss;
  return mounts.length + running.length > 0;
}

async function stop(dir: ClusterDir, service: ServicePlan): Promise<void> {
  const ended = () => poll(STOP_TIMEOUT_MS, () => !isRunning(dir, service));
  signal(dir, service, "SIGTERM");
  signal(dir, service, "SIGCONT");
  if (await ended()) return;
  warn(`${service.id} did not stop in ${STOP_TIMEOUT_MS / 1000} s, so it is killed; all that it acknowledged is safe`);
  signal(dir, service, "SIGKILL");
  if (!(await ended())) throw new Fault("InUse", `${service.id} cannot be killed; look for a hung disk with "dmesg"`);
}

function signal(dir: ClusterDir, service: ServicePlan, name: NodeJS.Signals): void {
  const pid = dir.pidOf(service);
  if (pid === undefined) return;
  if (pid === HIDDEN_PID)
    throw new Fault("NotPermitted", `${service.id} runs in another container or machine; stop it there`);
  try {
    process.kill(pid, name);
  } catch (error) {
    if (isErrno(error, "EPERM"))
      throw new Fault("NotPermitted", `${service.id} is another user's; stop it as that user`);
    if (!isErrno(error, "ESRCH")) throw error;
  }
}
