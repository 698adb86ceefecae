import { describe, expect, test } from "vitest";
import { Presence } from "../../src/chain/presence.ts";
import { TERM_MS } from "../../src/manager/election.ts";
import { abandonChain, clusterSpace, currentRouting, heartbeat } from "../../src/protocol/manager.ts";
import { CHAIN, scene, track } from "../storage/scene.ts";

const primaryOf = async ({ run, cluster }) => cluster.node((await run(cluster.status())).primary);

describe("leases", () => {
  test("a node that stops cleanly is dropped without waiting for its lease", async () => {
    const { run, world, put, tail } = await scene();
    await world.advance(3000);
    await run(tail.stop());
    await run(put("k", "v"), 1000);
  });

  test("a manager that was paused evicts nobody", async () => {
    for (const pauseMs of [2200, 2700, 10_000]) {
      const { world, chain, cluster, manager, head } = await scene();
      await world.advance(1000);
      // The head's heartbeats come through first, and would vouch for it alone.
      const delayed = cluster.storage.filter((node) => node !== head);
      for (const { id } of delayed) world.network.partition(id, manager.id);
      manager.process.pause();
      await world.advance(pauseMs);
      manager.process.resume();
      await world.advance(1000);
      world.network.heal();
      await world.advance(5000);
      expect(chain().version).toBe(1);
    }
  });

  test("a new manager waits out the leases of the one before", async () => {
    const { run, world, cut, put, readAt, cluster, manager, tail } = await scene();
    await run(put("k", "old"));
    await world.advance(3000);
    cut(tail, cluster.nodes);
    await run(manager.stop());
    manager.start();
    await run(put("k", "new"));
    expect(await run(readAt(tail, "k"))).toBe("NotServing");
  });

  test("none outlasts the manager's term, and heartbeats do not wait for the KV", async () => {
    const { world, cluster, head, chain } = await scene();
    const { node } = head.replica(CHAIN);
    await world.advance(1000);
    cluster.managerKv.faults.down = true;
    const began = world.now;
    await cluster.until(() => !node.isLeased(), 10_000, 5);
    expect(world.now - began).toBeGreaterThan(2500);
    expect(world.now - began).toBeLessThan(TERM_MS);
    cluster.managerKv.faults.down = false;
    await cluster.until(() => node.isLeased(), 3000);
    expect(chain().version).toBe(1);
  });

  test("heartbeats do not queue behind a process's other calls to the manager", async () => {
    const { run, world, client } = await scene();
    await run(client.link.manager.call(currentRouting, undefined));
    for (const stream of world.network.streams) if (stream.owner === client.process) stream.hold();
    const other = track(client.link.manager.call(currentRouting, undefined));
    const presence = new Presence(client.link, { id: "client", role: "mount", address: "", pid: 0, metrics: "" });
    await world.advance(100);
    expect([other.state, presence.leased]).toEqual(["pending", true]);
  });

  test("none is granted to a node while its eviction is being stored", async () => {
    const { world, cut, cluster, manager, tail, untilState } = await scene();
    const { node } = tail.replica(CHAIN);
    await world.advance(3000);
    cut(tail, [manager]);
    let leasedAsServing = false;
    cluster.onPublish = () => {
      cluster.onPublish = undefined;
      cluster.managerKv.faults.down = true;
      world.after(1200, () => Object.assign(cluster.managerKv.faults, { down: false }));
      world.network.heal();
    };
    await cluster.until(() => cluster.onPublish === undefined, 5000, 1);
    for (let i = 0; i < 100; i++) {
      await world.advance(10);
      leasedAsServing ||= node.isLeased() && tail.replica(CHAIN).post?.chain.version === 1;
    }
    expect(leasedAsServing).toBe(false);
    await untilState(tail, "offline");
  });

  test("a second process with a node's id and a blank disk does not cut the first one's lease short", async () => {
    const { run, world, cut, put, readAt, cluster, tail } = await scene();
    await run(put("k", "old"));
    await world.advance(3000);
    const { link } = await cluster.connect("twin", { role: "storage", id: tail.id });
    cut(tail, cluster.nodes);
    const disks = [{ path: "/", incarnation: "blank", device: "", capacity: 1, used: 0, available: 1 }];
    const node = { id: tail.id, role: "storage", address: tail.address, pid: 0, metrics: "" };
    const beat = {
      node,
      boot: "twin",
      routingVersion: 0,
      leaving: false,
      storage: { disks, targets: [], suspects: [] },
    };
    await run(link.manager.call(heartbeat, { ...beat, sequence: 1 }));
    await run(put("k", "new"));
    expect(await run(readAt(tail, "k"))).toBe("NotServing");
  });

  test("a client cannot send heartbeats as a storage node", async () => {
    const { run, client, tail } = await scene();
    const node = { id: tail.id, role: "storage", address: "elsewhere:1", pid: 0, metrics: "" };
    const beat = { node, boot: "x", sequence: 1, routingVersion: 0, leaving: true };
    await expect(run(client.link.manager.call(heartbeat, beat))).rejects.toMatchObject({ code: "Unauthorized" });
  });
});

