/** From the flags of `catena up` to a plan, and whether they agree with one that exists. */
import { randomBytes } from "node:crypto";
import { relative, resolve } from "node:path";
import { isDeepStrictEqual } from "node:util";
import { Fault, must } from "../core/errors.ts";
import { formatBytes, plural } from "../dashboard/report.ts";
import { canonical, contents, deviceOf, isWithin } from "./places.ts";
import { type DiskPlan, PLAN_FORMAT, type Plan, type ServicePlan, type ServiceRole, withRole } from "./plan.ts";
import { choosePorts } from "./ports.ts";
import { MIN_DISK_SIZE } from "./values.ts";

const DEFAULT_NODES = 3;
const DEFAULT_REPLICAS = 3;
const DEFAULT_LISTEN = "127.0.0.1";

/** Each is undefined unless the user gave it. */
export interface Shape {
  readonly nodes?: number;
  readonly replicas?: number;
  readonly managers?: number;
  readonly metas?: number;
  readonly listen?: string;
  readonly disk?: readonly DiskPlan[];
}

/** Changes nothing, so a refusal leaves nothing behind. */
export async function makePlan(dir: string, shape: Shape): Promise<Plan> {
  const { nodes = DEFAULT_NODES, managers = 1, metas = 1, listen = DEFAULT_LISTEN } = shape;
  const { replicas = Math.min(DEFAULT_REPLICAS, nodes) } = shape;
  if (replicas > nodes) {
    throw new Fault("Invalid", `${replicas} replicas need ${replicas} nodes; raise --nodes or lower --replicas`);
  }
  checkNewDisks(dir, shape.disk ?? []);
  const disks = dealDisks(dir, nodes, shape.disk ?? []);
  const ports = await choosePorts(listen, 2 * (managers + metas + nodes));
  const several = (role: ServiceRole, count: number): ServicePlan[] =>
    Array.from({ length: count }, (_, i) => ({
      id: serviceId(role, i),
      role,
      port: must(ports.shift()),
      metricsPort: must(ports.shift()),
      disks: role === "storage" ? must(disks[i]) : [],
    }));
  const services = [...several("manager", managers), ...several("meta", metas), ...several("storage", nodes)];
  return { format: PLAN_FORMAT, id: randomBytes(8).toString("hex"), replicas, listen, services };
}

function serviceId(role: ServiceRole, index: number): string {
  return `${role}-${index + 1}`;
}

function checkNewDisks(dir: string, disks: readonly DiskPlan[]): void {
  const paths = disks.map((disk) => canonical(disk.path));
  for (const [i, path] of paths.entries()) {
    const other = paths.find((other, j) => j !== i && isWithin(path, other));
    if (other !== undefined) {
      throw new Fault("Invalid", `the disks ${path} and ${other} overlap; give each a directory of its own`);
    }
    if (isWithin(dir, path)) {
      throw new Fault("Invalid", `the disk ${path} would hold the cluster's directory; give it a directory of its own`);
    }
    if (contents(path).length > 0) {
      const fix = 'name a new or empty one, or see "catena rebuild" if its cluster lost its directory';
      throw new Fault("InUse", `the disk ${path} is not empty, and may be another server's; ${fix}`);
    }
  }
}

/** Each node's disks. They are dealt out in turn; with fewer disks than nodes, nodes split them. */
function dealDisks(dir: string, nodes: number, given: readonly DiskPlan[]): DiskPlan[][] {
  const disks = given.map(({ path, capacity }) => planDisk(dir, canonical(path), capacity));
  return Array.from({ length: nodes }, (_, node) => {
    if (disks.length >= nodes) return disks.filter((_, i) => i % nodes === node);
    const id = serviceId("storage", node);
    if (disks.length === 0) return [{ path: id }];
    const index = node % disks.length;
    const { path, capacity } = must(disks[index]);
    const sharers = Math.ceil((nodes - index) / disks.length);
    const share = capacity && Math.floor(capacity / sharers);
    if (share !== undefined && share < MIN_DISK_SIZE) {
      const least = formatBytes(sharers * MIN_DISK_SIZE);
      throw new Fault("Invalid", `${plural(sharers, "node")} would share the disk ${path}; give it ${least} or more`);
    }
    return [planDisk(dir, resolve(dir, path, id), share)];
  });
}

export function planDisk(dir: string, absolute: string, capacity: number | undefined): DiskPlan {
  const path = isWithin(absolute, dir) ? relative(dir, absolute) : absolute;
  return capacity === undefined ? { path } : { path, capacity };
}

export function checkAgreement(dir: string, plan: Plan, shape: Shape): void {
  const refuse = (has: string, flag: string) =>
    new Fault("Invalid", `the cluster in ${dir} has ${has}; leave out --${flag}, or make another with --dir`);
  const storage = withRole(plan, "storage");
  const made = {
    nodes: storage.length,
    replicas: plan.replicas,
    managers: withRole(plan, "manager").length,
    metas: withRole(plan, "meta").length,
    listen: plan.listen,
  };
  for (const [flag, value] of Object.entries(made)) {
    const asked = shape[flag as keyof typeof made];
    if (asked !== undefined && asked !== value) throw refuse(`--${flag} ${value}`, flag);
  }
  const disks = storage.map((node) => node.disks);
  if (shape.disk !== undefined && !isDeepStrictEqual(dealDisks(dir, storage.length, shape.disk), disks)) {
    throw refuse("other disks or sizes", "disk");
  }
}

/** Whether the replicas of some chain may lie on one device. */
export function replicasShareDevice(dir: string, plan: Plan): boolean {
  const devices = withRole(plan, "storage").flatMap(({ disks }) => [
    ...new Set(disks.map(({ path }) => deviceOf(resolve(dir, path)))),
  ]);
  return plan.replicas > 1 && new Set(devices).size < devices.length;
}
