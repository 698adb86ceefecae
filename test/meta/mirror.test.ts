/** The second copy of a store whose keys and values mean nothing, on real chains in the simulated world. */
import { expect, test } from "vitest";
import { KiB } from "../../src/core/bytes.ts";
import { sleep } from "../../src/core/clock.ts";
import { expectFault, Fault } from "../../src/core/errors.ts";
import { END_OF_DATA } from "../../src/kv/journal.ts";
import { type Kv, transact } from "../../src/kv/kv.ts";
import { Mirror, mirrorTools } from "../../src/meta/mirror.ts";
import { takeCheckpoint } from "../../src/meta/mirror-checkpoint.ts";
import { pieceKey } from "../../src/meta/mirror-format.ts";
import { restore } from "../../src/meta/mirror-restore.ts";
import { Shelf } from "../../src/meta/mirror-shelf.ts";
import { abandonChain, reopenChain } from "../../src/protocol/manager.ts";
import { checkReplicasAgree, mirrorPieces } from "../sim/checks.ts";
import { type Shape, SimCluster } from "../sim/cluster.ts";
import { FakeKv } from "../sim/kv.ts";
import { World } from "../sim/world.ts";

const SETTINGS = { lagMs: 100, pieceBytes: KiB, minLogBytes: 32 * KiB };
/** Each node is a chain of its own, so that chains die alone. */
const LONE_CHAINS = { replicas: 1 };

const dataOf = (store: FakeKv) =>
  store
    .dump()
    .filter(({ key }) => key < END_OF_DATA)
    .map(({ key, value }) => `${key}=${value.toString("hex")}`)
    .join();

function refuse(reason: string): never {
  throw new Error(`doubt: ${reason}`);
}

async function rig(seed = 1, shape: Partial<Shape> = {}) {
  const world = new World(seed);
  const { random } = world;
  const cluster = await SimCluster.start(world, { metas: 0, ...shape });
  const store = new FakeKv();
  const history = [""];
  store.onCommit = () => history.push(dataOf(store));
  const admin = await cluster.connect("admin", { role: "admin", patienceMs: 10_000 });
  const shelf = new Shelf(admin.link.chains, admin.link.routing);
  let services = 0;

  /** The world must be running for all of these. */
  async function serve({ onDuty = true, on = store } = {}) {
    const { process, link } = cluster.spawnClient(`service-${++services}`, { role: "meta", patienceMs: 2500 });
    const { host } = process;
    const own = new Shelf(link.chains, link.routing);
    const mirror = await Mirror.open(host, on.connect(host), own, () => onDuty, SETTINGS);
    const key = () => `k${random.below(60)}`;
    const change = () =>
      transact(host, mirror.kv, async (transaction) => {
        for (let i = 0; i < 3; i++) transaction.set(key(), random.buffer(1 + random.below(40)));
        transaction.add("count", 1);
        if (random.chance(0.3)) transaction.clear(key());
        if (random.chance(0.02)) transaction.clearRange("k1", "k3");
      });
    const work = async (count: number) => {
      for (let i = 0; i < count; i++) await change().then(() => mirror.secured());
    };
    return { process, host, mirror, change, work };
  }

  async function restored(doubt: (reason: string) => void = refuse) {
    const fresh = new FakeKv();
    await restore(admin.process.host, shelf, fresh.connect(admin.process.host), doubt);
    return dataOf(fresh);
  }

  async function backUp() {
    const backup = new FakeKv();
    const { host } = admin.process;
    const pairs = store.dump();
    // The journal is turned on last, so that the copying adds no row.
    for (const some of [pairs.filter(({ key }) => key < END_OF_DATA), pairs.filter(({ key }) => key >= END_OF_DATA)]) {
      await transact(host, backup.connect(host), async (transaction) => {
        for (const { key, value } of some) transaction.set(key, value);
      });
    }
    return backup;
  }

  const holder = async () => cluster.members((await shelf.all())[0].chain)[0];
  return { world, cluster, store, history, admin, shelf, serve, restored, backUp, holder };
}

