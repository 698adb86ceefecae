import { describe, expect, test } from "vitest";
import { KiB, MiB } from "../../src/core/bytes.ts";
import { MAX_BULK_LENGTH, MAX_MESSAGE_LENGTH, MAX_SEGMENTS } from "../../src/rpc/channel.ts";
import { RpcClient } from "../../src/rpc/client.ts";
import { MAX_WAITING_CALLS } from "../../src/rpc/connection.ts";
import {
  adminOnly,
  CREDENTIALS,
  echo,
  fetch,
  makeServer,
  mirror,
  note,
  outcome,
  PATIENT,
  refuse,
  simulate,
  spare,
  tapped,
  whoAmI,
} from "./fixture.ts";

const times = (count, make) => Array.from({ length: count }, (_, i) => make(i));
const STEADY = { splitChance: 0, minDelayMs: 1, maxDelayMs: 1 };

describe("calls", () => {
  test("carry answers, faults and the caller's identity", async () => {
    const { world, call, leftovers } = await simulate(1);
    expect(await world.run(call(echo, "\0\xff"))).toBe("\0\xff");
    expect(await world.run(call(whoAmI))).toBe("client tester");
    expect(await world.run(outcome(call(refuse)))).toBe("NotFound: no such thing");
    expect(await leftovers()).toBe(0);
  });

  test("a refused request leaves the connection usable", async () => {
    const { world, call } = await simulate(1);
    const send = [Buffer.alloc(100 * KiB)];
    const calls = [
      call(adminOnly, undefined, { send }),
      call(spare),
      call({ ...echo, id: note.id }, "long"),
      call(echo, ""),
    ];
    const outcomes = await world.run(Promise.all(calls.map(outcome)));
    expect(outcomes.map((each) => each.split(":")[0])).toEqual(["Unauthorized", "Unsupported", "Malformed", "ok"]);
  });

  test("a quick call overtakes a slow one", async () => {
    const { world, call } = await simulate(1);
    expect(await world.run(Promise.race([call(mirror, { delayMs: 100 }), call(echo, "quick")]))).toBe("quick");
  });

  test("calls and notices start in order, even those made before there is a connection", async () => {
    const { world, call, client, address, seen } = await simulate(1);
    await world.run(Promise.all(times(101, (i) => (i % 2 ? client.notify(address, note, i) : call(note, i)))));
    expect(seen.notes).toEqual(times(101, (i) => i));
  });

  test("a bug in a handler crashes the process", async () => {
    const bug = () => JSON.parse("bug");
    for (const handler of [bug, async () => bug()]) {
      const { world, server, call } = await simulate(1);
      server.handle(spare, handler);
      await expect(world.run(call(spare))).rejects.toThrow(SyntaxError);
    }
  });

  test("attached segments are released when the handler then fails, and kept data outlives it", async () => {
    const { world, server, call, far } = await simulate(1);
    const held = { releases: 0 };
    server.handle(spare, (_, served) => {
      Object.assign(held, { data: served.bulk[0], letGo: served.keep() });
      served.attach([Buffer.alloc(10)], () => held.releases++);
    });
    expect(await world.run(outcome(call(spare, undefined, { send: [Buffer.from("kept")] })))).toMatch(/^TooLarge/);
    expect([held.releases, held.data.toString()]).toEqual([1, "kept"]);
    const before = far.pool.outstanding;
    held.letGo();
    expect(far.pool.outstanding).toBe(before - 1);
    expect(held.letGo).toThrow("once");
  });
});

