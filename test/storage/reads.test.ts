import { describe, expect, test } from "vitest";
import { KiB } from "../../src/core/bytes.ts";
import { chunkKey } from "../../src/placement/stripe.ts";
import { CHAIN, STUCK_MS, scene, track } from "./scene.ts";

describe("a chunk with a write in flight", () => {
  /** The tail has committed "new", and the others have not heard. */
  async function committedAtTheTailOnly(shape = {}) {
    const at = await scene(shape);
    await at.run(at.put("k", "old"));
    await at.run(at.readAt(at.tail, "k"));
    at.world.network.partition(at.tail.id, at.middle.id);
    at.written = track(at.put("k", "new"));
    await at.world.advance(50);
    expect(at.written.state).toBe("pending");
    expect(await at.run(at.readAt(at.tail, "k"))).toBe("new");
    return at;
  }

  test("is read as the tail has it", async () => {
    const { run, readAt, head, count } = await committedAtTheTailOnly();
    expect(await run(readAt(head, "k"))).toBe("new");
    expect(count("read_dirty")).toBe(1);
  });

  test("is listed as the tail has it", async () => {
    const { run, chains, tail } = await committedAtTheTailOnly();
    const { version } = tail.replica(CHAIN).store.get("k");
    expect(await run(chains.list(CHAIN, "k", "l", 1))).toMatchObject([{ version }]);
  });

  test("is not read by a target that cannot reach the tail, unless the read is relaxed", async () => {
    const { run, readAt, middle } = await committedAtTheTailOnly();
    expect(await run(readAt(middle, "k", "relaxed"))).toBe("old");
    expect(await run(readAt(middle, "k"))).toBe("NotServing");
  });

  test("does not go back when the tail dies and its predecessor takes over", async () => {
    const { run, world, readAt, cut, untilState, head, middle, tail } = await committedAtTheTailOnly();
    tail.kill();
    await world.advance(1900);
    cut(head, [middle]);
    await untilState(tail, "offline");
    await world.advance(20);
    expect(middle.replica(CHAIN).post.chain.version).toBe(2);
    expect(await run(readAt(middle, "k"))).toBe("NotServing");
    world.network.heal();
    await world.advance(300);
    expect(await run(readAt(middle, "k"))).toBe("new");
  });

  test("does not go back when the tail loses its commit mark", async () => {
    const { run, world, readAt, head, tail } = await committedAtTheTailOnly({ sizes: { lazyMs: 10_000 } });
    tail.cutPower("drop");
    world.network.heal();
    tail.start();
    const seen = new Set();
    for (let i = 0; i < 200; i++) {
      for (const node of [head, tail]) seen.add(await run(readAt(node, "k").catch(() => "NotServing")));
    }
    expect([...seen].sort()).toEqual(["NotServing", "new"]);
  });
});

