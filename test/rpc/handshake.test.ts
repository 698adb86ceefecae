import { expect, test } from "vitest";
import { fromByteString } from "../../src/core/bytes.ts";
import { RpcClient } from "../../src/rpc/client.ts";
import { deriveCredentials } from "../../src/rpc/credentials.ts";
import { HANDSHAKE_TIMEOUT_MS } from "../../src/rpc/handshake.ts";
import { adminOnly, CREDENTIALS, drain, echo, outcome, PATIENT, SECRET, sendRaw, simulate, tapped } from "./fixture.ts";

const VERSION_AT = 6;
const OTHER_VERSION = Buffer.from("CATENA\x63\0\0\0", "latin1");

const callAs = ({ world, near, address }, credentials, method = echo, host = near.host) => {
  const client = new RpcClient(host, credentials);
  return world.run(outcome(client.call(address, method, "", PATIENT)).finally(() => client.close()));
};

/** The two steps and the request that a client sends, and all that the server sends. */
async function record(setup) {
  const [said, heard] = [[], []];
  const host = tapped(setup.near.host, {
    send: (parts) => said.push(Buffer.concat(parts)),
    received: (into, length) => heard.push(Buffer.concat(into, length)),
  });
  expect(await callAs(setup, CREDENTIALS, echo, host)).toBe("ok");
  return { said, heard };
}

/** Sends each step after a pause, and returns all that the peer says before it hangs up. */
async function recite(world, stream, steps) {
  const answer = drain(stream);
  for (const step of steps) {
    await world.sleep(10);
    await sendRaw(stream, step);
  }
  return answer;
}

async function impostor(setup, steps) {
  const { world, far } = setup;
  const { address } = await world.run(far.host.network.listen("server:0", (stream) => recite(world, stream, steps)));
  return callAs({ ...setup, address }, CREDENTIALS);
}

test("a key is the HMAC-SHA-256 of its identity", () => {
  // printf 'catena key\0client\0tester' | openssl dgst -sha256 -hmac 0123456789abcdef
  expect(fromByteString(CREDENTIALS.key).toString("hex")).toBe(
    "073a02506b2194a722cdebcc2bcc53284e0f9a92d58dffa37af6524af7cf3785",
  );
});

test("a wrong secret, or a key for another role or id, is refused", async () => {
  const setup = await simulate(1);
  for (const credentials of [
    deriveCredentials("another secret", CREDENTIALS),
    { ...CREDENTIALS, role: "admin" },
    { ...CREDENTIALS, id: "other" },
  ]) {
    expect(await callAs(setup, credentials)).toMatch(/^Unauthorized: server:\d+ refused the secret: use the cluster/);
  }
  expect(setup.lines).toEqual([expect.stringContaining("wrong secret")]);
  expect(await callAs(setup, deriveCredentials(SECRET, { role: "admin", id: "root" }), adminOnly)).toBe("ok");
  expect(await callAs(setup, { ...CREDENTIALS, id: "x".repeat(600) })).toMatch(/^TooLarge/);
  expect(await setup.leftovers()).toBe(0);
});

test("neither key nor secret crosses the network, and a recording fools neither side", async () => {
  const setup = await simulate(1, { network: { splitChance: 0 } });
  const { world, near, address } = setup;
  const { said, heard } = await record(setup);
  const wire = Buffer.concat([...said, ...heard]).toString("latin1");
  expect([CREDENTIALS.id, CREDENTIALS.key, SECRET].map((each) => wire.includes(each))).toEqual([true, false, false]);

  await world.run(recite(world, await world.run(near.host.network.connect(address, 100)), said));
  expect(world.metrics.counts.get("rpc_handshake_refused")).toBe(1);
  expect(await impostor(setup, heard)).toMatch(/^Unauthorized: .* does not know the cluster's secret/);
});

test("a client says what is wrong with a server that is not its kind", async () => {
  const setup = await simulate(1);
  expect(await impostor(setup, [Buffer.from("HTTP/1.1 400 Bad Request\r\n")])).toMatch(
    /^Incompatible: .*check the address/,
  );
  expect(await impostor(setup, [OTHER_VERSION])).toMatch(
    /^Incompatible: .*version 99 and this program 1: run the same/,
  );
  expect(await impostor(setup, [])).toMatch(/^Unreachable: .*did not finish the handshake/);
});

test("a server names its version to another, and drops strangers at once or at the deadline", async () => {
  const { world, near, address, leftovers } = await simulate(1);
  async function visit(steps) {
    const began = world.now;
    const answer = await world.run(recite(world, await world.run(near.host.network.connect(address, 100)), steps));
    return { answer, waited: world.now - began >= HANDSHAKE_TIMEOUT_MS - 1 };
  }
  const nothing = Buffer.alloc(0);
  expect((await visit([OTHER_VERSION])).answer.readUInt16LE(VERSION_AT)).toBe(1);
  expect(await visit([Buffer.from("G")])).toEqual({ answer: nothing, waited: false });
  expect(await visit([Buffer.from("CATENA\x01\0\xff\xff", "latin1")])).toEqual({ answer: nothing, waited: false });
  expect(await visit([Buffer.from("CAT")])).toEqual({ answer: nothing, waited: true });
  expect(await leftovers()).toBe(0);
});

test("silent strangers cannot keep a client out", async () => {
  const { world, near, address, call } = await simulate(1, { maxStrangers: 4 });
  for (let i = 0; i < 20; i++) void drain(await world.run(near.host.network.connect(address, 100)));
  await world.advance(10);
  expect(world.network.streams.size).toBe(2 * 4);
  expect(await world.run(call(echo, "in"))).toBe("in");
});

test("no change to a handshake's bytes is accepted, or crashes either side", async () => {
  const setup = await simulate(1);
  const { world, near, address } = setup;
  const { random } = world;
  for (let round = 0; round < 1000; round++) {
    // Each side sends more than this in its two steps.
    let target = random.below(80);
    const flip = (bytes, length) => {
      if (target >= 0 && target < length) bytes[target] ^= 1 + random.below(255);
      target -= length;
    };
    const watch =
      round % 2 ? { alter: (step) => flip(step, step.length) } : { received: ([into], length) => flip(into, length) };
    const host = tapped(near.host, watch);
    expect(await callAs({ world, address }, CREDENTIALS, echo, host)).toMatch(
      /^(Unauthorized|Incompatible|Malformed|Unreachable)/,
    );
  }
  expect(await setup.leftovers()).toBe(0);
});
