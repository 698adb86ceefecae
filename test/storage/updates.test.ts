import { describe, expect, test } from "vitest";
import { KiB, MiB } from "../../src/core/bytes.ts";
import { MAX_CHUNK_SIZE, MAX_RANGE_REMOVALS } from "../../src/protocol/chunks.ts";
import { auditBlocks } from "../sim/checks.ts";
import { CHAIN, STUCK_MS, scene, track } from "./scene.ts";

describe("versions", () => {
  test("none is used twice, across a remove and a restart of the head", async () => {
    const { run, put, chains, head } = await scene();
    const versions = [];
    const putAndNote = async () => {
      await put("k", "v");
      versions.push((await chains.list(CHAIN, "k", "l", 1))[0].version);
      await chains.update(CHAIN, [{ kind: "remove", key: "k" }]);
    };
    await run(putAndNote);
    await run(putAndNote);
    head.cutPower("drop");
    head.start();
    await run(putAndNote);
    expect(new Set(versions).size).toBe(3);
    expect(versions.toSorted()).toEqual(versions);
  });

  test("only the head takes an update, and only for its own chain version", async () => {
    const { run, writeAt, get, head, middle } = await scene();
    await expect(run(writeAt(head, "k", "v", { chainVersion: 2 }))).rejects.toMatchObject({ code: "StaleChain" });
    await expect(run(writeAt(middle, "k", "v"))).rejects.toMatchObject({ code: "StaleChain" });
    expect(await run(get("k"))).toBeUndefined();
  });

  test("a serving target that lacks the base of an update is resynced, and does not build on what it has", async () => {
    const { run, world, put, readAt, cluster, tail, count, agree } = await scene();
    await run(put("k", "one two"));
    await world.advance(100);
    await run(tail.replica(CHAIN).store.install("k", undefined));
    await run(put("k", "TWO", 4));
    await cluster.healthy();
    expect(await run(readAt(tail, "k"))).toBe("one TWO");
    expect(count("target_disqualified")).toBe(1);
    await agree();
  });

  test("a head that has been dropped cannot get a write through", async () => {
    const { run, world, cut, writeAt, readAt, untilState, put, head, middle, tail, manager } = await scene();
    cut(head, [manager]);
    await untilState(head, "offline");
    await run(put("other", "v"));
    const stale = track(writeAt(head, "k", "stale", { chainVersion: 1 }));
    await world.advance(3000);
    expect(stale.state).not.toBe("done");
    expect(await run(Promise.all([readAt(middle, "k"), readAt(tail, "k")]))).toEqual(["absent", "absent"]);
  });

  test("an update that waited for its chunk is refused if the chain changed meanwhile", async () => {
    const { run, world, writeAt, get, head, tail, untilState } = await scene();
    tail.kill();
    const first = track(writeAt(head, "k", "first"));
    await world.advance(5);
    const second = track(writeAt(head, "k", "later", { slot: "other" }));
    await untilState(tail, "offline");
    await world.advance(100);
    expect([first.state, second.state]).toEqual(["StaleChain", "StaleChain"]);
    expect(await run(get("k"))).toBe("first");
  });
});

describe("payloads", () => {
  test("a buffer that its caller changes is refused, and nothing of the update is applied", async () => {
    const { run, chains, write, get } = await scene();
    const changed = write("b", "x".repeat(8 * KiB));
    const sent = chains.update(CHAIN, [write("a", "good"), changed]);
    changed.data[5000] ^= 1;
    await expect(run(sent)).rejects.toMatchObject({ code: "BadChecksum" });
    expect(await run(Promise.all([get("a"), get("b")]))).toEqual([undefined, undefined]);
  });

  test.each([0, 1, 2])("a bit that flips on hop %i is sent again", async (hop) => {
    const { run, world, put, readAt, members, count } = await scene();
    const text = "payload".repeat(1000);
    world.network.options.splitChance = 0;
    let seen = 0;
    world.network.tamper = (bytes) => {
      const at = bytes.indexOf("payload");
      if (at >= 0 && seen++ === hop) bytes[at] ^= 1;
    };
    await run(put("k", text));
    expect(count(hop === 0 ? "update_bad_payload" : "link_bad_payload")).toBe(1);
    for (const node of members) expect(await run(readAt(node, "k"))).toBe(text);
  });
});