describe("votes", () => {
  test("a node that reaches the manager but no sibling is dropped, and stays out until it can", async () => {
    const { run, world, cut, put, cluster, head, middle, tail, stateOf, chain, count } = await scene();
    cut(middle, [head, tail]);
    await run(put("k", "v"), 6000);
    expect([count("manager_two_votes"), count("manager_lone_vote")]).toEqual([1, 0]);
    await world.advance(3000);
    const { version } = chain();
    await world.advance(20_000);
    expect([stateOf(head), stateOf(middle), stateOf(tail), chain().version]).toEqual([
      "serving",
      "waiting",
      "serving",
      version,
    ]);
    world.network.heal();
    await cluster.healthy();
  });

  test("one broken link costs one of its ends, and only if it lasts", async () => {
    const { run, world, cut, put, head, middle, chain, count } = await scene();
    cut(head, [middle]);
    await world.advance(4000);
    world.network.heal();
    await world.advance(5000);
    expect(chain().version).toBe(1);
    expect(count("manager_lease_withheld")).toBe(0);
    cut(head, [middle]);
    await run(put("k", "v"), 10_000);
    await world.advance(20_000);
    expect(chain().targets.map(({ state }) => state)).toEqual(["serving", "serving", "waiting"]);
  });

  test("when nobody reaches anybody, one target is left to serve reads", async () => {
    const { run, world, cut, put, get, members, chain } = await scene();
    await run(put("k", "v"));
    for (const node of members) cut(node, members);
    await world.advance(30_000);
    expect(chain().targets.map(({ state }) => state)).toEqual(["serving", "waiting", "waiting"]);
    expect(await run(get("k"), 100)).toBe("v");
  });
});

describe("several managers", () => {
  test("I/O goes on while a new primary is elected, which then repairs chains", async () => {
    const at = await scene({ managers: 3 });
    const { run, world, put, get, tail, untilState } = at;
    const first = await primaryOf(at);
    first.kill();
    for (let i = 0; i < 30; i++) {
      await run(put("k", `${i}`.padStart(2)), 100);
      expect(await run(get("k"), 100)).toBe(`${i}`.padStart(2));
      await world.advance(200);
    }
    expect(await primaryOf(at)).not.toBe(first);
    tail.kill();
    await untilState(tail, "offline");
  });

  test("at most one acts at any moment, whichever is paused", async () => {
    const at = await scene({ managers: 3 });
    const { run, world, cluster } = at;
    const acts = ({ address }) =>
      cluster.observer.caller.call(address, currentRouting, undefined, { timeoutMs: 20 }).then(
        () => 1,
        () => 0,
      );
    const counts = new Set();
    for (const pauseMs of [1000, 3900, 4500, 5200, 8000]) {
      await cluster.healthy();
      const { process } = await primaryOf(at);
      process.pause();
      world.after(pauseMs, () => process.resume());
      for (const end = world.now + pauseMs + 1500; world.now < end; await world.advance(50)) {
        counts.add((await run(Promise.all(cluster.managers.map(acts)))).reduce((a, b) => a + b));
      }
    }
    expect([...counts].sort()).toEqual([0, 1]);
  });

  test("a primary that no storage node reaches gives way, and declares no chain dead", async () => {
    const at = await scene({ managers: 2 });
    const { run, world, cut, put, cluster, chain } = at;
    const first = await primaryOf(at);
    cut(first, cluster.storage);
    for (let i = 0; i < 50; i++) {
      await run(put("k", "v"), 100);
      await world.advance(200);
    }
    expect(await primaryOf(at)).not.toBe(first);
    expect(chain().version).toBe(1);
  });

  test("a deposed primary's change is not stored", async () => {
    const at = await scene({ managers: 2 });
    const { world, cut, cluster, tail, count, chain } = at;
    const first = await primaryOf(at);
    await world.advance(3000);
    cut(tail, [first]);
    cluster.onPublish = ({ process }) => {
      cluster.onPublish = undefined;
      process.pause();
    };
    await world.advance(10_000);
    const stored = () => cluster.managerKv.dump().filter(({ key }) => key !== "PRIM");
    const before = stored();
    first.process.resume();
    await world.advance(2000);
    expect(count("manager_fenced")).toBe(1);
    expect(stored()).toEqual(before);
    expect(chain().version).toBe(1);
  });

  test("a routing reads the same after a restart of the manager", async () => {
    for (let seed = 1; seed <= 5; seed++) {
      const { run, cluster, manager } = await scene({ metas: 3 }, seed);
      const before = cluster.routing;
      manager.kill();
      manager.start();
      await cluster.healthy();
      expect((await run(cluster.status())).routing).toEqual(before);
    }
  });
});

