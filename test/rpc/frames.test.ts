/** Peers that know the secret and then break the protocol. */
import { expect, test } from "vitest";
import { MiB } from "../../src/core/bytes.ts";
import { encode } from "../../src/core/layout.ts";
import { MAX_BULK_LENGTH, MAX_MESSAGE_LENGTH, MAX_SEGMENTS } from "../../src/rpc/channel.ts";
import { HEADER, HEADER_LENGTH, writeHeader } from "../../src/rpc/frame.ts";
import { admit, introduce } from "../../src/rpc/handshake.ts";
import { CREDENTIALS, drain, echo, fetch, mirror, outcome, PATIENT, SECRET, sendRaw, simulate } from "./fixture.ts";

function frame({
  kind = "request",
  method = mirror.id,
  id = 0,
  replyRoom = 0,
  message = Buffer.alloc(4),
  segments = [],
}) {
  const header = Buffer.alloc(HEADER_LENGTH + 4 * segments.length);
  writeHeader({ kind, method, id, replyRoom, message, segments }, header, 0);
  return Buffer.concat([header, message, ...segments]);
}

function patched(bytes, at, value) {
  bytes.writeUInt32LE(value, at);
  return bytes;
}

const badFrames = (kind) => [
  ["an unknown kind", patched(frame({ kind }), HEADER.kind, 9), "Malformed"],
  ["a huge message", patched(frame({ kind }), HEADER.messageLength, MAX_MESSAGE_LENGTH + 1), "TooLarge"],
  ["too many segments", patched(frame({ kind }), HEADER.segmentCount, MAX_SEGMENTS + 1), "TooLarge"],
  ["a huge segment", patched(frame({ kind, segments: [Buffer.of()] }), HEADER_LENGTH, MAX_BULK_LENGTH + 1), "TooLarge"],
  ["a frame meant for the other side", frame({ kind: kind === "reply" ? "request" : "reply" }), "Malformed"],
];

async function rawClient({ near, address }) {
  const stream = await near.host.network.connect(address, 100);
  await introduce(near.host, stream, address, CREDENTIALS);
  return stream;
}

/** A server that answers the first request with these bytes. */
async function rawServer({ far, world }, bytes) {
  const listener = await far.host.network.listen("server:0", async (stream) => {
    await admit(far.host, stream, SECRET, { requests: 8, bytes: MiB });
    void drain(stream);
    await world.sleep(10);
    await sendRaw(stream, bytes);
    listener.close();
  });
  return listener.address;
}

test("the frame format stays as it is", () => {
  const fields = {
    kind: "reply",
    method: 0x201,
    id: 5,
    replyRoom: 6,
    message: Buffer.of(7),
    segments: [Buffer.of(8, 9)],
  };
  expect(frame(fields).toString("hex")).toBe(
    "0200 0102 05000000 06000000 01000000 01000000 02000000 07 0809".replaceAll(" ", ""),
  );
});

test.each(badFrames("request"))("a server hangs up on %s, and serves others", async (_, bytes, code) => {
  const setup = await simulate(1);
  const { world, lines, call, leftovers } = setup;
  const stream = await world.run(rawClient(setup));
  await world.run(Promise.all([sendRaw(stream, bytes), drain(stream)]), 10);
  expect(lines).toEqual([expect.stringMatching(`client tester.*${code}`)]);
  expect(await world.run(call(echo, "fine"))).toBe("fine");
  expect(await leftovers()).toBe(0);
});

test.each([
  ...badFrames("reply"),
  ["an answer to nothing", frame({ kind: "reply", id: 77 }), "Malformed"],
  ["a reply that does not decode", frame({ kind: "reply", message: Buffer.of(1) }), "Malformed"],
])("a client fails its call on %s", async (_, bytes, code) => {
  const setup = await simulate(1);
  const { world, client, leftovers } = setup;
  const address = await world.run(rawServer(setup, bytes));
  expect(await world.run(outcome(client.call(address, echo, "", PATIENT)), 100)).toMatch(new RegExp(`^${code}: .+$`));
  expect(await leftovers()).toBe(0);
});