describe("a write in flight", () => {
  test.each([0, 1, 2])("is not acknowledged, or seen, until target %i has flushed it", async (slow) => {
    const { run, world, put, readAt, members } = await scene();
    await run(put("k", "old"));
    await world.advance(100);
    members[slow].devices[0].latencyMs = STUCK_MS;
    const written = track(put("k", "new"));
    await world.advance(500);
    expect(written.state).toBe("pending");
    for (const node of members.filter((_, i) => i !== slow)) expect(await run(readAt(node, "k"))).toBe("old");
  });

  test("reaches every target's disk without waiting for the head's", async () => {
    const { world, put, head, tail } = await scene();
    head.devices[0].latencyMs = STUCK_MS;
    track(put("k", "new"));
    await world.advance(50);
    expect(tail.replica(CHAIN).log.entries.map(({ durable }) => durable)).toEqual([true]);
  });

  test("is dropped everywhere if the head loses it", async () => {
    const { run, world, put, readAt, client, head, tail, agree, count } = await scene();
    await run(put("k", "old"));
    head.devices[0].latencyMs = STUCK_MS;
    track(put("k", "new"));
    await world.advance(50);
    client.process.kill();
    head.cutPower("drop");
    head.devices[0].latencyMs = 0.5;
    head.start();
    await world.advance(500);
    expect(count("link_dropped_suffix")).toBe(2);
    expect(await run(readAt(tail, "k"))).toBe("old");
    await agree();
  });

  test("is driven to the tail after its client has gone", async () => {
    const { run, world, put, readAt, client, cut, middle, tail } = await scene();
    cut(middle, [tail]);
    track(put("k", "new"));
    await world.advance(50);
    client.process.kill();
    world.network.breakConnections(tail.id);
    world.network.heal();
    await world.advance(500);
    expect(await run(readAt(tail, "k"))).toBe("new");
  });

  test.each([0, 1, 2])("survives the death of target %i, takes effect once, and stalls under 3 s", async (dead) => {
    // The delay walks the moment of death through every step of the write.
    for (let delayMs = 0; delayMs < 5; delayMs += 0.35) {
      const { run, world, chains, get, members, cluster, agree } = await scene();
      const append = (text) => chains.update(CHAIN, [{ kind: "append", key: "k", data: Buffer.from(text) }]);
      await run(append("a"));
      const began = world.now;
      world.after(delayMs, () => members[dead].cutPower());
      expect(await run(append("b"))).toMatchObject({ appendedAt: 1 });
      await run(append("c"));
      expect(world.now - began).toBeLessThan(3000);
      await world.advance(5);
      members[dead].start();
      await cluster.healthy();
      expect(await run(get("k"))).toBe("abc");
      await agree();
    }
  });

  test.each([
    ["is paused", (node) => node.process.pause()],
    ["loses power", (node) => node.cutPower()],
  ])("stalls under 3 s when its head %s, and is marked down before it leaves the chain", async (_, silence) => {
    const { run, world, put, cut, cluster, stateOf, manager, head, middle, tail } = await scene();
    await run(put("k", "old"));
    silence(head);
    const began = world.now;
    const written = put("k", "new");
    // The chain waits for a survivor's heartbeat, and meanwhile the client dials the head again.
    await world.advance(1500);
    cut(manager, [middle, tail]);
    await cluster.until(() => cluster.observer.routing.node(head.id).state === "down", 1000, 1);
    await world.advance(200);
    expect(stateOf(head)).toBe("serving");
    world.network.heal();
    await run(written);
    expect(world.now - began).toBeLessThan(3000);
  });

  test("holds back later writes to its chunk, which then share one version", async () => {
    const { run, chains, get, count } = await scene();
    const letters = [..."abcdefgh"];
    const appends = letters.map((text) =>
      chains.update(CHAIN, [{ kind: "append", key: "k", data: Buffer.from(text) }]),
    );
    expect((await run(Promise.all(appends))).map(({ appendedAt }) => appendedAt)).toEqual([0, 1, 2, 3, 4, 5, 6, 7]);
    expect(await run(get("k"))).toBe("abcdefgh");
    expect(count("update_merged")).toBe(1);
  });

  test("holds back an update of another chunk that has a condition on it", async () => {
    const { run, world, put, get, chains, write, tail } = await scene();
    tail.process.pause();
    const first = put("k", "v");
    await world.advance(20);
    const ifAbsent = track(chains.update(CHAIN, [write("other", "v")], [{ kind: "version", key: "k", version: "" }]));
    await world.advance(20);
    tail.process.resume();
    await run(Promise.allSettled([first, ifAbsent.promise]));
    expect(ifAbsent.state).toBe("ConditionFailed");
    expect(await run(get("other"))).toBeUndefined();
  });

  test("is not acknowledged while one target serves alone", async () => {
    const { run, world, put, get, cluster, middle, tail, untilState } = await scene();
    await run(put("k", "old"));
    middle.kill();
    tail.kill();
    const caught = track(put("other", "new"));
    await untilState(tail, "offline");
    await untilState(middle, "offline");
    const refused = track(put("k", "new"));
    await world.advance(2000);
    expect([caught.state, refused.state]).toEqual(["pending", "pending"]);
    expect(await run(get("k"))).toBe("old");
    tail.start();
    await run(Promise.all([caught.promise, refused.promise]));
    expect(cluster.node(tail.id).replica(CHAIN).store.get("k").length).toBe(3);
  });
});

