import { existsSync, mkdirSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { Fault } from "../../core/errors.ts";
import { describeStatus, plural } from "../../dashboard/report.ts";
import type { ClusterFile } from "../../files/cluster-file.ts";
import type { ClusterStatus } from "../../protocol/manager.ts";
import { ClusterDir, type DirFlags } from "../cluster-dir.ts";
import { onStopSignal } from "../job.ts";
import { type Plan, type ServicePlan, type ServiceRole, withRole } from "../plan.ts";
import { isRunning, startServices, stopServices, takeDown } from "../services.ts";
import { checkAgreement, makePlan, replicasShareDevice, type Shape } from "../shape.ts";
import { complain, explain, isErrno, quoted, say, warn } from "../terminal.ts";

const WATCH_MS = 250;

interface Flags extends DirFlags, Shape {
  readonly mount?: string;
  readonly detach?: boolean;
}

/** Set by Ctrl-C, and acted on once start-up is over. */
let stopWanted = false;

export async function run(flags: Flags): Promise<void> {
  const dir = ClusterDir.find(flags);
  if (dir.plan() === undefined) dir.checkUsable([flags.mount ?? [], flags.disk?.map(({ path }) => path) ?? []].flat());
  // Planned before anything is made, so that a refusal leaves nothing behind.
  const draft = existsSync(dir.path) ? undefined : await makePlan(dir.path, flags);
  if (!flags.detach) {
    onStopSignal(() => {
      stopWanted = true;
    });
  }
  const plan = await dir.exclusively(async () => {
    const existing = dir.plan();
    if (existing !== undefined) {
      checkAgreement(dir.path, existing, flags);
      dir.checkStores();
    }
    const plan = existing ?? draft ?? (await makePlan(dir.path, flags));
    const mountPoint = flags.mount && (await prepareMountPoint(flags.mount, plan));
    if (existing === undefined) dir.create(plan);
    await bringUp(dir, plan, mountPoint);
    return plan;
  });
  say(`Stop it with ${flags.detach ? dir.command("down") : "Ctrl-C"}.`);
  if (!flags.detach) await stay(dir, plan);
}

/** The path to mount on. Undefined if there is no FUSE, or if this cluster already serves there. */
async function prepareMountPoint(given: string, plan: Plan): Promise<string | undefined> {
  const { whyNoFuse } = await import("../../fuse/mount-point.ts");
  const { checkFreeMountPoint, servesAt } = await import("../mounts.ts");
  const reason = whyNoFuse();
  if (reason !== undefined) {
    warn(`not mounting ${given}, since ${reason}`);
    return undefined;
  }
  if (await servesAt(plan.id, given)) return undefined;
  try {
    mkdirSync(given);
  } catch (error) {
    if (!isErrno(error, "EEXIST", "ENOENT", "ENOTDIR")) throw error;
  }
  return checkFreeMountPoint(given);
}

/** If the cluster cannot serve, what this started is stopped again. */
async function bringUp(dir: ClusterDir, plan: Plan, mountPoint: string | undefined): Promise<void> {
  const cluster = await dir.open(plan);
  const stopped = plan.services.filter((service) => !isRunning(dir, service));
  try {
    await start(dir, plan, cluster, stopped);
    if (mountPoint !== undefined) await (await import("../mounts.ts")).spawnMount(cluster, mountPoint);
  } catch (error) {
    await stopServices(dir, stopped);
    throw error;
  }
  if (mountPoint !== undefined) say(`Mounted at ${mountPoint}`);
}

async function start(dir: ClusterDir, plan: Plan, cluster: ClusterFile, stopped: ServicePlan[]): Promise<void> {
  // The client is loaded while the services start.
  const [faults, { awaitServing, writeQuorum }] = await Promise.all([
    startServices(dir, plan, cluster, stopped),
    import("../readiness.ts"),
  ]);
  const count = (role: ServiceRole) => withRole(plan, role).filter((service) => isRunning(dir, service)).length;
  const mayServe = count("manager") > 0 && count("meta") > 0 && count("storage") >= writeQuorum(plan.replicas);
  if (faults.length > 0 && !mayServe) throw faults[0];
  const { serves, status } = await awaitServing(cluster, () => runningPids(dir, plan));
  const { verdict } = describeStatus(status);
  faults.push(...diskFaults(status));
  if (!serves) throw faults[0] ?? new Fault("Unavailable", `the cluster does not serve (${verdict}); see ${dir.logs}`);
  for (const fault of faults) complain(fault);

  const shape = `${plural(withRole(plan, "storage").length, "storage node")}, ${plural(plan.replicas, "replica")}`;
  say(`Catena is up in ${dir.path}: ${shape}.`);
  if (!status.healthy) say(`${verdict}. "catena status" says more.`);
  if (replicasShareDevice(dir.path, plan)) {
    say("The replicas share a device, so its failure can take them all. A cluster made with --disk can spread them.");
  }
  if (!/^(127\.|::1$)/.test(plan.listen)) say(`Traffic on ${plan.listen} is authenticated, but not encrypted.`);
  if (!dir.isDefault) say(`For other commands: export CATENA_CLUSTER=${quoted(dir.clusterFile)}`);
}

function diskFaults({ nodes }: ClusterStatus): Fault[] {
  return nodes.flatMap(({ info, storage }) =>
    (storage?.disks ?? []).flatMap(({ failure }) =>
      failure === undefined ? [] : [new Fault("DiskFailed", `${info.id} has a failed disk: ${failure}`)],
    ),
  );
}

function runningPids(dir: ClusterDir, plan: Plan): Map<string, number> {
  const pids = new Map<string, number>();
  for (const service of plan.services) {
    const pid = dir.pidOf(service);
    if (pid !== undefined) pids.set(service.id, pid);
  }
  return pids;
}

/** Waits for Ctrl-C, or until every service has ended, as after `catena down`. */
async function stay(dir: ClusterDir, plan: Plan): Promise<void> {
  while (plan.services.some((service) => isRunning(dir, service))) {
    await sleep(WATCH_MS);
    if (!stopWanted) continue;
    try {
      await dir.exclusively(() => takeDown(dir, plan));
    } catch (error) {
      warn(explain(error));
      stopWanted = false;
    }
  }
  say("Stopped.");
}