describe("bytes", () => {
  test("a turn's calls leave in one send, and their replies come in one receive", async () => {
    const { world, near, address } = await simulate(1, { network: STEADY });
    const counts = { sends: 0, receives: 0 };
    const host = tapped(near.host, { send: () => counts.sends++, received: () => counts.receives++ });
    const client = new RpcClient(host, CREDENTIALS);
    await world.run(client.call(address, echo, "", PATIENT));
    Object.assign(counts, { sends: 0, receives: 0 });
    await world.run(Promise.all(times(50, () => client.call(address, echo, "hello", PATIENT))));
    expect(counts).toEqual({ sends: 1, receives: 1 });
  });

  test("large segments are sent from, and received into, the caller's own memory", async () => {
    const { world, near, address } = await simulate(1);
    const [data, into] = [world.random.buffer(MiB), Buffer.alloc(MiB)];
    const direct = { sent: false, received: 0 };
    const host = tapped(near.host, {
      send: (parts) => (direct.sent ||= parts.includes(data)),
      received: ([first], length) => {
        if (first.buffer === into.buffer) direct.received += length;
      },
    });
    const options = { ...PATIENT, send: [data], receive: [into] };
    await world.run(new RpcClient(host, CREDENTIALS).call(address, mirror, { delayMs: 0 }, options));
    expect(into.equals(data) && direct.sent).toBe(true);
    expect(direct.received).toBeGreaterThan(MiB - 4 * KiB);
  });

  test("a short segment leaves the rest of its room alone, and a long one is refused", async () => {
    const { world, call } = await simulate(1);
    const receive = [Buffer.alloc(4), Buffer.alloc(2)];
    await world.run(call(fetch, [2, 1, 0], { receive }));
    expect([...Buffer.concat(receive)]).toEqual([1, 1, 0, 0, 2, 0]);
    expect(await world.run(outcome(call(fetch, [3, 3], { receive })))).toMatch(/^TooLarge: .*segment 1/);
    expect([...Buffer.concat(receive)]).toEqual([1, 1, 0, 0, 2, 0]);
    expect(await world.run(call(echo, "still here"))).toBe("still here");
  });

  test("a call past a limit is refused without connecting", async () => {
    const { call, world } = await simulate(1);
    const overBulk = Array(MAX_BULK_LENGTH / MiB)
      .fill(Buffer.alloc(MiB))
      .concat(Buffer.alloc(1));
    for (const extra of [
      { send: overBulk },
      { receive: overBulk },
      { send: Array(MAX_SEGMENTS + 1).fill(Buffer.of()) },
    ]) {
      expect(await outcome(call(echo, "", extra))).toMatch(/^TooLarge/);
    }
    expect(await outcome(call(echo, "x".repeat(MAX_MESSAGE_LENGTH)))).toMatch(/^TooLarge/);
    await world.advance(100);
    expect(world.network.streams.size).toBe(0);
  });
});

describe("the window", () => {
  test.each([
    ["requests", { requests: 3, bytes: MiB }, 10, 3],
    ["bytes", { requests: 100, bytes: 5000 }, 1000, 2],
    ["oversized requests, which go alone", { requests: 100, bytes: 5000 }, 6000, 1],
  ])("bounds %s", async (_, window, length, most) => {
    const { world, call, seen } = await simulate(1, { window });
    const extra = () => ({ send: [Buffer.alloc(length)], receive: [Buffer.alloc(length)] });
    await world.run(Promise.all(times(20, () => call(mirror, { delayMs: 10 }, extra()))));
    expect(seen.mostBusy).toBe(most);
  });

  test("lets notices pass, and waiting calls time out", async () => {
    const { world, call, client, address, seen } = await simulate(1, { window: { requests: 1, bytes: MiB } });
    const slow = call(mirror, { delayMs: 1000 });
    const waiting = outcome(call(note, 1, { timeoutMs: 100 }));
    void client.notify(address, note, 2);
    expect(await world.run(waiting)).toMatch(/^Timeout/);
    expect(seen.notes).toEqual([2]);
    await world.run(Promise.all([slow, call(note, 3)]));
    expect(seen.notes).toEqual([2, 3]);
  });

  test("has a bounded queue", async () => {
    const { world, call } = await simulate(1);
    const outcomes = await world.run(Promise.all(times(MAX_WAITING_CALLS + 1, () => outcome(call(echo, "")))));
    expect(outcomes.pop()).toMatch(/^Busy/);
    expect(new Set(outcomes)).toEqual(new Set(["ok"]));
  });
});