describe("a late retry", () => {
  test("cannot undo a newer write, or revive what was removed", async () => {
    const { run, writeAt, put, get, chains, head } = await scene();
    await run(writeAt(head, "k", "old"));
    await run(put("k", "new"));
    expect((await run(writeAt(head, "k", "old"))).outcome.kind).toBe("done");
    expect(await run(get("k"))).toBe("new");
    await run(writeAt(head, "other", "v", { sequence: 2 }));
    await run(chains.update(CHAIN, [{ kind: "remove", key: "k" }]));
    await run(writeAt(head, "k", "old"));
    expect(await run(get("k"))).toBeUndefined();
  });

  test("is recognised by a head that learned of it only by resync", async () => {
    const { run, writeAt, put, get, cluster, head, middle, tail, untilState } = await scene();
    tail.kill();
    await untilState(tail, "offline");
    await run(put("warm", "up"));
    await run(writeAt(head, "k", "old"));
    await run(put("k", "new"));
    tail.start();
    for (const node of [head, middle]) {
      await cluster.healthy();
      node.kill();
      await untilState(node, "offline");
      node.start();
    }
    await cluster.healthy();
    expect(cluster.members(CHAIN)[0]).toBe(tail);
    await run(writeAt(tail, "k", "old"));
    expect(await run(get("k"))).toBe("new");
  });

  test("gets the refusal that the first attempt got", async () => {
    const { run, writeAt, put, get, chains, head } = await scene();
    const conditions = [{ kind: "version", key: "k", version: "" }];
    await run(put("k", "here"));
    const refused = { kind: "refused", code: "ConditionFailed" };
    expect((await run(writeAt(head, "k", "mine", { conditions }))).outcome).toEqual(refused);
    await run(chains.update(CHAIN, [{ kind: "remove", key: "k" }]));
    expect((await run(writeAt(head, "k", "mine", { conditions }))).outcome).toEqual(refused);
    expect(await run(get("k"))).toBeUndefined();
  });

  test("does nothing once the chain has forgotten it, while a new client still gets through", async () => {
    const { run, world, writeAt, put, get, cluster, head, write } = await scene({
      limits: { retryMemoryMs: 1000, hungDiskMs: 3000 },
    });
    await run(writeAt(head, "k", "old"));
    await run(put("k", "new"));
    await world.advance(5000);
    expect(head.replica(CHAIN).store.list("\0slot", "\0t", 10)).toEqual([]);
    expect((await run(writeAt(head, "k", "old"))).outcome).toBeUndefined();
    expect(await run(get("k"))).toBe("new");
    const { link } = await cluster.connect("newcomer");
    await run(link.chains.update(CHAIN, [write("k", "end")]));
    expect(await run(get("k"))).toBe("end");
  });

  test("fails as outcome unknown if its client was away for longer than the chain remembers", async () => {
    const { run, world, chains, get, put, head } = await scene({ limits: { retryMemoryMs: 1000, hungDiskMs: 3000 } });
    await run(put("warm", "up"));
    world.network.partition(head.id, "client");
    const append = track(chains.update(CHAIN, [{ kind: "append", key: "k", data: Buffer.from("a") }]));
    await world.advance(5000);
    world.network.breakConnections("client");
    world.network.heal();
    await world.advance(1000);
    expect(append.state).toBe("OutcomeUnknown");
    expect(await run(get("k"))).toBe("a");
  });
});

