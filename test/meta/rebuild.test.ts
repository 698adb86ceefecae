/** The loss of the metadata and of the managers' state, among the real services in the simulated world. */
import { expect, onTestFinished, test, vi } from "vitest";
import { KiB } from "../../src/core/bytes.ts";
import { recoverRouting, storeRouting } from "../../src/manager/rebuild.ts";
import { rebuildMetadata } from "../../src/meta/rebuild.ts";
import { recall } from "../../src/storage/notes.ts";
import { Replica } from "../../src/storage/replica.ts";
import { checkMirror, checkReplicasAgree, chunksWithData } from "../sim/checks.ts";
import { CLUSTER, type Shape, SimCluster, type SimNode } from "../sim/cluster.ts";
import { TINY_SIZES } from "../sim/disk.ts";
import { FakeKv } from "../sim/kv.ts";
import { World } from "../sim/world.ts";

/** Then only what must be secured is shipped, and the rest waits for the next round. */
const LAGGING = { lagMs: 60_000, pieceBytes: 4 * KiB, minLogBytes: 64 * KiB };

function refuse(reason: string): never {
  throw new Error(`doubt: ${reason}`);
}

async function rig(shape: Partial<Shape> = {}, seed = 1) {
  const world = new World(seed);
  const cluster = await SimCluster.start(world, { mirror: LAGGING, meta: { trashMs: 0 }, ...shape });
  let clients = 0;
  const connect = (options = {}) => cluster.connect(`client-${++clients}`, options);

  /** Takes every process but the observer. */
  function cutPower() {
    for (const node of cluster.nodes) node.cutPower();
    for (const process of [...world.processes]) if (process.name !== "observer") process.kill();
  }

  async function rebuildManager(nodes: SimNode[] = cluster.storage, doubt: (reason: string) => void = refuse) {
    const { host } = world.spawn("rebuild");
    const disks = nodes.flatMap(({ devices }) => devices);
    const memories = await world.run(Promise.all(disks.map((disk) => recall(host, disk.attach(host), TINY_SIZES))));
    const routing = recoverRouting(memories.filter(Boolean), host.clock.wall(), doubt);
    cluster.managerKv = new FakeKv();
    await world.run(storeRouting(host, cluster.managerKv.connect(host), CLUSTER, routing));
  }

  async function rebuildMeta(doubt: (reason: string) => void = refuse) {
    for (const node of [...cluster.managers, ...cluster.storage]) node.start();
    await cluster.healthy();
    const { link, process } = await connect({ role: "admin" });
    cluster.metaKv = new FakeKv();
    const { chains, routing } = link;
    const kv = cluster.metaKv.connect(process.host);
    const rebuilt = await world.run(rebuildMetadata(process.host, { cluster: CLUSTER, chains, routing, kv, doubt }));
    for (const node of cluster.metas) node.start();
    await cluster.healthy();
    return rebuilt;
  }

  async function start(nodes: SimNode[]) {
    for (const node of [...cluster.managers, ...cluster.metas, ...nodes]) node.start();
    await world.advance(8000);
    // The first call only finds that the old manager's connection is dead.
    const status = await world.run(async () => (await cluster.status()) ?? cluster.status());
    cluster.observer.routing.accept(status.routing);
    return (await connect({ patienceMs: 3000 })).files;
  }

  return { world, cluster, connect, cutPower, rebuildManager, rebuildMeta, start };
}

const filled = (length: number, byte: number) => Buffer.alloc(length, byte);
const namesIn = async (files, path = "/") => (await Array.fromAsync(files.readdir(path))).map(({ name }) => name);

test("what the lost tail wrote neither shows past a length nor stays behind, and its inode ids are not used again", async () => {
  const { world, cluster, connect, cutPower, rebuildManager, rebuildMeta } = await rig();
  const { files } = await connect();
  const lostInode = await world.run(async () => {
    for (const name of ["grown", "open", "deleted"]) await files.writeFile(`/${name}`, filled(10 * KiB, 1));
    const open = await files.open("/open", "r+");
    await world.sleep(3000);
    await open.write(filled(40 * KiB, 2), 10 * KiB);
    await open.sync();
    const grown = await files.open("/grown", "r+");
    await grown.write(filled(40 * KiB, 2), 10 * KiB);
    await grown.close();
    await files.writeFile("/born", filled(50 * KiB, 3));
    await files.rm("/deleted");
    return (await files.stat("/born")).ino;
  });
  cutPower();
  await rebuildManager();
  expect(await rebuildMeta()).toMatchObject({ trimmed: 2, orphans: 1 });
  expect(cluster.metaKv.dump().filter(({ key }) => /^(SESS|HNDL)/.test(key))).toEqual([]);

  const after = (await connect()).files;
  await world.run(async () => {
    expect(await namesIn(after)).toEqual(["deleted", "grown", "open"]);
    for (const name of ["deleted", "grown", "open"]) {
      await after.truncate(`/${name}`, 50 * KiB);
      expect((await after.readFile(`/${name}`)).equals(filled(50 * KiB, 0).fill(1, 0, 10 * KiB))).toBe(true);
      await after.rm(`/${name}`);
    }
    await after.mkdir("/new");
    expect((await after.stat("/new")).ino).toBeGreaterThan(lostInode);
  });
  await cluster.until(() => chunksWithData(cluster) === 0, 10_000);
});

test("a file in the trash keeps its chunks", async () => {
  const { world, cluster, connect, cutPower, rebuildMeta } = await rig({ meta: {} });
  const { files } = await connect();
  await world.run(files.writeFile("/a", filled(40 * KiB, 1)).then(() => files.rm("/a")));
  await world.advance(3000);
  cutPower();
  expect(await rebuildMeta()).toMatchObject({ trimmed: 0, orphans: 0 });
  await world.advance(3000);
  expect(chunksWithData(cluster)).toBe(3 * 3);
});

