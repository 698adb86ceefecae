import { describe, expect, test } from "vitest";
import { KiB, MiB } from "../../src/core/bytes.ts";
import { probe } from "../../src/protocol/replication.ts";
import { isQuiet } from "../sim/checks.ts";
import { CHAIN, STUCK_MS, scene, track } from "./scene.ts";

const CHUNK = 16 * KiB;
const SLOW_RESYNC = { limits: { resyncBytesPerSecond: 100 * KiB, resyncCopies: 1, pageChunks: 4 } };
const keys = (count) => Array.from({ length: count }, (_, i) => `k${String(i).padStart(2, "0")}`);
const text = (letter) => letter.repeat(CHUNK);

/** The tail missed a new version of 20 chunks, and has just begun a slow resync. */
async function syncing() {
  const at = await scene(SLOW_RESYNC);
  const putAll = (letter) => at.run(Promise.all(keys(20).map((key) => at.put(key, text(letter)))));
  await putAll("a");
  at.tail.kill();
  await putAll("b");
  at.tail.start();
  await at.untilState(at.tail, "syncing");
  await at.world.advance(50);
  return at;
}

describe("a power cut of every machine", () => {
  test.each([1, 2, 3, 4, 5])(
    "that drops all unflushed writes loses nothing that was synced (seed %i)",
    async (seed) => {
      const { run, world, cluster, client } = await scene({}, seed);
      const files = Array.from({ length: 12 }, (_, i) => [
        `/d/f${i}`,
        world.random.buffer(world.random.below(100 * KiB)),
      ]);
      await run(client.files.mkdir("/d"));
      const syncAll = files.map(async ([path, data]) => {
        const file = await client.files.open(path, "w");
        await file.write(data);
        await file.sync();
        await file.write(data.subarray(0, 5000).fill(7), 0);
        await file.sync();
      });
      await run(Promise.all(syncAll));
      client.process.kill();
      for (const node of cluster.nodes) node.cutPower("drop");
      for (const node of cluster.nodes) node.start();
      const reader = await cluster.connect("reader");
      for (const [path, data] of files) expect((await run(reader.files.readFile(path))).equals(data), path).toBe(true);
    },
  );

  test.each([0, 1, 2])("lets target %i serve alone if it is back first, with all that was ever read", async (first) => {
    const { run, world, put, get, members, cluster, chain, untilState, agree } = await scene({
      sizes: { lazyMs: 9000 },
    });
    await run(put("k", "new"));
    // Leases end one by one, and none of the three is heard after another's has.
    for (const node of members) {
      node.cutPower("drop");
      await world.advance(600);
    }
    await untilState(members[2], "lastsrv");
    expect(chain().targets.map(({ state }) => state)).toEqual(["lastsrv", "lastsrv", "lastsrv"]);
    members[first].start();
    expect(await run(get("k"))).toBe("new");
    for (const node of members) node.start();
    await cluster.healthy();
    await agree();
  });

  test("rolls a pending remove forward", async () => {
    const { run, world, put, get, chains, members, head, untilState } = await scene({ sizes: { lazyMs: 9000 } });
    await run(put("k", "v"));
    await run(chains.update(CHAIN, [{ kind: "remove", key: "k" }]));
    for (const node of members) node.cutPower("drop");
    await untilState(head, "lastsrv");
    head.start();
    expect(await run(get("k"))).toBeUndefined();
    expect(world.metrics.counts.get("engine_pending_recovered")).toBeGreaterThan(0);
  });
});