describe("limits", () => {
  test.each([-1, 0, 1])("a range of the batch size %i is removed whole, and no more", async (extra) => {
    const { run, chains, agree } = await scene({ sizes: { journalBytes: MiB } });
    const keys = Array.from({ length: MAX_RANGE_REMOVALS + extra }, (_, i) => `r${String(i).padStart(4, "0")}`);
    const make = (key) => ({ kind: "attributes", key, attributes: "x" });
    await run(chains.update(CHAIN, [...keys, "q", "s"].map(make)));
    const remove = () => run(chains.update(CHAIN, [{ kind: "removeRange", start: "r", end: "s" }]));
    expect((await remove()).more).toBe(extra > 0);
    if (extra > 0) expect((await remove()).more).toBe(false);
    expect((await run(chains.list(CHAIN, "a", "z", 1000))).map(({ key }) => key)).toEqual(["q", "s"]);
    await agree();
  });

  test.each([
    ["Invalid", [{ kind: "remove", key: "\0slot" }]],
    ["Invalid", [{ kind: "removeRange", start: "", end: "z" }]],
    ["TooLarge", [{ kind: "remove", key: "k".repeat(2000) }]],
    ["TooLarge", [{ kind: "attributes", key: "k", attributes: "x".repeat(17 * KiB) }]],
    ["TooLarge", Array(1025).fill({ kind: "remove", key: "k" })],
    ["TooLarge", [{ kind: "lose", key: "k", offset: MAX_CHUNK_SIZE, length: 1 }]],
    ["FileTooLarge", [{ kind: "write", key: "k", offset: MAX_CHUNK_SIZE, data: Buffer.of(1) }]],
  ])("%s refuses a bad update, and the chain goes on", async (code, changes) => {
    const { run, chains, put, get } = await scene();
    await expect(run(chains.update(CHAIN, changes))).rejects.toMatchObject({ code });
    await run(put("k", "v"));
    expect(await run(get("k"))).toBe("v");
  });

  test("overlapping range removals and overwrites leave the replicas alike, and leak no block", async () => {
    const { run, world, chains, put, cluster, agree } = await scene();
    const key = () => `k${world.random.below(9)}`;
    const remove = (start, end) => chains.update(CHAIN, [{ kind: "removeRange", start, end }]);
    const steps = Array.from({ length: 200 }, async () => {
      await world.sleep(world.random.between(0, 100));
      await (world.random.chance(0.3) ? remove(key(), key()) : put(key(), "x".repeat(9 * KiB)));
    });
    await run(Promise.all(steps));
    await agree();
    await run(remove("k", "l"));
    expect(await run(chains.list(CHAIN, "k", "l", 10))).toEqual([]);
    await world.advance(100);
    expect(auditBlocks(cluster)).toBe(0);
  });

  test("an update that takes longer than a link's deadline to send gets through", async () => {
    const { run, world, put } = await scene({ nodes: 2, replicas: 2 });
    Object.assign(world.network.options, { minDelayMs: 50, maxDelayMs: 50, splitChance: 0, bufferBytes: 4 * KiB });
    await run(put("k", Buffer.alloc(600 * KiB, 1)), 59_000);
  });

  test("a stalled chain does not hold up the other chains of its head, or collect requests", async () => {
    const { run, world, chains, write, cluster, head, tail, manager } = await scene({
      nodes: 5,
      chainsPerDisk: 4,
      limits: { admittedBytes: 64 * KiB },
    });
    const whole = cluster.routing.chains.find(
      ({ targets }) => targets[0].node === head.id && targets.every(({ node }) => node !== tail.id),
    );
    manager.kill();
    tail.kill();
    for (let i = 0; i < 3; i++) track(chains.update(CHAIN, [write("k", Buffer.alloc(64 * KiB))]));
    await world.advance(30_000);
    await run(chains.update(whole.id, [write("k", "v")]), 100);
    await world.advance(90_000);
    expect(head.replica(CHAIN).node.admittedBytes).toBeLessThan(2 * 64 * KiB);
  });

  test("many changes of one chunk's attributes become one edit", async () => {
    const { world, chains, head, tail } = await scene();
    tail.process.pause();
    track(chains.update(CHAIN, Array(1024).fill({ kind: "attributes", key: "k", attributes: "x" })));
    await world.advance(20);
    const { changes } = head.replica(CHAIN).log.entries[0].update;
    expect(changes.find(({ key }) => key === "k").edits).toHaveLength(1);
  });

  test("a node that holds too many writes pushes back, and all of them get through", async () => {
    const { run, put, chains, count } = await scene({ limits: { admittedBytes: 32 * KiB } });
    await run(Promise.all(Array.from({ length: 50 }, (_, i) => put(`k${i}`, "x".repeat(8 * KiB)))));
    expect(count("update_refused_busy")).toBeGreaterThan(0);
    expect(await run(chains.list(CHAIN, "k", "l", 100))).toHaveLength(50);
  });
});