test("deletes free a disk that has no room for the rebuild's checkpoint, and a second rebuild knows of them", async () => {
  const { world, cluster, connect, cutPower, rebuildMeta } = await rig({ mirror: { pieceBytes: 64 * KiB } });
  const { files } = await connect();
  await world.run(async () => {
    for (let i = 0; i < 600; i++) await files.symlink("x".repeat(4000), `/link-${i}`);
    await files.writeFile("/big", filled(48 * KiB, 1));
    await world.sleep(3000);
  });
  // The simulated disks' own reserve is far smaller than a real one.
  const room = vi.spyOn(Replica.prototype, "room", "get").mockReturnValue(0);
  onTestFinished(() => room.mockRestore());
  cutPower();
  const rebuilt = await rebuildMeta();
  await world.run((await connect()).files.rm("/big"));
  await cluster.until(() => chunksWithData(cluster) === 0, 20_000);
  expect(rebuilt.uncopied).toMatchObject({ code: "NoSpace" });
  cutPower();
  await expect(rebuildMeta()).rejects.toThrow(/doubt: .*since the last rebuild/);
});

test("a clean stop loses nothing", async () => {
  const { world, cluster, connect, cutPower, rebuildMeta } = await rig();
  const { files } = await connect();
  await world.run(files.writeFile("/last", "word").then(() => checkMirror(cluster)));
  cutPower();
  await rebuildMeta();
  expect(await world.run((await connect()).files.readFile("/last", "utf8"))).toBe("word");
});

test.each([1, 2, 3, 4])("losses at any moment, one after another, leave no wrong byte, seed %i", async (seed) => {
  const mirror = { ...LAGGING, lagMs: 100 };
  const { world, cluster, connect, cutPower, rebuildManager, rebuildMeta } = await rig({ metas: 2, mirror }, seed);
  const { random } = world;
  const settled = new Map<string, number>();
  let made = 0;
  for (let loss = 0; loss < 3; loss++) {
    cluster.metaKv.faults.unknownChance = 0.05;
    const { files } = await connect();
    const work = async () => {
      for (;;) {
        const byte = 1 + (++made % 255);
        const path = `/${made}-${byte}`;
        await files.writeFile(path, filled(40 * KiB, byte));
        if (random.chance(0.3)) await files.truncate(path, 20 * KiB);
        if (random.chance(0.4)) await files.rm(path);
        else settled.set(path, world.now);
        await world.sleep(random.between(0, 150));
      }
    };
    for (let i = 0; i < 2; i++) void work();
    await world.advance(random.between(1500, 3000));
    cutPower();
    for (const [path, at] of settled) if (at > world.now - 200) settled.delete(path);
    if (random.chance(0.5)) await rebuildManager();
    await rebuildMeta();
  }

  const { files } = await connect();
  await world.run(async () => {
    const paths = (await namesIn(files)).map((name) => `/${name}`);
    expect(settled.size).toBeGreaterThan(20);
    expect(paths).toEqual(expect.arrayContaining([...settled.keys()]));
    for (const path of paths) {
      const { size } = await files.stat(path);
      if (settled.has(path)) expect(size).toBeGreaterThan(0);
      await files.truncate(path, 48 * KiB);
      const expected = filled(48 * KiB, 0).fill(Number(path.split("-")[1]), 0, size);
      expect((await files.readFile(path)).equals(expected), path).toBe(true);
      await files.rm(path);
    }
  });
  await cluster.until(() => chunksWithData(cluster) === 0, 10_000);
});

/** The third node has missed an overwrite, and its disk says that it serves. */
async function withStaleNode() {
  const scene = await rig();
  const { files } = await scene.connect();
  const [first, second, stale] = scene.cluster.storage;
  await scene.world.run(async () => {
    await files.writeFile("/a", filled(48 * KiB, 1));
    stale.kill();
    await files.writeFile("/a", filled(48 * KiB, 2));
  });
  scene.cutPower();
  const read = async (from) => [...new Set(await scene.world.run(from.readFile("/a")))];
  return { ...scene, first, second, stale, read };
}

test("a stale replica is not the source, though it is back first and one complete copy is gone", async () => {
  const { world, cluster, first, second, stale, rebuildManager, start, read } = await withStaleNode();
  first.devices[0].empty();
  await rebuildManager();
  await expect(read(await start([stale, first]))).rejects.toThrow(/unavailable/);
  expect(await read(await start([second]))).toEqual([2]);
  await cluster.healthy();
  await world.run(() => checkReplicasAgree(cluster));
});

test("a replica that may be stale is the source only with consent, and those that return are made like it", async () => {
  const { world, cluster, first, second, stale, rebuildManager, start } = await withStaleNode();
  await expect(rebuildManager([stale])).rejects.toThrow(/doubt: .*3 of the 3 chains.*storage-1.*storage-2/);
  await rebuildManager([stale], () => {});
  await start([stale]);
  expect(cluster.routing.chains.map(({ id }) => cluster.members(id)[0])).toEqual([stale, stale, stale]);
  await start([first, second]);
  await cluster.healthy();
  await world.run(() => checkReplicasAgree(cluster));
});

test("a chain none of whose disks is there keeps its place, and waits", async () => {
  const { cluster, cutPower, rebuildManager, start } = await rig({ replicas: 1 });
  const { tables } = cluster.routing;
  cutPower();
  cluster.storage[0].devices[0].empty();
  await rebuildManager();
  await start(cluster.storage);
  expect(cluster.routing.tables).toEqual(tables);
  expect(cluster.routing.chains.map(({ targets }) => targets[0].state)).toEqual(["lastsrv", "serving", "serving"]);
});
