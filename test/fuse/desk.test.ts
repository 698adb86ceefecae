import * as fc from "fast-check";
import { expect, test } from "vitest";
import { isFault } from "../../src/core/errors.ts";
import { decode, encode } from "../../src/core/layout.ts";
import * as errands from "../../src/files/errands.ts";
import { Desk } from "../../src/fuse/desk.ts";
import * as protocol from "../../src/fuse/desk-protocol.ts";
import { Exchanges, IDLE_MS, MAX_EXCHANGES_PER_USER } from "../../src/fuse/exchanges.ts";
import { simulate } from "../files/rig.ts";

const ticket = "0123456789abcdef";
const PATHS = ["", ".", "..", "/", "a", "a/b", "../out", "a/../../out", "/out", "\0", "x".repeat(300), "gone"];

test("any name is a call or is refused, and the longest call fits in a name", async () => {
  const word = fc.oneof(fc.constantFrom("add", "start", "read", "stale", ticket, "12", "-1", "1e3", ""), fc.string());
  const holds = (words: string[]) => {
    try {
      const call = protocol.parseDeskName(protocol.DESK_PREFIX + words.join("."));
      expect(protocol.parseDeskName(protocol.deskName(call).replace(/\.$/, ".A"))).toEqual(call);
    } catch (error) {
      if (!isFault(error, "Unsupported")) throw error;
    }
  };
  await fc.assert(fc.property(fc.array(word, { maxLength: 4 }), holds), { seed: 1, numRuns: 20_000 });
  const piece = Buffer.alloc(protocol.BYTES_PER_ADD);
  expect(protocol.deskName({ verb: "add", ticket, piece }).length).toBeLessThanOrEqual(255);
});

test("no request, however damaged, does worse than fail, or reaches outside its directory", async () => {
  const path = fc.constantFrom(...PATHS);
  const number = fc.option(fc.constantFrom(0, 1, 4096, 2 ** 32 - 1), { nil: undefined });
  const paths = { path, name: path, to: fc.option(path, { nil: undefined }) };
  const numbers = { inode: number, since: number, ms: number, chunkSize: number, stripe: number };
  const request = fc.record({ ...paths, ...numbers, each: fc.boolean(), bytes: fc.record({ value: number }) });
  const damage = fc.array(fc.tuple(fc.nat(), fc.nat(255)), { maxLength: 2 });
  const cases = fc.tuple(fc.constantFrom(...errands.ERRANDS), request, damage);
  const samples = await fc.sample(cases, { seed: 1, numRuns: 2000 });

  await simulate(1, async ({ join }) => {
    const { client, cluster } = await join();
    await cluster.setTrashTime("/", 86_400_000);
    for (const path of ["/in/a/b", "/in/gone", "/out/kept", "/out/gone"])
      await cluster.mkdir(path, { recursive: true });
    for (const path of ["/in/gone", "/out/gone"]) await cluster.rmdir(path);
    const outside = async () => [await cluster.stat("/out"), await cluster.stat("/"), await cluster.listTrash("/out")];
    const before = await outside();
    const inode = (await cluster.stat("/in")).ino;
    const mandate = { client, inode, caller: { uid: 0, groups: [0] }, maySetQuotas: true, onChanged() {} };

    let performed = 0;
    for (const [errand, wanted, flips] of samples) {
      const encoded = protocol.encodeRequest(errand, wanted);
      for (const [at, byte] of flips) encoded[at % encoded.length] = byte;
      try {
        const decoded = protocol.decodeRequest(encoded);
        encode(decoded.errand.response, await decoded.errand.perform(mandate, decoded.request));
        performed++;
      } catch (error) {
        if (!isFault(error)) throw error;
      }
    }
    expect(performed).toBeGreaterThan(300);
    expect(await outside()).toEqual(before);
  });
});

test("a change that is started by getxattr, or in another's name, is refused", async () => {
  const desk = new Desk({ host: { clock: { now: () => 0 } } });
  const outcomeOf = async (op: string, uid: number) => {
    const header = { uid, gid: 0, node: 1, thread: process.pid };
    const serve = (op: string, call) => desk.serve({ op, header, name: protocol.deskName({ ticket, ...call }) });
    await serve("getxattr", { verb: "add", piece: protocol.encodeRequest(errands.removeTree, { name: "d" }) });
    await serve(op, { verb: "start" });
    return decode(protocol.Outcome, await serve("getxattr", { verb: "read", offset: 0 }));
  };
  expect((await outcomeOf("getxattr", process.geteuid())).message).toMatch(/must be started by setxattr/);
  expect((await outcomeOf("setxattr", process.geteuid() + 1)).message).toMatch(/another file system/);
});

test("exchanges are private, bounded and forgotten when idle", async () => {
  let now = 0;
  const exchanges = new Exchanges({ now: () => now });
  const id = (ticket: number, uid = 5, node = 1) => ({ uid, node, ticket: String(ticket) });
  const byte = Buffer.of(1);
  for (let i = 0; i < MAX_EXCHANGES_PER_USER; i++) exchanges.add(id(i), byte);
  expect(() => exchanges.add(id(-1), byte)).toThrow(/too many/);
  exchanges.add(id(-1, 6), byte);
  expect(() => exchanges.add(id(0), Buffer.alloc(protocol.MAX_REQUEST_BYTES))).toThrow(/too long/);

  const response = Buffer.alloc(protocol.BYTES_PER_READ + 1, 7);
  exchanges.start(id(0), async () => response);
  expect(() => exchanges.start(id(0), async () => response)).toThrow(/no exchange/);
  for (const other of [id(0, 6), id(0, 5, 2)]) await expect(exchanges.read(other, 0)).rejects.toThrow(/no exchange/);
  const parts = [await exchanges.read(id(0), 0), await exchanges.read(id(0), protocol.BYTES_PER_READ)];
  expect(decode(protocol.Outcome, Buffer.concat(parts))).toEqual({ kind: "done", response });

  now += IDLE_MS;
  for (let i = 0; i < MAX_EXCHANGES_PER_USER; i++) exchanges.add(id(1000 + i), byte);
});
