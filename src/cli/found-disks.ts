/** The disks that a rebuild is given, and the plan that they remember. */
import { existsSync } from "node:fs";
import { join, resolve } from "node:path";
import { expectFault, Fault, must } from "../core/errors.ts";
import { FORMAT_FILE } from "../engine/format.ts";
import { openLmdbIndex } from "../kv/lmdb-index.ts";
import type { DiskMemory } from "../protocol/routing.ts";
import { recall } from "../storage/notes.ts";
import type { SystemHost } from "../sys/system.ts";
import { canonical, contents } from "./places.ts";
import { type DiskPlan, type Plan, parsePlan } from "./plan.ts";
import { planDisk } from "./shape.ts";
import { warn } from "./terminal.ts";

export interface FoundDisk extends DiskPlan {
  readonly memory: DiskMemory;
}

/** The disk at `path`, or those directly in it, which nodes that share a device have. */
export function disksAt({ path: given, capacity }: DiskPlan): DiskPlan[] {
  const path = canonical(given);
  const isDisk = (dir: string) => existsSync(join(dir, FORMAT_FILE));
  const inside = contents(path).map((name) => join(path, name));
  const paths = isDisk(path) ? [path] : inside.filter(isDisk);
  return paths.map((path) => ({ path, capacity: capacity && Math.floor(capacity / paths.length) }));
}

/** Leaves out those that are blank, missing or damaged. Paths are absolute. */
export async function readDisks(host: SystemHost, disks: readonly DiskPlan[]): Promise<FoundDisk[]> {
  const found: FoundDisk[] = [];
  for (const [path, disk] of new Map(disks.map((disk) => [disk.path, disk]))) {
    if (!existsSync(path)) continue;
    try {
      const memory = await recall(host, { disk: await host.openDisk(path), index: openLmdbIndex(join(path, "index")) });
      if (memory !== undefined) found.push({ ...disk, memory });
    } catch (error) {
      const { code, message } = expectFault(error);
      if (code !== "Corrupt" && code !== "DiskFailed") throw error;
      warn(`going on without a disk: ${message}`);
    }
  }
  return found;
}

/** The plan, from the disks if there is none, with each of them where it is now. */
export function planWith(dir: string, existing: Plan | undefined, found: readonly FoundDisk[]): Plan {
  const [first] = found;
  if (existing === undefined && first === undefined) {
    throw new Fault("NotFound", "none of the disks has been part of a cluster that served; name those that have");
  }
  const plan = existing ?? parsePlan(must(first).memory.setup, `the plan on ${must(first).path}`);
  checkOneCluster(plan, found);
  const services = plan.services.map((service) => ({
    ...service,
    disks: service.disks.map((planned, place) => {
      const now = found.find(({ memory }) => memory.node === service.id && memory.disk === place);
      return now === undefined ? planned : planDisk(dir, now.path, now.capacity ?? planned.capacity);
    }),
  }));
  return { ...plan, services };
}

export function plannedDisks(dir: string, plan: Plan): DiskPlan[] {
  return plan.services.flatMap(({ disks }) => disks.map(({ path }) => ({ path: resolve(dir, path) })));
}

export function checkOneCluster({ id }: Plan, found: readonly FoundDisk[]): void {
  const seen = new Map<string, string>();
  for (const { path, memory } of found) {
    if (memory.cluster !== id) {
      throw new Fault("Invalid", `${path} belongs to cluster ${memory.cluster}, not ${id}; give one cluster's disks`);
    }
    const place = `disk ${memory.disk} of ${memory.node}`;
    const twin = seen.get(place);
    if (twin !== undefined)
      throw new Fault("Invalid", `${twin} and ${path} are both ${place}; give the later one only`);
    seen.set(place, path);
  }
}