describe("a restarted target", () => {
  test("serves again with no change to the chain if it is quick", async () => {
    const { run, world, put, readAt, chain, middle } = await scene();
    await run(put("k", "v"));
    middle.cutPower();
    middle.start();
    await world.advance(5000);
    expect(await run(readAt(middle, "k"))).toBe("v");
    expect(chain().version).toBe(1);
  });

  test("that was the head does not come back with old data", async () => {
    const { run, put, readAt, head, middle, tail, untilState, stateOf, world } = await scene();
    await run(put("k", "old"));
    head.kill();
    await run(put("k", "new"));
    middle.kill();
    tail.kill();
    await untilState(tail, "lastsrv");
    head.start();
    await world.advance(5000);
    expect(stateOf(head)).toBe("waiting");
    expect(await run(readAt(head, "k"))).toBe("NotServing");
  });

  test("acts on a chain version only once that is on its disk", async () => {
    const { run, world, cluster, middle, tail, untilState } = await scene();
    const { link } = await cluster.connect("sibling", { role: "storage" });
    const ask = (chainVersion) =>
      run(link.caller.call(middle.address, probe, { chain: CHAIN, chainVersion }, { timeoutMs: 1000 }));
    middle.devices[0].latencyMs = STUCK_MS;
    tail.kill();
    await untilState(tail, "offline");
    await world.advance(300);
    for (const version of [1, 2]) await expect(ask(version)).rejects.toMatchObject({ code: "StaleChain" });
  });

  test("never goes back to an older chain version, whatever routing it is given", async () => {
    const { run, world, put, cut, readAt, cluster, manager, head, middle, tail } = await scene();
    const old = cluster.routing;
    await run(put("k", "old"));
    cut(tail, [manager]);
    await world.advance(3000);
    await run(put("k", "new"));
    manager.kill();
    for (const node of [head, middle]) {
      node.cutPower("drop");
      node.start();
      await cluster.until(() => node.service !== undefined);
      node.bays[0].follow({ ...cluster.routing, chains: old.chains });
    }
    await world.advance(100);
    expect(await run(readAt(tail, "k"))).toBe("NotServing");
    expect(head.replica(CHAIN).post).toBeUndefined();
  });

  test.each([0, 1, 2])(
    "at place %i, whose disk was rolled back, serves nothing until it is resynced",
    async (place) => {
      const { run, world, put, answersUntil, members, cluster, count, agree } = await scene();
      const node = members[place];
      await run(put("k", "old"));
      await world.advance(100);
      const restore = node.devices[0].snapshot();
      await run(put("k", "new"));
      await world.advance(100);
      node.kill();
      restore();
      node.start();
      expect(await answersUntil(node, "k", "new")).toEqual(["NotServing", "new"]);
      expect(count("target_disqualified")).toBeGreaterThan(0);
      await cluster.healthy();
      await agree();
    },
  );

  /** The head loses an update that it has called durable, and that the tail's slow disk has yet to commit. */
  async function rolledBackAfterItsNotice() {
    const at = await scene();
    await at.run(at.put("k", "old"));
    await at.world.advance(100);
    const restore = at.head.devices[0].snapshot();
    const { latencyMs } = at.tail.devices[0];
    at.tail.devices[0].latencyMs = 1000;
    // One attempt only, since a retry would make the update again.
    track(at.writeAt(at.head, "k", "new"));
    await at.world.advance(20);
    at.tail.devices[0].latencyMs = latencyMs;
    expect(at.tail.replica(CHAIN).log.entries).toHaveLength(1);
    at.head.kill();
    restore();
    return at;
  }

  test("whose disk lost an update that the others are about to commit serves nothing until it is resynced", async () => {
    const { head, answersUntil, cluster, agree } = await rolledBackAfterItsNotice();
    head.start();
    expect(await answersUntil(head, "k", "new")).toEqual(["NotServing", "new"]);
    await cluster.healthy();
    await agree();
  });

  test("whose loss shows only once it attaches does not hold up its chain for good", async () => {
    const { run, world, head, middle, tail, get, put, cluster, agree } = await rolledBackAfterItsNotice();
    // As if the notice had still been on its way when the head asked.
    for (const replica of [middle.replica(CHAIN), tail.replica(CHAIN)]) {
      const probed = replica.probed.bind(replica);
      const { committed } = replica.log;
      replica.probed = (version) => ({ ...probed(version), committed, confirmed: committed });
    }
    await run(async () => {
      while (middle.replica(CHAIN).log.entries.length > 0) await world.sleep(5);
    });
    head.start();
    await run(put("other", "value"), 10_000);
    expect(await run(get("k"))).toBe("new");
    await cluster.healthy();
    await agree();
  });
});

