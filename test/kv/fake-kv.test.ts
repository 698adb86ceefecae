import { expect, test } from "vitest";
import { readCounter, transact } from "../../src/kv/kv.ts";
import { FakeKv } from "../sim/kv.ts";
import { World } from "../sim/world.ts";
import { kvContract } from "./contract.ts";
import { host } from "./workload.ts";

kvContract(async () => new FakeKv().connect(host));

function simulated(faults) {
  const world = new World(1);
  const store = new FakeKv(faults);
  const { host } = world.spawn("user");
  return { world, store, host, kv: store.connect(host) };
}

test("transact repeats a commit of unknown outcome, which may have been applied", async () => {
  const { world, host, kv } = simulated({ unknownChance: 0.3, conflictChance: 0.3 });
  for (let i = 0; i < 100; i++) await world.run(transact(host, kv, async (t) => t.add("n", 1)));
  const repeated = world.metrics.counts.get("fake_kv_unknown_applied");
  expect(repeated).toBeGreaterThan(0);
  expect(world.metrics.counts.get("fake_kv_unknown_dropped")).toBeGreaterThan(0);
  expect(readCounter(await transact(host, kv, (t) => t.get("n")))).toBe(100 + repeated);
});

test("transact waits out a short outage and gives up on a long one", async () => {
  const { world, store, host, kv } = simulated({ down: true });
  const write = () => world.run(transact(host, kv, async (t) => t.add("n", 1)));
  await expect(write()).rejects.toMatchObject({ code: "Unavailable" });
  world.after(1000, () => {
    store.faults.down = false;
  });
  await write();
  expect(store.commits).toBe(1);
});
