import { expect, test } from "vitest";
import { Fault } from "../../src/core/errors.ts";
import { Abandonment } from "../../src/files/abandon.ts";
import { askManager } from "../../src/files/ask-manager.ts";
import { chunkKey, fenceKey, stripeChains } from "../../src/placement/stripe.ts";
import { abandonChain } from "../../src/protocol/manager.ts";
import { surveyChain } from "../../src/protocol/meta.ts";
import { outcome } from "../meta/rig.ts";
import { SimCluster } from "../sim/cluster.ts";
import { World } from "../sim/world.ts";
import { CHUNK, create, tap } from "./rig.ts";

const CHAINS = 3;
const filled = (length, byte = 7) => Buffer.alloc(length, byte);

function scenario(name, script) {
  test(name, async () => {
    const world = new World(1);
    const sim = await SimCluster.start(world, { chunkSize: CHUNK });
    const user = tap(await sim.connect("user", { reportDelayMs: 3_600_000 }));
    const admin = tap(await sim.connect("admin", { role: "admin" }));
    const { chains } = sim.routing.tables[0];
    expect(chains).toHaveLength(CHAINS);
    const until = async (holds) => {
      while (!(await holds())) await world.sleep(100);
    };
    const rig = {
      world,
      sim,
      user,
      admin,
      chains,
      files: user.cluster,
      healthy: () => until(async () => (await sim.status())?.healthy),
      async abandon(chain, by = admin) {
        const { heir } = await askManager(by.link, abandonChain, { chain });
        return new Abandonment(by.link, chain).carryOut(heir);
      },
      async abandonAll() {
        for (const chain of chains) await rig.abandon(chain);
        await rig.healthy();
      },
      async restart(nodes, blank = false) {
        for (const node of nodes) {
          node.kill();
          if (blank) node.devices[0].empty();
          node.start();
        }
        await world.sleep(5000);
      },
      emptyDisks: () => rig.restart(sim.storage, true),
      async takeDown(node) {
        node.kill();
        await world.sleep(5000);
      },
      chainOf: (inode, chunk) => stripeChains(inode.file.layout, sim.routing.tables[0])[chunk % CHAINS],
      /** For each chunk, its bytes' one value, or the fault of reading it. */
      async chunksOf(path) {
        const file = await user.cluster.open(path);
        const { size } = await file.stat();
        const found = [];
        for (let at = 0; at < size; at += CHUNK) {
          const into = filled(Math.min(CHUNK, size - at), 0xcc);
          const code = await outcome(file.read(into, at));
          found.push(code === "ok" ? [...new Set(into)].join() : code);
        }
        await file.close();
        return found;
      },
    };
    await world.run(() => script(rig), 3_600_000);
  });
}

const LOST = "BadChecksum";

scenario("a preview names every damaged file, and changes nothing", async ({ files, user, admin, sim, ...rig }) => {
  await files.mkdir("/d");
  await files.writeFile("/d/big", filled(7 * CHUNK + 5));
  await files.link("/d/big", "/twin");
  await files.writeFile("/empty", "");
  const unnamed = await create(user, "unnamed");
  await unnamed.write(0, filled(CHAINS * CHUNK));
  await unnamed.sync();
  await files.rm("/unnamed");
  const big = await user.client.getattr((await files.stat("/twin")).ino);
  const abandonment = new Abandonment(admin.link, rig.chainOf(big, 7));
  expect(await outcome(abandonment.preview())).toBe("InUse");

  await rig.emptyDisks();
  const state = () => [sim.routing.version, sim.metaKv.dump().filter(({ key }) => key.startsWith("INOD"))];
  const before = state();
  const listed = [];
  for await (const file of abandonment.name((await abandonment.preview()).damage)) listed.push(file);
  expect(listed).toEqual([
    { inode: big.id, lostBytes: 2 * CHUNK + 5, path: "/twin" },
    { inode: big.id, lostBytes: 2 * CHUNK + 5, path: "/d/big" },
    { inode: unnamed.inode.id, lostBytes: CHUNK, path: undefined },
  ]);
  expect(state()).toEqual(before);
  const { address } = sim.metas[0];
  const request = { chain: 1, from: "", revoke: true };
  expect(await outcome(user.link.caller.call(address, surveyChain, request, { timeoutMs: 1000 }))).not.toBe("ok");
});