describe("resync", () => {
  test("copies what changed and nothing else, and removes what is gone", async () => {
    const { run, put, chains, cluster, tail, count, agree } = await scene({ limits: { pageChunks: 4 } });
    await run(Promise.all(keys(30).map((key) => put(key, text("a")))));
    await cluster.world.advance(100);
    tail.kill();
    await run(Promise.all([put("k03", "b"), put("k29", "b"), put("z", text("b"))]));
    await run(chains.update(CHAIN, [{ kind: "removeRange", start: "k10", end: "k20" }]));
    tail.start();
    await cluster.healthy();
    expect(count("resync_copied_bytes")).toBe(3 * CHUNK);
    await agree();
  });

  test("copies a chunk whose version is right and whose bytes are not", async () => {
    const { run, put, readAt, cluster, tail, agree } = await scene();
    await run(put("k", "good"));
    const { store } = tail.replica(CHAIN);
    const image = { version: store.get("k").version, attributes: "", data: Buffer.from("evil"), lost: [] };
    expect(await run(store.install("k", image))).toBe(true);
    tail.kill();
    await run(put("other", "v"));
    await run(put("other", "w"));
    tail.start();
    await cluster.healthy();
    expect(await run(readAt(tail, "k"))).toBe("good");
    await agree();
  });

  test("fetches a chunk again if a bit flips on its way", async () => {
    const { run, world, put, readAt, cluster, tail, agree } = await scene();
    const payload = "payload".repeat(100);
    tail.kill();
    await run(put("k", payload));
    await run(put("other", "v"));
    world.network.options.splitChance = 0;
    let copies = 0;
    world.network.tamper = (bytes) => {
      const at = bytes.indexOf("payload");
      if (at >= 0 && copies++ === 0) bytes[at] ^= 1;
    };
    tail.start();
    await cluster.healthy();
    expect(copies).toBe(2);
    expect(await run(readAt(tail, "k"))).toBe(payload);
    await agree();
  });

  test("keeps to its rate, and shows its progress", async () => {
    const { run, world, cluster, tail, stateOf } = await syncing();
    await world.advance(1500);
    expect(stateOf(tail)).toBe("syncing");
    const { nodes } = await run(cluster.status());
    const { sync } = nodes.find(({ info }) => info.id === tail.id).storage.targets.find(({ chain }) => chain === CHAIN);
    expect(sync.copiedBytes).toBeGreaterThan(0);
    expect(sync.copiedBytes).toBeLessThan(200 * KiB);
  });

  test("waits, and says why, while its disk is full", async () => {
    const { run, world, cluster, tail, agree } = await syncing();
    tail.devices[0].fill();
    await world.advance(5000);
    const { nodes } = await run(cluster.status());
    const { targets } = nodes.find(({ info }) => info.id === tail.id).storage;
    expect(targets.find(({ chain }) => chain === CHAIN).sync.obstacle).toMatch(/too full/);
    tail.devices[0].foreignBytes = 0;
    await cluster.healthy();
    await agree();
  });

  test("passes reads upstream until the target is whole", async () => {
    const { run, readAt, tail, count } = await syncing();
    expect(await run(readAt(tail, "k19"))).toBe(text("b"));
    expect(count("read_passed_upstream")).toBe(1);
  });

  test("takes every kind of live change to a chunk that it has not reached", async () => {
    const { run, chains, write, cluster, readAt, tail, stateOf, agree } = await syncing();
    const changes = [
      write("k10", "x", 5),
      write("k11", "x", CHUNK - 1),
      write("k12", text("c")),
      { kind: "append", key: "k13", data: Buffer.from("x") },
      { kind: "truncate", key: "k14", length: 0 },
      { kind: "truncate", key: "k15", length: CHUNK / 2 },
      { kind: "truncate", key: "k16", length: CHUNK },
      { kind: "punch", key: "k17", offset: 10, length: 5000 },
      { kind: "remove", key: "k18" },
      { kind: "attributes", key: "k19", attributes: "x" },
    ];
    for (const change of changes) await run(chains.update(CHAIN, [change]));
    expect(stateOf(tail)).toBe("syncing");
    await cluster.healthy();
    expect(await run(readAt(tail, "k10"))).toBe(`bbbbbx${text("b").slice(6)}`);
    await agree();
  });

  test("does not let a slow copy bring back a chunk that was removed meanwhile", async () => {
    const { run, world, put, chains, cluster, middle, tail, untilState, count, agree } = await scene();
    tail.kill();
    await run(put("k", text("a")));
    await run(put("other", "v"));
    // The source's read of the chunk ends only after the remove has passed through.
    const { store } = middle.replica(CHAIN);
    const exportChunk = store.exportChunk.bind(store);
    let asked = false;
    store.exportChunk = async (key) => {
      const image = await exportChunk(key);
      asked ||= key === "k";
      if (key === "k") await world.sleep(200);
      return image;
    };
    tail.start();
    await untilState(tail, "syncing");
    await cluster.until(() => asked, 5000, 1);
    await run(chains.update(CHAIN, [{ kind: "remove", key: "k" }]));
    await cluster.healthy();
    expect(count("resync_copy_overtaken")).toBeGreaterThan(0);
    await agree();
  });

  test("goes back for a chunk whose pending remove is dropped", async () => {
    const { run, world, chains, readAt, client, cluster, head, tail, agree } = await syncing();
    head.devices[0].latencyMs = STUCK_MS * 100;
    track(chains.update(CHAIN, [{ kind: "remove", key: "k19" }]));
    await world.advance(6000);
    expect(tail.replica(CHAIN).log.isPending("k19")).toBe(true);
    client.process.kill();
    head.cutPower("drop");
    head.devices[0].latencyMs = 0.5;
    head.start();
    await cluster.healthy();
    expect(await run(readAt(tail, "k19"))).toBe(text("b"));
    await agree();
  });

  test("begins after all if a target that seemed whole lacks the base of an update", async () => {
    const { run, world, put, cluster, tail, untilState, count, agree } = await scene();
    await run(put("k", "one"));
    await world.advance(100);
    await run(tail.replica(CHAIN).store.install("k", undefined));
    tail.kill();
    await untilState(tail, "offline");
    tail.start();
    await untilState(tail, "syncing");
    await run(put("k", "two"), 1000);
    await cluster.healthy();
    expect(count("resync_started")).toBe(1);
    await agree();
  });

  test("starts again if the target restarts halfway, and goes on if its source dies", async () => {
    const { world, cluster, middle, tail, agree, untilState } = await syncing();
    await world.advance(500);
    tail.cutPower();
    tail.start();
    await world.advance(500);
    middle.kill();
    await untilState(tail, "serving");
    middle.start();
    await cluster.healthy();
    await agree();
  });

  test("overwrites a returning target that is ahead of its source", async () => {
    const { run, world, put, readAt, client, cluster, members, head, tail, untilState, agree } = await scene();
    await run(put("k", "old"));
    await world.advance(100);
    tail.devices[0].latencyMs = STUCK_MS;
    track(put("k", "new"));
    await world.advance(50);
    client.process.kill();
    for (const node of members) node.cutPower("drop");
    tail.devices[0].latencyMs = 0.5;
    await untilState(head, "lastsrv");
    // The head has the write on its disk, and the tail, which never got that far, is back first.
    tail.start();
    await untilState(tail, "serving");
    for (const node of members) node.start();
    await cluster.healthy();
    expect(await run(readAt(head, "k"))).toBe("old");
    await agree();
  });

  test("converges when the tail died between its commit and its answer", async () => {
    const { run, world, put, get, cluster, middle, tail, agree } = await scene();
    await run(put("k", "old"));
    world.network.partition(tail.id, middle.id);
    const first = put("k", "one");
    await world.advance(50);
    tail.kill();
    await run(first);
    await run(put("k", "two"));
    world.network.heal();
    tail.start();
    await cluster.healthy();
    expect(await run(get("k"))).toBe("two");
    await agree();
  });
});

