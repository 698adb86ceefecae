/** One seed: a cluster of its own shape, a workload, a storm of faults, and then the checks. */
import assert from "node:assert/strict";
import { KiB, MiB } from "../../src/core/bytes.ts";
import { auditNamespace, isAtRest } from "../meta/audit.ts";
import { auditBlocks, checkMirror, checkReplicasAgree, chunksWithData, isSettled } from "./checks.ts";
import { ChunkLoad } from "./chunk-load.ts";
import { type Shape, SimCluster } from "./cluster.ts";
import { FileLoad } from "./file-load.ts";
import { History } from "./history.ts";
import { LockLoad } from "./lock-load.ts";
import { Nemesis, SESSION_EXPIRY_MS } from "./nemesis.ts";
import type { SeededRandom } from "./random.ts";
import { TreeLoad } from "./tree-load.ts";
import { Workers } from "./workers.ts";
import { World } from "./world.ts";

const RECOVERY_LIMIT_MS = 30_000;
/** A dead client's files are kept until its session has expired. */
const COLLECTION_LIMIT_MS = 90_000;
const WARM_UP_OPERATIONS = 120;
const MIN_OPERATIONS = 960;
const SCRUB_PAUSE_MS = 4000;

export interface Run {
  readonly operations: number;
  readonly faults: number;
  readonly digest: string;
  readonly counts: ReadonlyMap<string, number>;
}

function drawShape(random: SeededRandom): Partial<Shape> {
  const replicas = random.pick([1, 2, 2, 3, 3, 3, 3, 3, 4]);
  const nodes = replicas + random.pick([0, 0, 1]);
  const forgetful = random.chance(0.25);
  return {
    replicas,
    nodes,
    disksPerNode: nodes <= 3 ? random.pick([1, 1, 2]) : 1,
    chainsPerDisk: 1,
    managers: random.pick([1, 1, 1, 2, 2, 3]),
    metas: random.pick([1, 2]),
    chunkSize: random.pick([4 * KiB, 16 * KiB]),
    limits: {
      pendingUpdates: random.pick([1, 4, 16]),
      mergedBytes: random.pick([8 * KiB, MiB]),
      admittedBytes: random.pick([24 * KiB, MiB, MiB]),
      retryMemoryMs: forgetful ? 3000 : 600_000,
      pageChunks: random.pick([2, 8, 512]),
      resyncCopies: random.pick([1, 16]),
      resyncBytesPerSecond: random.pick([MiB, 400 * MiB]),
      firstScrubMs: random.between(0, SCRUB_PAUSE_MS),
      scrubPauseMs: SCRUB_PAUSE_MS,
      hungDiskMs: 6000,
      replacementCheckMs: 500,
    },
    meta: {
      sessionExpiryMs: SESSION_EXPIRY_MS,
      trashMs: random.pick([0, 2000, 8000]),
      ...(forgetful && { resultRetentionMs: 3000, fenceLingerMs: 3000 }),
    },
    sizes: { smallBytes: random.pick([KiB, 8 * KiB]) },
  };
}

/** Throws if any check fails. */
export async function simulate(seed: number, log?: (line: string) => void): Promise<Run> {
  const world = new World(seed, { log });
  const note = (line: string) => log?.(`${world.now.toFixed(3).padStart(11)} ===== ${line}`);
  const shape = drawShape(world.random);
  note(JSON.stringify(shape));
  const cluster = await SimCluster.start(world, shape);
  const history = new History(world);
  const chunks = new ChunkLoad(cluster, history);
  const files = new FileLoad(world, history);
  const locks = new LockLoad(world, history);
  const trees = new TreeLoad(world, history);
  const workers = new Workers(cluster, { chunks, files, locks, trees });
  const nemesis = new Nemesis(cluster, workers, note);
  const phase = async (name: string, work: () => Promise<unknown>, limitMs = RECOVERY_LIMIT_MS) => {
    note(name);
    await world.run(work, limitMs).catch((error) => {
      throw new Error(`while ${name}: ${error.message}`, { cause: error });
    });
  };
  const until = async (check: () => unknown, pollMs: number) => {
    while (!(await check())) await world.sleep(pollMs);
  };

  const work = (operations: number) => until(() => history.operations >= operations || void workers.rush(), 20);

  await phase(
    "injecting faults",
    async () => {
      await work(WARM_UP_OPERATIONS);
      await nemesis.run(5 + world.random.below(5));
    },
    Infinity,
  );
  nemesis.relent();
  const recovered = async () => {
    nemesis.repair();
    const status = await cluster.status();
    if (status !== undefined) cluster.observer.routing.accept(status.routing);
    return status?.healthy && isSettled(cluster);
  };
  await phase("waiting for every target to serve", () => Promise.all([work(MIN_OPERATIONS), until(recovered, 200)]));
  await phase("waiting for the last faults to end", () => nemesis.finished().then(() => until(recovered, 200)));
  await phase("waiting for the clients' last answers", () => workers.stop(), COLLECTION_LIMIT_MS);
  // Only a cluster that forgets outcomes within seconds may leave a client in doubt.
  if (shape.limits?.retryMemoryMs !== 3000 && !nemesis.lostClient)
    assert(!world.metrics.counts.has("client_gave_up"), "a client gave up");
  if (nemesis.rotted) await phase("scrubbing", () => world.sleep(2 * SCRUB_PAUSE_MS));
  await phase("comparing replicas", () => checkReplicasAgree(cluster));

  const judge = cluster.spawnClient("judge");
  await phase("reading everything", () => Promise.all([chunks.readAll(judge.link.chains), files.readAll(judge.files)]));
  await phase("taking every lock", () => locks.lockAll(judge.client), COLLECTION_LIMIT_MS);
  await phase("reading what was shared", () => locks.readAll(judge.client));
  history.check();
  assert(nemesis.rolledBack || !world.metrics.counts.has("target_disqualified"), "a target had lost updates");

  const audit = async () => {
    await until(() => isAtRest(cluster.metaKv.dump()), 500);
    auditNamespace(cluster.metaKv.dump());
  };
  await phase("auditing the namespace", audit);

  const survivors = [...workers.clients, judge];
  await phase("deleting everything", async () => {
    await Promise.all([chunks.removeAll(judge.link.chains), files.removeAll(judge.files)]);
    await trees.emptyTrash(judge);
    await Promise.all(survivors.map(({ files }) => files.close()));
  });
  const empty = () => chunksWithData(cluster) === 0 && auditBlocks(cluster) === 0;
  await phase("waiting for every block to be freed", () => until(empty, 500), COLLECTION_LIMIT_MS);
  await phase("auditing what is left", audit);
  await phase("restoring the second copy", () => checkMirror(cluster));

  const processes = [...survivors, ...cluster.nodes].map(({ process }) => process);
  await phase("stopping", async () => {
    await Promise.all(cluster.nodes.map(({ service }) => service?.close()));
    await world.sleep(100);
  });
  for (const process of processes) assert.equal(process?.pool.outstanding ?? 0, 0, `${process?.name} leaks buffers`);
  return {
    operations: history.operations,
    faults: nemesis.injected,
    digest: world.digest,
    counts: world.metrics.counts,
  };
}