scenario("with all disks emptied, lost ranges read as errors until they are written", async ({ files, ...rig }) => {
  await files.writeFile("/f", filled(3 * CHUNK + 5));
  await files.writeFile("/replaced", filled(2 * CHUNK));
  await files.writeFile("/unlinked", filled(CHUNK));
  const unlinked = await files.open("/unlinked");
  await files.rm("/unlinked");
  await rig.emptyDisks();
  await rig.abandonAll();
  expect(await rig.chunksOf("/f")).toEqual([LOST, LOST, LOST, LOST]);
  expect(await outcome(unlinked.read(filled(1), 0))).toBe(LOST);

  const file = await files.open("/f", "r+");
  await file.write(filled(CHUNK, 8), CHUNK);
  await file.write(filled(10, 8), 2 * CHUNK);
  await file.write(filled(5, 9), 3 * CHUNK);
  await file.close();
  expect(await rig.chunksOf("/f")).toEqual([LOST, "8", LOST, "9"]);
  await files.writeFile("/replaced", "new");
  await files.truncate("/replaced", 2 * CHUNK);
  expect(await rig.chunksOf("/replaced")).toEqual(["110,101,119,0", "0"]);
});

scenario("more files and chunks than one page or update holds are all marked", async ({ files, user, ...rig }) => {
  await files.writeFile("/sparse", "x");
  await files.truncate("/sparse", 900 * CHUNK);
  await Promise.all(Array.from({ length: 1100 }, (_, i) => files.symlink("target", `/link-${i}`)));
  await files.writeFile("/last", "x");
  await rig.emptyDisks();
  await rig.abandonAll();
  expect(await rig.chunksOf("/last")).toEqual([LOST]);
  const marks = await Promise.all(rig.chains.map((chain) => user.link.chains.list(chain, "F", "G", 1024)));
  expect(marks.flat()).toHaveLength(901);
});

scenario("an heir carries on with nothing lost", async ({ files, sim, user, admin, ...rig }) => {
  await files.writeFile("/f", filled(CHAINS * CHUNK));
  const writer = await create(user, "open");
  await writer.write(0, filled(CHAINS * CHUNK, 8));
  await rig.world.sleep(1000);
  for (const node of sim.storage) await rig.takeDown(node);
  const [first, heir, last] = sim.storage;
  await rig.restart([heir]);
  await rig.restart([first, last], true);
  for (const chain of rig.chains) {
    const unharmed = { heir: heir.id, absentHeirs: [], damage: new Map() };
    expect(await new Abandonment(admin.link, chain).preview()).toEqual(unharmed);
    expect(await rig.abandon(chain)).toEqual(unharmed);
  }
  await writer.close();
  expect(await rig.chunksOf("/f")).toEqual(["7", "7", "7"]);
  expect(await rig.chunksOf("/open")).toEqual(["8", "8", "8"]);
});

scenario("neither a stale copy nor one that comes back shows its data", async ({ files, sim, ...rig }) => {
  const [stale, ...rest] = sim.storage;
  await files.writeFile("/f", filled(CHAINS * CHUNK, 1));
  await files.writeFile("/cut", filled(900 * CHUNK, 1));
  await rig.takeDown(stale);
  await files.writeFile("/f", filled(CHAINS * CHUNK, 2), { flag: "r+" });
  await files.truncate("/cut", 0);
  for (const node of rest) node.kill();
  await rig.restart([stale]);
  for (const chain of rig.chains) expect((await rig.abandon(chain)).heir).toBeUndefined();
  expect(await rig.chunksOf("/f")).toEqual([LOST, LOST, LOST]);
  await files.truncate("/cut", 900 * CHUNK);
  expect((await files.readFile("/cut")).equals(filled(900 * CHUNK, 0))).toBe(true);

  await rig.restart(rest);
  await rig.healthy();
  await rig.takeDown(stale);
  expect(await rig.chunksOf("/f")).toEqual([LOST, LOST, LOST]);
});