describe("an emptied disk", () => {
  test("is rebuilt, however quickly its node comes back", async () => {
    const { run, put, answersUntil, cluster, head, agree } = await scene();
    await run(put("k", "v"));
    head.kill();
    head.devices[0].empty();
    head.start();
    expect(await answersUntil(head, "k", "v")).toEqual(["NotServing", "v"]);
    await cluster.healthy();
    await agree();
  });

  test("does not answer as the only serving target, which no sibling can contradict", async () => {
    const { run, world, put, readAt, head, middle, tail, untilState, stateOf } = await scene();
    await run(put("k", "v"));
    for (const node of [middle, tail]) node.kill();
    for (const node of [middle, tail]) await untilState(node, "offline");
    head.kill();
    head.devices[0].empty();
    head.start();
    await world.advance(500);
    // The manager is still waiting out the lease of the process before.
    expect(stateOf(head)).toBe("serving");
    expect(await run(readAt(head, "k"))).toBe("NotServing");
  });

  test("never becomes the source, though it is the first one back", async () => {
    const { run, world, put, get, readAt, cluster, members, head, stateOf, untilState } = await scene();
    await run(put("k", "v"));
    for (const node of members) node.kill();
    await untilState(head, "lastsrv");
    head.devices[0].empty();
    head.start();
    await world.advance(5000);
    expect(stateOf(head)).toBe("lastsrv");
    expect(await run(readAt(head, "k"))).toBe("NotServing");
    for (const node of members) node.start();
    await cluster.healthy();
    expect(await run(get("k"))).toBe("v");
  });
});