describe("leases", () => {
  test("reads spread over every serving target", async () => {
    const { run, put, get, members } = await scene({ sizes: { smallBytes: 512 } });
    const keys = Array.from({ length: 60 }, (_, index) => chunkKey(7, 16 * index));
    await run(Promise.all(keys.map((key) => put(key, "x".repeat(8 * KiB)))));
    const before = members.map(({ devices }) => devices[0].counts.readBytes);
    for (const key of keys) await run(get(key));
    members.forEach(({ devices }, i) => {
      expect((devices[0].counts.readBytes - before[i]) / (8 * KiB)).toBeGreaterThan(10);
    });
  });

  test("reads of one hot chunk spill over to every serving target", async () => {
    const { run, put, get, members } = await scene({ sizes: { smallBytes: 512 } });
    await run(put("k", "x".repeat(8 * KiB)));
    const before = members.map(({ devices }) => devices[0].counts.readBytes);
    await run(Promise.all(Array.from({ length: 64 }, () => get("k"))));
    expect(members.map(({ devices }, i) => devices[0].counts.readBytes > before[i])).toEqual([true, true, true]);
  });

  test.each([0, 1, 2])("target %i, cut off, never answers after the chain has gone on without it", async (place) => {
    const { run, world, put, readAt, cut, cluster, members } = await scene();
    const node = members[place];
    await run(put("k", "old"));
    cut(node, cluster.nodes);
    await run(put("k", "new"));
    expect(await run(readAt(node, "k"))).toBe("NotServing");
    expect(await run(readAt(node, "missing"))).toBe("NotServing");
    world.network.heal();
    await cluster.healthy();
    expect(await run(readAt(node, "k"))).toBe("new");
  });

  test("a target cut off from the manager alone learns from its siblings that it must not answer", async () => {
    const { run, put, readAt, cut, untilState, tail, manager } = await scene();
    await run(put("k", "old"));
    cut(tail, [manager]);
    await untilState(tail, "offline");
    await run(put("k", "new"));
    expect(await run(readAt(tail, "k"))).toBe("NotServing");
  });

  test("a target that the chain has gone on without lists nothing", async () => {
    const { run, put, listAt, cut, untilState, tail, manager } = await scene();
    await run(put("k1", "v"));
    expect(await run(listAt(tail, "k", "l"))).toMatchObject([{ key: "k1" }]);
    cut(tail, [manager]);
    await untilState(tail, "offline");
    await run(put("k2", "v"));
    await expect(run(listAt(tail, "k", "l"))).rejects.toMatchObject({ code: "StaleChain" });
  });

  test("a paused target does not answer from the lease that it had", async () => {
    const { run, world, put, readAt, cut, tail, manager } = await scene();
    await run(put("k", "old"));
    tail.process.pause();
    cut(tail, [manager]);
    await run(put("k", "new"));
    const late = readAt(tail, "k");
    await world.advance(5);
    tail.process.resume();
    expect(await run(late)).toBe("NotServing");
  });

  test("the lease is checked when the data has been fetched", async () => {
    const { run, world, put, readAt, cut, cluster, tail } = await scene({ sizes: { smallBytes: 512 } });
    await run(put("k", "old".repeat(KiB)));
    await run(readAt(tail, "k"));
    tail.devices[0].latencyMs = 50;
    const slow = readAt(tail, "k");
    await world.advance(1);
    tail.process.pause();
    cut(tail, cluster.nodes);
    await run(put("k", "new"));
    tail.process.resume();
    expect(await run(slow)).toBe("NotServing");
  });

  test("a new lease does not cover a read that began under an older chain version", async () => {
    const { run, world, put, readAt, cut, cluster, tail } = await scene();
    await run(put("k", "old"));
    cut(tail, cluster.nodes);
    await run(put("k", "new"));
    // The fetch ends only once the target holds a lease again.
    const { store, node } = tail.replica(CHAIN);
    const read = store.read.bind(store);
    const fetches = [];
    store.read = (key, offset, length, verify, done) =>
      read(key, offset, length, verify, (bytes) => fetches.push(() => done(bytes)));
    const slow = readAt(tail, "k");
    await cluster.until(() => fetches.length > 0, 1000, 1);
    world.network.heal();
    await cluster.until(() => node.isLeased(), 5000, 1);
    for (const end of fetches) end();
    expect(await run(slow)).toBe("NotServing");
  });

  test("a lease counts from when its heartbeat was sent", async () => {
    const { run, world, put, readAt, cut, tail, head, middle, manager } = await scene();
    await run(put("k", "old"));
    // The answers to the last heartbeats wait in the network, and arrive just before their deadline.
    world.network.partition(manager.id, tail.id);
    await world.advance(300);
    cut(tail, [manager, head, middle]);
    await world.advance(1500);
    tail.process.pause();
    manager.process.pause();
    world.network.heal(manager.id, tail.id);
    await world.advance(2);
    world.network.partition(manager.id, tail.id);
    for (const { process } of [tail, manager]) process.resume();
    await run(put("k", "new"));
    expect(await run(readAt(tail, "k"))).toBe("NotServing");
  });

  test("a target whose clock runs 4% slow still stops before the chain goes on", async () => {
    const { run, world, put, cut, cluster, tail, untilState, chain } = await scene();
    tail.kill();
    tail.clock = { clockRate: 0.96 };
    tail.start();
    await world.advance(5000);
    await run(put("k", "old"));
    expect(chain().version).toBe(1);
    const { node } = tail.replica(CHAIN);
    const heardAt = world.now;
    node.announce();
    await world.advance(2);
    cut(tail, cluster.nodes);
    await cluster.until(() => !node.isLeased(), 5000, 1);
    expect(world.now - heardAt).toBeLessThan(2000);
    await untilState(tail, "offline");
  });

  test("with the manager and the KV down, reads and writes go on, even over new connections", async () => {
    const { run, world, put, get, readAt, cluster, members, manager, count } = await scene();
    manager.kill();
    cluster.managerKv.faults.down = true;
    await world.advance(10_000);
    await run(put("k", "new"));
    for (const node of members) expect(await run(readAt(node, "k"))).toBe("new");
    expect(count("read_without_lease")).toBe(3);
    world.network.breakConnections(members[1].id);
    await run(put("k", "end"));
    expect(await run(get("k"))).toBe("end");
  });

  test("a stuck disk stops no heartbeat, and earns no vote", async () => {
    const { world, put, chain, middle, count } = await scene();
    middle.devices[0].latencyMs = STUCK_MS;
    track(put("k", "v"));
    await world.advance(20_000);
    expect(chain().version).toBe(1);
    expect(count("manager_lease_withheld")).toBe(0);
  });
});

test("a read of a chain with no target left is an error after the stated time, not a hole", async () => {
  const { run, world, put, get, members } = await scene();
  await run(put("k", "v"));
  for (const node of members) node.kill();
  const began = world.now;
  await expect(run(get("k"))).rejects.toMatchObject({ code: "Unavailable" });
  expect(world.now - began).toBeGreaterThanOrEqual(60_000);
  expect(world.now - began).toBeLessThan(63_000);
});

test.each(["kill", "cutPower"])("reads stall for under 3 s when a node meets a %s", async (fate) => {
  const { run, world, put, get, readerOf } = await scene();
  await run(put("k", "v"));
  await run(get("k"));
  readerOf("k")[fate]();
  const began = world.now;
  for (let i = 0; i < 20; i++) expect(await run(get("k"))).toBe("v");
  expect(world.now - began).toBeLessThan(3000);
});

test("reads of a dirty chunk stall for under 3 s when the tail falls silent", async () => {
  // The delay walks the reads' questions to the tail across the moment that it leaves the chain.
  for (let delayMs = 0; delayMs < 1000; delayMs += 125) {
    const { run, world, put, readAt, head, tail } = await scene();
    await run(put("k", "old"));
    tail.process.pause();
    const began = world.now;
    track(put("k", "new"));
    await world.advance(1200 + delayMs);
    await run(Promise.all([readAt(head, "k"), readAt(head, "k")]));
    expect(world.now - began).toBeLessThan(3000);
  }
});
