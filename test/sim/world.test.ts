import { describe, expect, test } from "vitest";
import { every, sleep } from "../../src/core/clock.ts";
import { POISON_BYTE } from "./pool.ts";
import { World } from "./world.ts";

const send = (stream, bytes) => new Promise((resolve) => stream.send([bytes], resolve));
const receive = (stream, into) => new Promise((resolve) => stream.receive([into], resolve));

async function receiveAll(stream) {
  const pieces = [];
  for (;;) {
    const piece = Buffer.alloc(3000);
    const length = await receive(stream, piece);
    if (length === 0) return Buffer.concat(pieces);
    pieces.push(piece.subarray(0, length));
  }
}

async function connected(seed, network = {}) {
  const world = new World(seed, { network });
  const [a, b] = [world.spawn("a"), world.spawn("b")];
  const address = "b:1";
  const accepted = new Promise((resolve) => b.host.network.listen(address, resolve));
  const [near, far] = await world.run(Promise.all([a.host.network.connect(address, 100), accepted]));
  return { world, a, b, address, near, far };
}

describe("time", () => {
  test("events run in order, and promises drain between them", async () => {
    const world = new World(1);
    const { clock } = world.spawn("a").host;
    const seen = [];
    clock.after(20, () => seen.push("late"));
    clock.after(15, () => seen.push("cancelled")).cancel();
    clock.after(10, async () => {
      clock.defer(() => seen.push("deferred"));
      for (let i = 0; i < 50; i++) await null;
      seen.push("first");
    });
    clock.after(10, () => seen.push("second"));
    await world.advance(30);
    expect(seen).toEqual(["first", "second", "deferred", "late"]);
    expect(clock.now()).toBe(30);
  });

  test("a paused process catches up, and a killed one never runs", async () => {
    const world = new World(1);
    const [paused, killed] = [world.spawn("a"), world.spawn("b")];
    const seen = [];
    for (const { host, name } of [paused, killed]) host.clock.after(5, () => seen.push([name, host.clock.now()]));
    const cancelled = paused.host.clock.after(6, () => seen.push("cancelled"));
    paused.pause();
    killed.kill();
    await world.advance(100);
    cancelled.cancel();
    paused.resume();
    await world.advance(1);
    expect(seen).toEqual([["a", 100]]);
  });

  test("a fast clock fires early", async () => {
    const world = new World(1);
    const { clock } = world.spawn("a", "a", { clockRate: 1.25, clockOriginMs: 7 }).host;
    await world.run(sleep(clock, 100));
    expect([world.now, clock.now()]).toEqual([80, 107]);
  });

  test("runs nest", async () => {
    const world = new World(1);
    await world.run(async () => {
      await world.advance(5);
      await world.sleep(5);
    });
    expect(world.now).toBe(10);
  });

  test("a run fails on a deadlock, at its limit, on a throw and on an unhandled rejection", async () => {
    const never = new Promise(() => {});
    const scripts = {
      deadlock: () => {},
      "time limit": (clock) => every(clock, 10, () => {}),
      thrown: (clock) => clock.after(1, () => JSON.parse("thrown")),
      rejected: (clock) => clock.after(1, () => Promise.reject(new Error("rejected"))),
    };
    for (const [message, script] of Object.entries(scripts)) {
      const world = new World(1);
      script(world.spawn("a").host.clock);
      await expect(world.run(never, 1000)).rejects.toThrow(message);
    }
  });
});

describe("network", () => {
  async function transfer(seed) {
    const { world, near, far } = await connected(seed, { splitChance: 0.5, bufferBytes: 1000 });
    const bytes = world.random.buffer(50_000);
    near.send([bytes.subarray(0, 7), bytes.subarray(7, 7), bytes.subarray(7)], () => near.close());
    expect((await world.run(receiveAll(far))).equals(bytes)).toBe(true);
    return world.digest;
  }

  test("bytes arrive whole, and a seed gives one history", async () => {
    expect(await transfer(1)).toBe(await transfer(1));
    expect(await transfer(1)).not.toBe(await transfer(2));
  });

  test("a full buffer holds the sender until the peer reads or dies", async () => {
    const { world, b, near } = await connected(1, { bufferBytes: 100 });
    const sending = send(near, Buffer.alloc(101));
    await expect(world.run(sending)).rejects.toThrow("deadlock");
    b.kill();
    expect(await world.run(sending)).toBe(false);
  });

  test("a held sender learns of a power cut once the machine is back", async () => {
    const { world, near } = await connected(1, { bufferBytes: 100 });
    const sending = send(near, Buffer.alloc(101));
    await world.advance(10);
    world.cutPower("b");
    await expect(world.run(sending)).rejects.toThrow("deadlock");
    world.spawn("b");
    expect(await world.run(sending)).toBe(false);
  });

  test("a partition holds one direction until it heals", async () => {
    const { world, near, far } = await connected(1);
    world.network.partition("a", "b");
    await world.run(Promise.all([send(near, Buffer.of(1)), send(far, Buffer.of(2))]));
    expect(await world.run(receive(near, Buffer.alloc(1)))).toBe(1);
    const held = receive(far, Buffer.alloc(1));
    await expect(world.run(held)).rejects.toThrow("deadlock");
    world.network.heal();
    expect(await world.run(held)).toBe(1);
  });

  test("a broken connection loses what was on its way", async () => {
    const { world, near, far } = await connected(1);
    await world.run(send(near, Buffer.of(1)));
    world.network.breakConnections("b");
    expect(await world.run(receive(far, Buffer.alloc(1)))).toBe(0);
    expect(await world.run(send(near, Buffer.of(1)))).toBe(false);
  });

  test("a machine without power is silent, and refuses and resets once it is back", async () => {
    const { world, a, address, near } = await connected(1);
    world.cutPower("b");
    const ending = receive(near, Buffer.alloc(1));
    await world.run(send(near, Buffer.of(1)));
    await expect(world.run(a.host.network.connect(address, 50))).rejects.toThrow("no answer");
    await expect(world.run(ending)).rejects.toThrow("deadlock");
    world.spawn("b");
    expect(await world.run(ending)).toBe(0);
    await expect(world.run(a.host.network.connect(address, 50))).rejects.toThrow("refused");
  });
});

test("the pool poisons what it gets back, and takes it only once", () => {
  const { pool } = new World(1).spawn("a");
  const buffer = pool.take(2);
  expect(pool.outstanding).toBe(1);
  pool.give(buffer);
  expect([pool.outstanding, ...buffer]).toEqual([0, POISON_BYTE, POISON_BYTE]);
  expect(() => pool.give(buffer)).toThrow("once");
});