test.each(["kill", "cutPower"])("a client fails over within 3 s when its metadata service meets a %s", async (fate) => {
  const { run, world, cluster, client } = await scene({ metas: 2 });
  for (const meta of cluster.metas) {
    await run(client.files.mkdir(`/before-${meta.id}`));
    meta[fate]();
    const made = track(client.files.mkdir(`/after-${meta.id}`));
    await world.advance(3000);
    expect(made.state).toBe("done");
    meta.start();
    await cluster.healthy();
  }
});

describe("a chain whose last copy is gone", () => {
  const asking =
    ({ run, cluster }) =>
    (confirmed) =>
      run(cluster.observer.manager.call(abandonChain, { chain: CHAIN, confirmed }));

  test("is not given up if the heir that the operator was shown has dropped out", async () => {
    const at = await scene();
    const { run, world, put, get, head, middle, tail, untilState } = at;
    const ask = asking(at);
    tail.kill();
    await run(put("k", "acknowledged"));
    middle.kill();
    await untilState(middle, "offline");
    head.kill();
    await untilState(head, "lastsrv");
    for (const node of [middle, tail]) node.start();
    await world.advance(2000);
    const { heir } = await ask();
    expect(heir).toBe(middle.id);

    middle.kill();
    await world.advance(3000);
    await expect(ask({ heir })).rejects.toMatchObject({ code: "ConditionFailed" });
    expect(await ask()).toEqual({ absentHeirs: [head.id, middle.id] });
    middle.start();
    await world.advance(2000);
    for (let attempt = 0; attempt < 2; attempt++) expect(await ask({ heir })).toMatchObject({ heir });
    expect(await run(get("k"))).toBe("acknowledged");
  });

  test("goes on from an heir that was halfway through a resync", async () => {
    const limits = { resyncBytesPerSecond: 4096 };
    const at = await scene({ nodes: 2, replicas: 2, limits, sizes: { lazyMs: 9000 } });
    const { run, world, put, get, cluster, head, tail, untilState } = at;
    await run(put("k", "acknowledged"));
    tail.kill();
    for (const key of "abcd") track(put(key, "in flight"));
    await untilState(tail, "offline");
    tail.start();
    await cluster.until(() => tail.service && tail.bays[0].replicas.get(CHAIN)?.resync, 10_000, 1);
    head.kill();
    head.devices[0].empty();
    await world.advance(3000);
    await asking(at)({ heir: tail.id });
    expect(await run(get("k"))).toBe("acknowledged");
    head.start();
    await untilState(head, "serving");
    await world.advance(100);
    expect(await run(at.readAt(head, "k"))).toBe("acknowledged");
  });
});

test("space is counted after replication", async () => {
  const { run, world, client, put, cluster } = await scene({ replicas: 2, nodes: 4 });
  const space = () => run(client.link.manager.call(clusterSpace, undefined));
  const before = await space();
  expect(before.capacity).toBeGreaterThan(1.9 * cluster.shape.diskBytes);
  expect(before.capacity).toBeLessThan(2 * cluster.shape.diskBytes);
  await run(put("k", Buffer.alloc(64 * 1024, 1)));
  await world.advance(1000);
  expect((await space()).used - before.used).toBe(64 * 1024);
});

test("the first table has ten chains for each disk, unless the plan says otherwise", async () => {
  const { cluster } = await scene({ disksPerNode: 2, chainsPerDisk: undefined });
  expect(cluster.routing.tables.map(({ chains }) => chains.length)).toEqual([60]);
});