describe("failures", () => {
  test("each call times out at its own deadline, and a late reply is dropped", async () => {
    const { world, call } = await simulate(1);
    const into = Buffer.alloc(10 * KiB);
    const extra = { send: [Buffer.alloc(10 * KiB, 1)], receive: [into] };
    const patient = call(mirror, { delayMs: 600 });
    const endings = [300, 100, 200].map((timeoutMs) =>
      call(mirror, { delayMs: 500 }, { ...extra, timeoutMs }).catch((fault) => [fault.code, world.now]),
    );
    expect(await world.run(Promise.all(endings))).toEqual([300, 100, 200].map((at) => ["Timeout", at]));
    expect(await world.run(patient)).toEqual([]);
    expect(into.includes(1)).toBe(false);
  });

  test.each([
    ["request", "client", "server"],
    ["reply", "server", "client"],
  ])("a timeout in the middle of a %s gives the buffers back", async (_, from, to) => {
    const { world, call, leftovers } = await simulate(1, { network: { ...STEADY, bufferBytes: 1000 } });
    await world.run(call(echo, ""));
    const into = Buffer.alloc(100_000);
    const stalled = outcome(
      call(mirror, { delayMs: 0 }, { send: [Buffer.alloc(100_000, 1)], receive: [into], timeoutMs: 500 }),
    );
    const bystander = outcome(call(mirror, { delayMs: 5000 }));
    await world.advance(from === "client" ? 50 : 150);
    world.network.partition(from, to);
    expect(await world.run(stalled)).toMatch(/^Timeout/);
    expect(await world.run(bystander)).toMatch(/^Unreachable/);
    into.fill(0);
    world.network.heal();
    expect(await leftovers()).toBe(0);
    expect(into.includes(1)).toBe(false);
  });

  test("a server that is killed, or loses power, is reached again once it is back", async () => {
    for (const [stop, code] of [
      [({ far }) => far.kill(), /^Unreachable/],
      [({ world }) => world.cutPower("server"), /^Timeout/],
    ]) {
      const setup = await simulate(1);
      const { world, call, address } = setup;
      const pending = outcome(call(mirror, { delayMs: 100 }, { timeoutMs: 1000 }));
      await world.advance(50);
      stop(setup);
      expect(await world.run(pending)).toMatch(code);
      expect(await world.run(outcome(call(echo, "")))).toMatch(/^Unreachable: cannot connect/);
      await world.run(makeServer(world.spawn("server").host).server.listen(address));
      expect(await world.run(call(echo, "back"))).toBe("back");
    }
  });

  test.each([0, 0.5, 1.5, 2.5, 3.5, 4.5, 5.5, 50])(
    "disconnect and close end calls and notices after %f ms",
    async (ms) => {
      const { world, call, client, address, leftovers } = await simulate(1, { network: STEADY });
      for (const [end, code] of [
        [() => client.disconnect(address), /^Unreachable/],
        [() => client.close(), /^Closed/],
      ]) {
        const pending = [
          outcome(call(mirror, { delayMs: 1000 })),
          client.notify(address, note, 1, [Buffer.alloc(MiB)]),
        ];
        await world.advance(ms);
        end();
        expect((await world.run(Promise.all(pending)))[0]).toMatch(code);
      }
      expect(await outcome(call(echo, ""))).toMatch(/^Closed/);
      expect(await leftovers()).toBe(0);
    },
  );

  test("a closed server releases what it was sending, and refuses new clients", async () => {
    const { world, call, server, near, far } = await simulate(1);
    await world.run(call(echo, ""));
    const pending = outcome(call(fetch, [MiB], { receive: [Buffer.alloc(MiB)] }));
    await world.advance(0.01); // The request has left, and not arrived.
    near.pause();
    await world.advance(10);
    expect(far.pool.outstandingBytes).toBeGreaterThan(MiB);
    await world.run(server.close());
    expect(far.pool.outstanding).toBe(0);
    near.resume();
    expect(await world.run(pending)).toMatch(/^Unreachable/);
    expect(await world.run(outcome(call(echo, "")))).toMatch(/refused/);
  });
});

/** Random traffic under random faults. Buffers are overwritten as soon as their call settles. */
async function storm(seed) {
  const window = { requests: 1 + (seed % 8), bytes: 30_000 };
  const network = { splitChance: (seed % 4) / 4, bufferBytes: seed % 3 ? 64 * KiB : 3000 };
  const { world, call, far, leftovers } = await simulate(seed, { window, network });
  const { random } = world;
  const returned = [];
  let answered = 0;
  async function caller() {
    for (let i = 0; i < 15; i++) {
      const send = times(random.below(5), () => random.buffer(random.below(random.pick([1, 30, 3000, 40_000]))));
      const receive = send.map(({ length }) => Buffer.alloc(length + random.below(2)));
      const message = random.bytes(random.below(5000));
      const timeoutMs = random.pick([20, 1000, 1000]);
      try {
        await call(mirror, { delayMs: random.below(3) }, { send, receive, timeoutMs });
        expect(send.every((data, at) => data.equals(receive[at].subarray(0, data.length)))).toBe(true);
        expect(await call(echo, message, { timeoutMs })).toBe(message);
        answered++;
      } catch (error) {
        if (error.code !== "Timeout" && error.code !== "Unreachable") throw error;
      }
      for (const buffer of [...send, ...receive]) returned.push(buffer.fill(0));
    }
  }
  const faults = [
    () => world.network.breakConnections("server"),
    () => world.network.partition("server", "client"),
    () => far.pause(),
  ];
  for (let at = 20; at < 200; at += 60) {
    world.after(at, random.pick(faults));
    world.after(at + 30, () => {
      world.network.heal();
      far.resume();
    });
  }
  await world.run(Promise.all(times(6, caller)));
  expect(await leftovers()).toBe(0);
  expect(returned.every((buffer) => buffer.equals(Buffer.alloc(buffer.length)))).toBe(true);
  expect(answered).toBeGreaterThan(0);
  expect(world.metrics.counts.has("rpc_protocol_breach")).toBe(false);
  return world.digest;
}

test("under faults, calls get right answers or clean failures, and a seed replays", async () => {
  const digests = [];
  for (let seed = 0; seed < 60; seed++) digests.push(await storm(seed));
  expect(await storm(7)).toBe(digests[7]);
});