test.each([1, 2, 3, 4, 5, 6])(
  "the copy is a prefix of the history, with all that was secured, seed %i",
  async (seed) => {
    const { world, cluster, store, history, shelf, serve, restored } = await rig(seed, { nodes: 4, replicas: 2 });
    const { random } = world;
    Object.assign(store.faults, { unknownChance: 0.1, conflictChance: 0.05, maxDelayMs: 3 });
    let secured = 0;
    const busy = async () => {
      const service = await serve();
      void (async () => {
        for (;;) {
          await service.change().catch(expectFault);
          await sleep(service.host.clock, random.between(0, 120));
          if (!random.chance(0.3)) continue;
          const commits = history.length - 1;
          await service.mirror.secured().then(() => (secured = Math.max(secured, commits)), expectFault);
        }
      })();
      return service.process;
    };

    for (let round = 0; round < 3; round++) {
      await world.run(async () => {
        const processes = [await busy(), await busy(), await busy()];
        for (let fault = 0; fault < 8; fault++) {
          await world.sleep(random.between(0, 1200));
          const place = random.below(processes.length);
          const victim = processes[place];
          const node = random.pick(cluster.storage);
          if (random.chance(0.5)) {
            victim.pause();
            world.after(random.between(0, 4000), () => victim.resume());
          } else if (random.chance(0.7)) {
            victim.kill();
            processes[place] = await busy();
          } else {
            node.cutPower();
            world.after(random.between(0, 4000), () => node.start());
          }
        }
        for (const process of processes) process.kill();
        await world.sleep(4000);
      });
      await cluster.healthy();
      expect(history.lastIndexOf(await world.run(() => restored()))).toBeGreaterThanOrEqual(secured);
    }
    expect(secured).toBeGreaterThan(100);
    expect((await world.run(shelf.all())).some(({ name }) => name.kind === "seal")).toBe(true);
  },
);

test("a commit arrives within the lag, a dead service's within a round, and an idle store writes nothing", async () => {
  const { world, cluster, store, serve, restored } = await rig();
  await world.run(async () => {
    const [first] = [await serve(), await serve({ onDuty: false })];
    await first.work(1);
    await first.change();
    await world.sleep(120);
    expect(await restored()).toBe(dataOf(store));
    await first.change();
    first.process.kill();
    await world.sleep(1020);
    expect(await restored()).toBe(dataOf(store));

    const state = () => [store.commits, cluster.storage.flatMap(({ replicas }) => replicas.map(({ log }) => log.last))];
    const before = state();
    await world.sleep(30_000);
    expect(state()).toEqual(before);
  });
});

test("a service that stops ships all, though its background work is still committing", async () => {
  const { world, store, serve, restored } = await rig();
  await world.run(async () => {
    const service = await serve();
    const work = (async () => {
      for (;;) await service.change();
    })().catch(expectFault);
    await world.sleep(20);
    await service.mirror.close();
    expect(await work).toMatchObject({ code: "Closed" });
    expect(await restored()).toBe(dataOf(store));
  });
});

test("the copy and the journal stay small, however much changes", async () => {
  const { world, cluster, store, serve, restored } = await rig();
  await world.run(async () => {
    const service = await serve();
    await service.work(500);
    await world.sleep(3000);
    expect(mirrorPieces(cluster)).toBeLessThan(3 * 16);
    expect(store.dump().filter(({ key }) => key >= END_OF_DATA)).toHaveLength(2);
    expect(await restored()).toBe(dataOf(store));
    await checkReplicasAgree(cluster);
  });
});

test("when its chain dies, the log goes on elsewhere, and the copy is made whole again without it", async () => {
  const { world, store, serve, restored, holder } = await rig(1, LONE_CHAINS);
  await world.run(async () => {
    const service = await serve();
    await service.work(3);
    (await holder()).kill();
    const began = world.now;
    await service.work(1);
    expect(world.now - began).toBeLessThan(3000);
    await world.sleep(3000);
    expect(service.mirror.warning).toBeUndefined();
    await expect(restored()).rejects.toThrow(/doubt: .*chains that do not serve/);
    expect(await restored(() => {})).toBe(dataOf(store));
  });
});

test("a chain that is wiped while no service runs is noticed, and a rebuild before that is refused", async () => {
  const { world, cluster, store, admin, shelf, serve, restored, holder } = await rig(1, LONE_CHAINS);
  await world.run(async () => {
    const service = await serve();
    await service.work(3);
    service.process.kill();
    const [{ chain }] = await shelf.all();
    const node = await holder();
    node.kill();
    node.devices[0].empty();
    node.start();
    await world.sleep(5000);
    await admin.link.manager.call(abandonChain, { chain, confirmed: {} });
    await world.sleep(1000);
    await admin.link.manager.call(reopenChain, { chain, abandonedAt: cluster.routing.chains[chain - 1].abandonedAt });
    await world.sleep(1000);
    await expect(restored()).rejects.toThrow(/cannot be used/);
    await serve();
    await world.sleep(1500);
    expect(await restored()).toBe(dataOf(store));
  });
});

test("with no chain that takes writes, securing fails in a way that passes, and the service says why", async () => {
  const { world, cluster, store, serve, restored } = await rig();
  const service = await world.run(() => serve());
  await world.run(async () => {
    await service.work(1);
    for (const node of cluster.storage.slice(1)) node.kill();
    const began = world.now;
    await expect(service.work(1)).rejects.toMatchObject({ code: "Busy" });
    expect(world.now - began).toBeLessThan(5100);
    expect(service.mirror.warning).toMatch(/falling behind/);
    for (const node of cluster.storage) node.start();
  });
  await cluster.healthy();
  await world.advance(1500);
  expect(service.mirror.warning).toBeUndefined();
  expect(await world.run(() => restored())).toBe(dataOf(store));
});

