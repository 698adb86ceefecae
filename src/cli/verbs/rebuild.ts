import { existsSync } from "node:fs";
import type { ClusterLink } from "../../chain/link.ts";
import { serving } from "../../chain/routing-view.ts";
import { expectFault, Fault, isFault } from "../../core/errors.ts";
import { plural } from "../../dashboard/report.ts";
import { Abandonment } from "../../files/abandon.ts";
import { askManager } from "../../files/ask-manager.ts";
import type { Kv } from "../../kv/kv.ts";
import { recoverRouting, storeRouting } from "../../manager/rebuild.ts";
import { type Rebuilt, rebuildMetadata } from "../../meta/rebuild.ts";
import { abandonChain, clusterStatus } from "../../protocol/manager.ts";
import type { Doubt } from "../../protocol/routing.ts";
import { createHost, type SystemHost } from "../../sys/system.ts";
import { asAdmin } from "../admin.ts";
import { ClusterDir, type DirFlags } from "../cluster-dir.ts";
import { checkOneCluster, disksAt, plannedDisks, planWith, readDisks } from "../found-disks.ts";
import { kvDir } from "../job.ts";
import { poll } from "../lock.ts";
import { contents } from "../places.ts";
import type { DiskPlan, Plan } from "../plan.ts";
import { startServices, stopServices, takeDown } from "../services.ts";
import { beginRebuild, finishRebuild, type StoreRole } from "../stores.ts";
import { say, warn } from "../terminal.ts";

/** Longer than it takes to drop a node that did not come back. A long resync goes on meanwhile. */
const SETTLE_MS = 8000;

interface Flags extends DirFlags {
  readonly disk?: readonly DiskPlan[];
  readonly yes?: boolean;
}

export async function run(flags: Flags): Promise<void> {
  const dir = ClusterDir.find(flags);
  const given = givenDisks(dir, flags);
  const doubt: Doubt = (reason) => {
    if (flags.yes) return warn(reason);
    throw new Fault(
      "Invalid",
      `${reason}; bring back any disk that is away, or add --yes to give up what it holds for good`,
    );
  };
  const host = createHost();
  await dir.exclusively(() => rebuild(host, dir, given, doubt)).finally(() => host.close());
  say(`Start the cluster with ${dir.command("up")}.`);
}

function givenDisks(dir: ClusterDir, { disk = [] }: Flags): DiskPlan[] {
  const given = disk.flatMap((named) => {
    const disks = disksAt(named);
    // An empty one may stand in for a disk that was lost.
    if (disks.length > 0 || (existsSync(named.path) && contents(named.path).length === 0)) return disks;
    throw new Fault("NotFound", `${named.path} is not a Catena disk; give --disk the paths that "catena up" was given`);
  });
  if (dir.plan() !== undefined) return given;
  const all = [...disksAt({ path: dir.path }), ...given];
  if (all.length === 0) {
    throw new Fault("NotFound", `${dir.path} has no cluster; give --dir its folder, or --disk for each of its disks`);
  }
  dir.checkRebuildable(all.map(({ path }) => path));
  return all;
}

async function rebuild(host: SystemHost, dir: ClusterDir, given: readonly DiskPlan[], doubt: Doubt): Promise<void> {
  const existing = dir.plan();
  const lost = dir.lostStores();
  if (existing !== undefined && lost.length === 0) {
    const fix = "if one is damaged, stop the cluster and move it away first";
    throw new Fault("Exists", `the stores meta and manager are both in ${dir.path}, so nothing was done; ${fix}`);
  }
  if (existing !== undefined) await stopCluster(dir, existing);
  const plan = planWith(dir.path, existing, await readDisks(host, given));

  if (lost.includes("manager")) {
    const disks = await readDisks(host, plannedDisks(dir.path, plan));
    checkOneCluster(plan, disks);
    const memories = disks.map(({ memory }) => memory);
    const routing = recoverRouting(memories, host.clock.wall(), doubt);
    await fill(dir, "manager", (kv) => storeRouting(host, kv, plan.id, routing));
    finishRebuild(kvDir(dir.path, "manager"));
    say(
      `Rebuilt the managers' state: ${plural(routing.chains.length, "chain")}, from ${plural(disks.length, "disk")}.`,
    );
  }
  dir.writePlan(plan);
  if (existing === undefined) say(`Wrote ${dir.planFile} from the copy on the disks.`);
  if (!lost.includes("meta")) return;

  // Clients know files and lengths that the rebuilt store may not, so none may reach the chains again.
  dir.writeClusterFile(plan);
  const { at, trimmed, orphans, uncopied } = await rebuildMeta(host, dir, plan, doubt);
  finishRebuild(kvDir(dir.path, "meta"));
  say(`Rebuilt the metadata, with every change up to ${new Date(at).toISOString()}. Any later one is lost.`);
  if (trimmed > 0) say(`Bytes past the recovered length will be cut from ${plural(trimmed, "file")}.`);
  if (orphans > 0) say(`The chunks of ${plural(orphans, "file")} with no record will be removed.`);
  say(`All sessions have ended, and ${dir.clusterFile} has a new secret: copy it to any other machines again.`);
  if (uncopied) warn(`the metadata has no second copy until "catena status" stops saying so: ${uncopied.message}`);
}

async function stopCluster(dir: ClusterDir, plan: Plan): Promise<void> {
  try {
    if (await takeDown(dir, plan)) say("Stopped what was running of the cluster.");
  } catch (error) {
    if (!isFault(error, "WritesLost")) throw error;
    warn(error.message);
  }
}

async function fill<T>(dir: ClusterDir, role: StoreRole, work: (kv: Kv) => Promise<T>): Promise<T> {
  const path = kvDir(dir.path, role);
  const kv = await beginRebuild(path, (aside) => say(`Moved what was left in ${path} to ${aside}.`));
  return work(kv).finally(() => kv.close());
}

/** The copy is read through the chains, so that the usual rules say which replicas to believe. */
async function rebuildMeta(host: SystemHost, dir: ClusterDir, plan: Plan, doubt: Doubt): Promise<Rebuilt> {
  const cluster = await dir.open(plan);
  const services = plan.services.filter(({ role }) => role !== "meta");
  try {
    for (const fault of await startServices(dir, plan, cluster, services)) throw fault;
    return await asAdmin(host, cluster, async (link) => {
      await settle(link);
      await turnToHeirs(link, doubt);
      const { chains, routing } = link;
      return fill(dir, "meta", (kv) => rebuildMetadata(host, { cluster: plan.id, chains, routing, kv, doubt }));
    });
  } finally {
    await stopServices(dir, services);
  }
}

async function settle(link: ClusterLink): Promise<void> {
  await poll(SETTLE_MS, async () => {
    const { healthy, routing } = await askManager(link, clusterStatus, undefined);
    link.routing.accept(routing);
    return healthy;
  });
}

/** "catena chain abandon" needs a cluster that is up, so what it can do without loss is done here. */
async function turnToHeirs(link: ClusterLink, doubt: Doubt): Promise<void> {
  const heirs = new Map<number, string>();
  for (const { id } of link.routing.current.chains.filter((chain) => serving(chain).length === 0)) {
    const outlook = await askManager(link, abandonChain, { chain: id }).catch(expectFault);
    if (!isFault(outlook) && outlook.heir !== undefined) heirs.set(id, outlook.heir);
  }
  if (heirs.size === 0) return;
  doubt(`the last serving copy of ${plural(heirs.size, "chain")} is gone, so each goes on from an heir`);
  for (const [chain, heir] of heirs) await new Abandonment(link, chain).carryOut(heir);
  await settle(link);
}