for (const call of ["currentRouting", "update", "surveyChain", "reopenChain"]) {
  scenario(`a run that ends at its ${call} can be run again`, async ({ files, admin, ...rig }) => {
    await files.writeFile("/f", filled(CHAINS * CHUNK));
    await rig.emptyDisks();
    admin.failNext(call, new Fault("Closed", "interrupted"));
    expect(await outcome(rig.abandon(rig.chains[0]))).toBe("Closed");
    expect((await new Abandonment(admin.link, rig.chains[0]).preview()).damage.size).toBe(1);
    await rig.abandonAll();
    expect(await rig.chunksOf("/f")).toEqual([LOST, LOST, LOST]);
  });
}

for (const call of ["update", "surveyChain"]) {
  scenario(`a run that stalls at its ${call} spares what follows another run`, async ({ files, admin, ...rig }) => {
    await files.writeFile("/lost", filled(CHAINS * CHUNK));
    await files.writeFile("/restored", filled(CHAINS * CHUNK));
    await rig.emptyDisks();
    const letGo = admin.hold(call, 1);
    const stalled = rig.abandon(rig.chains[0]);
    await rig.world.sleep(1000);
    await rig.abandonAll();
    await files.writeFile("/restored", filled(CHAINS * CHUNK, 8));
    letGo();
    await stalled;
    expect(await rig.chunksOf("/lost")).toEqual([LOST, LOST, LOST]);
    expect(await rig.chunksOf("/restored")).toEqual(["8", "8", "8"]);
  });
}

scenario("a write that was acknowledged but not reported fails its writer", async ({ files, user, ...rig }) => {
  const [syncing, closing, reading] = [await create(user, "a"), await create(user, "b"), await create(user, "c")];
  for (const handle of [syncing, closing, reading]) await handle.write(0, filled(CHUNK));
  await rig.world.sleep(1000);
  await rig.emptyDisks();
  await rig.abandonAll();
  await expect(syncing.sync()).rejects.toThrow(/abandoned/);
  await expect(closing.close()).rejects.toThrow(/abandoned/);
  expect(await reading.read(0, filled(CHUNK))).toBe(0);
  for (const path of ["/a", "/b", "/c"]) {
    expect(await rig.chunksOf(path)).toEqual([]);
    await files.writeFile(path, filled(CHUNK, 8), { flag: "a" });
    expect(await rig.chunksOf(path)).toEqual(["8"]);
  }
});

scenario("old writers are shut out from the moment that the chain reopens", async ({ files, user, admin, ...rig }) => {
  const inodes = [];
  for (const name of ["cut", "deleted", "open"]) {
    const handle = await create(user, name);
    await handle.write(0, filled(CHAINS * CHUNK));
    await handle.sync();
    inodes.push(handle.inode);
    if (name === "open") continue;
    await handle.close();
    await files.truncate(`/${name}`, 1);
  }
  await files.rm("/deleted");
  await rig.world.sleep(3000);
  await rig.emptyDisks();
  const [chain] = rig.chains;
  const letGo = admin.hold("reopenChain");
  const run = rig.abandon(chain);
  await rig.world.sleep(3000);
  rig.sim.metas[0].kill();
  letGo();
  await run;
  for (const { id, file } of inodes) {
    const late = user.link.chains.update(
      chain,
      [{ kind: "write", key: chunkKey(id, 0), offset: 0, data: filled(1) }],
      [{ kind: "generation", key: fenceKey(id), generation: file.generation }],
    );
    expect(await outcome(late)).toBe("StaleFile");
  }
});