test("full disks take the log and a small checkpoint, and nothing else", async () => {
  const { world, cluster, store, admin, serve, restored } = await rig();
  await world.run(async () => {
    const service = await serve();
    for (const { devices } of cluster.storage) devices[0].fill(200 * KiB);
    await world.sleep(2000);
    const write = admin.link.chains.update(1, [{ kind: "write", key: "user", offset: 0, data: Buffer.alloc(KiB) }]);
    await expect(write).rejects.toMatchObject({ code: "NoSpace" });
    for (let i = 0; i < 10; i++) await service.work(10).then(() => world.sleep(1500));
    expect(mirrorPieces(cluster)).toBeLessThan(3 * 16);
    expect(await restored()).toBe(dataOf(store));
  });
});

test("a store that is older than its copy ships nothing over it", async () => {
  const { world, store, serve, restored } = await rig();
  await world.run(async () => {
    const service = await serve();
    await service.work(5);
    service.process.kill();
    const emptied = await serve({ on: new FakeKv() });
    await expect(emptied.work(1)).rejects.toThrow(/older than its second copy.*catena rebuild/);
    expect(await restored()).toBe(dataOf(store));
  });
});

test.each(["has caught up in rows", "is behind a checkpoint alone", "cannot reach the copy at first"])(
  "a backup that %s is known to be old",
  async (twist) => {
    const { world, store, admin, shelf, serve, restored, backUp, holder } = await rig(1, LONE_CHAINS);
    await world.run(async () => {
      const { host } = admin.process;
      const service = await serve();
      await service.work(2);
      await world.sleep(200);
      const backup = await backUp();
      await service.work(3);
      service.process.kill();
      if (twist.includes("checkpoint")) await takeCheckpoint(mirrorTools(host, store.connect(host), shelf));
      const node = await holder();
      if (twist.includes("reach")) node.kill();
      const old = await serve({ on: backup, onDuty: false });
      if (twist.includes("rows")) for (let i = 0; i < 5; i++) await old.change();
      if (twist.includes("reach")) {
        await world.sleep(4000);
        await old.work(1);
        node.start();
        await world.sleep(4000);
      }
      await expect(old.work(1)).rejects.toThrow(/older than its second copy/);
      if (!twist.includes("reach")) expect(await restored()).toBe(dataOf(store));
    });
  },
);

test("a store whose own disk is full still ships its backlog, once", async () => {
  const { world, cluster, store, serve, restored } = await rig();
  let full = false;
  const connect = store.connect.bind(store);
  store.connect = (host): Kv => {
    const kv = connect(host);
    const begin = () => {
      const attempt = kv.begin();
      const set = attempt.set.bind(attempt);
      attempt.set = (key, value) => {
        if (full) throw new Fault("NoSpace", "the disk is full");
        set(key, value);
      };
      return attempt;
    };
    return { ...kv, begin };
  };
  await world.run(async () => {
    const service = await serve();
    for (let i = 0; i < 30; i++) await service.change();
    full = true;
    await service.mirror.secured();
    expect(await restored()).toBe(dataOf(store));
    const updates = () => cluster.storage.flatMap(({ replicas }) => replicas.map(({ log }) => log.last));
    const before = updates();
    await world.sleep(3000);
    expect(updates()).toEqual(before);
    full = false;
    await world.sleep(1500);
    expect(store.dump().filter(({ key }) => key >= END_OF_DATA)).toHaveLength(2);
  });
});

test.each([
  ["part", "remove", /checkpoint is damaged or missing/],
  ["seal", "remove", /checkpoint is damaged or missing/],
  ["segment", "remove", /doubt: the log is damaged or missing/],
  ["part", "spoil", /part of its checkpoint is damaged/],
  ["seal", "spoil", /checkpoint is damaged or missing/],
  ["segment", "spoil", /doubt: the log is damaged or missing/],
  ["segment", "lose", /doubt: the log is damaged or missing/],
])("a %s that meets with %s is never skipped in silence", async (kind, harm, message) => {
  const { world, admin, shelf, serve, restored } = await rig();
  await world.run(async () => {
    const service = await serve();
    await service.work(20);
    await world.sleep(2500);
    await service.work(3);
    service.process.kill();
    const { name, chain, length } = (await shelf.all()).find(({ name }) => name.kind === kind);
    const key = pieceKey(name);
    const change = {
      remove: { kind: "remove", key },
      spoil: { kind: "write", key, offset: length - 1, data: Buffer.from("?") },
      lose: { kind: "lose", key, offset: 0, length },
    }[harm];
    await admin.link.chains.update(chain, [change]);
    await expect(restored()).rejects.toThrow(message);
  });
});