test("a client that ignores the window is cut off", async () => {
  const setup = await simulate(1, { window: { requests: 4, bytes: MiB } });
  const { world, seen, lines } = setup;
  const stream = await world.run(rawClient(setup));
  const slow = frame({ message: encode(mirror.request, { delayMs: 1000 }) });
  await world.run(Promise.all([sendRaw(stream, Buffer.concat(Array(10).fill(slow))), drain(stream)]), 100);
  expect(seen.mostBusy).toBe(4);
  expect(lines).toEqual([expect.stringContaining("window")]);
});

test("a client that never reads cannot pile up replies", async () => {
  const setup = await simulate(1, { window: { requests: 100, bytes: 2 * MiB } });
  const { world, far } = setup;
  const stream = await world.run(rawClient(setup));
  const request = frame({ method: fetch.id, message: encode(fetch.request, [MiB]), replyRoom: MiB });
  let sent = 0;
  for (; sent < 50 && (await world.run(sendRaw(stream, request))); sent++) await world.advance(5);
  expect(sent).toBe(3);
  expect(far.pool.outstanding).toBe(0);
});

/** A few good frames, with a few bytes changed, and perhaps cut short. */
function mangled(random, kinds) {
  const frames = Array.from({ length: 1 + random.below(4) }, (_, id) => {
    const segments = Array.from({ length: random.below(3) }, () => random.buffer(random.below(20)));
    return frame({ kind: random.pick(kinds), id, replyRoom: 100, segments });
  });
  const bytes = Buffer.concat(frames);
  for (let i = random.below(4); i > 0; i--) bytes[random.below(bytes.length)] = random.pick([0, 1, 2, 3, 16, 255]);
  return random.chance(0.2) ? bytes.subarray(0, random.below(bytes.length)) : bytes;
}

test("mangled requests neither crash a server nor leak", async () => {
  const setup = await simulate(1, { network: { splitChance: 0.5 } });
  const { world, call, leftovers } = setup;
  await world.run(async () => {
    for (let round = 0; round < 2000; round++) {
      const stream = await rawClient(setup);
      await sendRaw(stream, mangled(world.random, ["request", "notice"]));
      await world.sleep(world.random.below(3));
      stream.close();
    }
  });
  expect(world.metrics.counts.get("rpc_protocol_breach")).toBeGreaterThan(100);
  expect(world.metrics.counts.get("rpc_request_refused")).toBeGreaterThan(20);
  await world.advance(2 ** 32); // A mangled delay keeps its handler, and so its data, for this long.
  expect(await world.run(call(echo, "fine"))).toBe("fine");
  expect(await leftovers()).toBe(0);
});

test("mangled replies settle every call, and write nowhere but in its room", async () => {
  const setup = await simulate(1, { network: { splitChance: 0.5 } });
  const { world, client, leftovers } = setup;
  const codes = new Set();
  await world.run(async () => {
    for (let round = 0; round < 1000; round++) {
      const address = await rawServer(setup, mangled(world.random, ["reply", "reply", "fault"]));
      const memory = Buffer.alloc(64);
      const options = { timeoutMs: 100, receive: [memory.subarray(0, 16), memory.subarray(32, 48)] };
      const calls = [0, 1, 2].map(() => outcome(client.call(address, echo, "", options)));
      for (const each of await Promise.all(calls)) codes.add(each.split(":")[0]);
      expect(Buffer.concat([memory.subarray(16, 32), memory.subarray(48)]).equals(Buffer.alloc(32))).toBe(true);
    }
  });
  expect([...codes].sort()).toEqual(["Malformed", "Timeout", "TooLarge", "ok"]);
  expect(await leftovers()).toBe(0);
});
