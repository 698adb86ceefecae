/** The service among the real others: manager, storage and file client. */
import { expect, test } from "vitest";
import { KiB } from "../../src/core/bytes.ts";
import { SESSION_EXPIRY_MS } from "../../src/protocol/meta.ts";
import { SimCluster } from "../sim/cluster.ts";
import { World } from "../sim/world.ts";

const FENCE_LINGER_MS = 10_000;

async function start(seed = 1) {
  const world = new World(seed);
  const cluster = await SimCluster.start(world, { metas: 2, meta: { fenceLingerMs: FENCE_LINGER_MS, trashMs: 2000 } });
  /** The keys of files' chunks and fences, on every chain. */
  const stored = async () => {
    const lists = cluster.routing.chains.map(({ id }) => cluster.observer.chains.list(id, "F", "H", 1000));
    return (await Promise.all(lists)).flat().map(({ key }) => key);
  };
  return { world, cluster, stored, files: (await cluster.connect("client")).files };
}

test.each([1, 2, 3])("truncates and deletes survive dying services and leave nothing behind, seed %i", async (seed) => {
  const { world, cluster, stored, files } = await start(seed);
  cluster.metaKv.faults.unknownChance = 0.1;
  await world.run(async () => {
    for (let i = 0; i < 8; i++) {
      const data = world.random.buffer(100 * KiB);
      const kept = world.random.below(data.length);
      await files.writeFile(`/f${i}`, data);
      const victim = cluster.metas[i % 2];
      const restarted = world.sleep(world.random.between(0, 2)).then(async () => {
        victim.kill();
        await world.sleep(3000);
        victim.start();
      });
      await files.truncate(`/f${i}`, kept);
      await files.truncate(`/f${i}`, data.length);
      expect(data.fill(0, kept).equals(await files.readFile(`/f${i}`))).toBe(true);
      await restarted;
    }
    expect(await stored()).not.toEqual([]);
    for (let i = 0; i < 8; i++) await files.rm(`/f${i}`);
    await world.sleep(2 * FENCE_LINGER_MS);
    expect(await stored()).toEqual([]);
  });
});

test("what a killed client wrote past the length does not come back", async () => {
  const { world, cluster, stored, files } = await start();
  const doomed = await cluster.connect("doomed", { reportDelayMs: 60_000 });
  await world.run(async () => {
    const file = await doomed.files.open("/file", "w");
    await file.write(Buffer.alloc(64 * KiB, 1));
    await world.sleep(2000);
    doomed.process.kill();
    expect(await stored()).not.toEqual([]);
    await world.sleep(SESSION_EXPIRY_MS + 3000);
    await files.truncate("/file", 64 * KiB);
    expect(Buffer.alloc(64 * KiB).equals(await files.readFile("/file"))).toBe(true);
  });
});