describe("a bad disk", () => {
  test.each(["write", "flush"])("whose %s fails goes offline alone, and is rebuilt once replaced", async (broken) => {
    const { run, world, put, get, cluster, chain, middle, stateOf, agree } = await scene({ disksPerNode: 2 });
    await world.advance(3000);
    const { disk } = chain().targets[1];
    let failures = 1;
    middle.devices[disk].failing = (operation) => operation === broken && failures-- > 0;
    const began = world.now;
    await run(put("k", "v"));
    expect(world.now - began).toBeLessThan(1000);
    // That the disk would work now is no reason to trust it.
    await world.advance(10_000);
    expect(stateOf(middle)).toBe("offline");
    const others = cluster.routing.chains.flatMap(({ targets }) => targets).filter((to) => to.node === middle.id);
    expect(others.filter(({ state }) => state === "serving")).toEqual(others.filter((to) => to.disk !== disk));
    middle.devices[disk].empty();
    await cluster.healthy();
    expect(await run(get("k"))).toBe("v");
    await agree();
  });

  test("that hangs is given up before a client's patience ends", async () => {
    const { run, put, tail, stateOf } = await scene();
    tail.devices[0].latencyMs = STUCK_MS * 10_000;
    await run(put("k", "v"), 45_000);
    expect(stateOf(tail)).toBe("offline");
  });

  test("is not overrun by small writes that each take a large block", async () => {
    const { run, put, count } = await scene({ diskBytes: 32 * MiB, sizes: { headroomBytes: 2 * MiB } });
    const writes = keys(40).map((key) =>
      put(key, "x", MiB - 1).then(
        () => "done",
        ({ code }) => code,
      ),
    );
    expect(new Set(await run(Promise.all(writes)))).toEqual(new Set(["done", "NoSpace"]));
    expect(count("disk_failed")).toBe(0);
  });

  test.each([0, 1, 2])("that is full at place %i refuses writes, while reads and deletes go on", async (place) => {
    const { run, world, put, get, chains, members, chain } = await scene({ diskBytes: 16 * MiB });
    await run(Promise.all(keys(4).map((key) => put(key, text("a")))));
    const [device] = members[place].devices;
    device.fill();
    const fill = async () => {
      for (let i = 0; i < 100; i++) await put(`more${i}`, text("b"));
    };
    await expect(run(fill)).rejects.toMatchObject({ code: "NoSpace" });
    expect(await run(get("k00"))).toBe(text("a"));
    await run(chains.update(CHAIN, [{ kind: "remove", key: "k00" }]));
    device.foreignBytes = 0;
    await world.advance(3000);
    await run(put("k00", text("c")));
    expect(chain().version).toBe(1);
  });
});

