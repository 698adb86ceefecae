import { randomFillSync } from "node:crypto";
import { once } from "node:events";
import { readdirSync } from "node:fs";
import { createServer } from "node:http";
import { afterEach, beforeEach, expect, test, vi } from "vitest";
import { KiB, MiB } from "../../src/core/bytes.ts";
import { MAX_SEGMENTS } from "../../src/rpc/channel.ts";
import { RpcClient } from "../../src/rpc/client.ts";
import { deriveCredentials } from "../../src/rpc/credentials.ts";
import { createHost } from "../../src/sys/system.ts";
import { CREDENTIALS, echo, makeServer, mirror, outcome, PATIENT } from "./fixture.ts";

const real = {};

beforeEach(async () => {
  const system = createHost();
  real.lent = 0;
  const pool = {
    take(length) {
      real.lent++;
      return system.pool.take(length);
    },
    give(buffer) {
      real.lent--;
      system.pool.give(buffer);
    },
  };
  real.host = { ...system, pool };
  real.server = makeServer(real.host).server;
  real.address = await real.server.listen("127.0.0.1:0");
  real.client = new RpcClient(real.host, CREDENTIALS);
});

afterEach(async () => {
  real.client.close();
  await real.server.close();
  await vi.waitFor(() => expect(real.lent).toBe(0), 30_000);
  real.host.close();
});

async function mirrors(lengths) {
  const send = lengths.map((length) => randomFillSync(Buffer.allocUnsafe(length)));
  const receive = lengths.map((length) => Buffer.alloc(length));
  await real.client.call(real.address, mirror, { delayMs: 0 }, { ...PATIENT, send, receive });
  return send.every((data, i) => data.equals(receive[i]));
}

test("many calls of mixed sizes are in flight at once", async () => {
  const sizes = [0, 1, 100, 2 * KiB, 2 * KiB + 1, 4 * KiB, 70_000];
  const calls = Array.from({ length: 3000 }, (_, i) => mirrors([sizes[i % 7], sizes[i % 5]]));
  expect(new Set(await Promise.all(calls))).toEqual(new Set([true]));
});

test("the largest chunk, the most segments and a long message get through", async () => {
  const message = "m".repeat(5 * MiB);
  const calls = [
    mirrors([64 * MiB, 100]),
    mirrors(Array(MAX_SEGMENTS).fill(3000)),
    real.client.call(real.address, echo, message, PATIENT).then((answer) => answer === message),
  ];
  expect(await Promise.all(calls)).toEqual([true, true, true]);
});

test("a wrong secret, a web server and a closed port are told apart", async () => {
  const stranger = new RpcClient(real.host, deriveCredentials("wrong", CREDENTIALS));
  expect(await outcome(stranger.call(real.address, echo, "", PATIENT))).toMatch(/^Unauthorized/);
  const web = createServer().listen(0, "127.0.0.1");
  await once(web, "listening");
  const address = `127.0.0.1:${web.address().port}`;
  expect(await outcome(real.client.call(address, echo, "", PATIENT))).toMatch(/^Incompatible/);
  await once(web.close(), "close");
  expect(await outcome(real.client.call(address, echo, "", PATIENT))).toMatch(/^Unreachable/);
});

test("thousands of connections leave no descriptor or buffer behind", async () => {
  const descriptors = () => readdirSync("/proc/self/fd").length;
  const before = descriptors();
  async function churn() {
    for (let i = 0; i < 300; i++) {
      const client = new RpcClient(real.host, CREDENTIALS);
      const answer = outcome(client.call(real.address, echo, "", PATIENT));
      if (i % 3) expect(await answer).toBe("ok");
      else await new Promise(setImmediate);
      client.close();
    }
  }
  await Promise.all(Array.from({ length: 10 }, churn));
  await vi.waitFor(() => expect([descriptors() <= before, real.lent]).toEqual([true, 0]), 30_000);
});