describe("rot", () => {
  const pages = ["first page", "second page", "third page"].map((name) => name.padEnd(4 * KiB, "."));
  const DIRECT = { sizes: { smallBytes: 512 } };

  async function written(shape = {}) {
    const at = await scene({ ...DIRECT, ...shape });
    await at.run(at.put("k", pages.join("")));
    await at.world.advance(100);
    const spoil = ({ devices: [device] }, page) => {
      const [{ name, position }] = device.find(Buffer.from(pages[page].slice(0, 12)));
      device.flip(name, position + 100);
    };
    const isMended = async () => {
      await at.world.advance(1000);
      for (const node of at.members) expect(await at.run(at.readAt(node, "k", "verify"))).toBe(pages.join(""));
    };
    return { ...at, spoil, isMended };
  }

  test("is never returned, and the read that finds it has it mended", async () => {
    const { run, get, spoil, isMended, readerOf, count } = await written();
    spoil(readerOf("k"), 1);
    expect(await run(get("k"))).toBe(pages.join(""));
    expect(count("read_bad_copy")).toBeGreaterThan(0);
    await isMended();
  });

  test("in a different page of every copy is pieced together", async () => {
    const { run, get, readAt, spoil, isMended, members } = await written();
    members.forEach(spoil);
    expect(await run(get("k"))).toBe(pages.join(""));
    for (const node of members) await run(readAt(node, "k", "verify"));
    await isMended();
  });

  test("in the same page of every copy is an error, soon, and the targets stop trying", async () => {
    const { run, world, get, put, spoil, members, cluster, count } = await written();
    for (const node of members) spoil(node, 1);
    await expect(run(get("k"), 2000)).rejects.toMatchObject({ code: "BadChecksum" });
    await world.advance(1000);
    const found = count("engine_damage_found");
    await world.advance(20_000);
    expect(count("engine_damage_found")).toBe(found);
    await run(put("k", pages[1], 4 * KiB));
    expect(await run(get("k"))).toBe(pages.join(""));
    expect(isQuiet(cluster)).toBe(true);
  });

  test("that nobody reads is found by the scrubber, at its set pace", async () => {
    const limits = { firstScrubMs: 5000, scrubBytesPerSecond: 64 * KiB };
    const { run, world, put, spoil, isMended, tail, count } = await written({ limits });
    await run(Promise.all(Array.from({ length: 20 }, (_, i) => put(`a${i}`, text("a")))));
    spoil(tail, 2);
    await world.advance(9000);
    expect(count("chunk_mended")).toBe(0);
    await world.advance(4000);
    expect(count("chunk_mended")).toBe(1);
    await isMended();
  });

  test("at the source of a resync is not copied while another target has the page", async () => {
    const { run, readAt, spoil, cluster, middle, tail } = await written();
    tail.kill();
    tail.devices[0].empty();
    spoil(middle, 0);
    tail.start();
    await cluster.healthy();
    expect(await run(readAt(tail, "k", "verify"))).toBe(pages.join(""));
  });

  test("at the only source does not spoil a returning target's good copy", async () => {
    const { run, world, put, get, spoil, cluster, head, middle, tail, untilState } = await written();
    tail.kill();
    await run(put("other", "v"));
    await run(put("other", "w"));
    middle.kill();
    await untilState(middle, "offline");
    spoil(head, 0);
    await expect(run(get("k"))).rejects.toMatchObject({ code: "BadChecksum" });
    tail.start();
    await untilState(tail, "serving");
    await world.advance(100);
    expect(await run(get("k"))).toBe(pages.join(""));
    expect(cluster.members(CHAIN).slice(0, 2)).toEqual([head, tail]);
  });
});
