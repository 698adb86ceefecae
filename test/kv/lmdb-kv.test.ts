import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { open as openFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { open } from "lmdb";
import { expect, onTestFinished, test, vi } from "vitest";
import { readCounter } from "../../src/kv/kv.ts";
import { openLmdbKv } from "../../src/kv/lmdb-kv.ts";
import { SeededRandom } from "../sim/random.ts";
import { kvContract } from "./contract.ts";
import { run, transfer } from "./workload.ts";

const SLOW = 60_000;

function newDir() {
  const dir = mkdtempSync(join(tmpdir(), "catena-kv-"));
  onTestFinished(() => rmSync(dir, { recursive: true }));
  return join(dir, "store.d");
}

async function openStore(dir = newDir()) {
  const kv = await openLmdbKv(dir);
  onTestFinished(() => kv.close());
  return kv;
}

const worker = (...args) => [join(import.meta.dirname, "worker.ts"), ...args.map(String)];
const transfers = (kv) => run(kv, async (t) => readCounter(await t.get("transfers")));

kvContract(() => openStore());

test("processes that share a store are serializable", { timeout: SLOW }, async () => {
  const dir = newDir();
  const children = [1000, 2000].map((seed) => spawn(process.execPath, worker(dir, seed, 200), { stdio: "ignore" }));
  const exits = Promise.all(children.map(async (child) => (await once(child, "exit"))[0]));
  const kv = await openStore(dir);
  let own = 0;
  while (children.some((child) => child.exitCode === null && child.signalCode === null)) await transfer(kv, own++, 1);
  expect(await exits).toEqual([0, 0]);
  expect(await transfers(kv)).toBe(400 + own);
});

test("a transaction sees another process's commit without a turn of the loop", { timeout: SLOW }, async () => {
  const dir = newDir();
  const kv = await openStore(dir);
  expect(await transfers(kv)).toBe(0);
  execFileSync(process.execPath, worker(dir, 1, 1));
  expect(await transfers(kv)).toBe(1);
});

test("killing a writer loses no commit and blocks no one", { timeout: SLOW }, async () => {
  const dir = newDir();
  const kv = await openStore(dir);
  const child = spawn(process.execPath, worker(dir, 1, 20_000));
  let acknowledged = 0;
  child.stdout.on("data", (dots) => {
    acknowledged += dots.length;
    if (acknowledged > 50) child.kill("SIGKILL");
  });
  await once(child, "close");
  await transfer(kv, 0, 1);
  expect(acknowledged).toBeGreaterThan(50);
  expect(await transfers(kv)).toBeGreaterThan(acknowledged);
});

test("a burst of commits is there after reopening", async () => {
  const dir = newDir();
  const kv = await openLmdbKv(dir);
  await Promise.all(Array.from({ length: 2000 }, () => run(kv, (t) => t.add("transfers", 1))));
  await kv.close();
  expect(await transfers(await openStore(dir))).toBe(2000);
});

test.each([
  ["a newer format", "\xffformat", /"catena-kv 2".*upgrade/],
  ["someone else's database", "\x01other", /not Catena's/],
])("%s is refused", async (_, key, message) => {
  const dir = newDir();
  const database = open({ path: dir, noSubdir: false, encoding: "binary", keyEncoding: "binary" });
  await database.put(Buffer.from(key, "latin1"), Buffer.from("catena-kv 2"));
  await database.close();
  await expect(openLmdbKv(dir)).rejects.toMatchObject({ code: "WrongFormat", message: expect.stringMatching(message) });
});

test("a file that is not a database is refused and left alone", async () => {
  const dir = newDir();
  const garbage = "not a database\n".repeat(1000);
  mkdirSync(dir);
  writeFileSync(join(dir, "data.mdb"), garbage);
  await expect(openLmdbKv(dir)).rejects.toThrow(/cannot open the key-value store/);
  expect(readFileSync(join(dir, "data.mdb"), "utf8")).toBe(garbage);
});

test("a process that was idle while the log wrapped round catches up", async () => {
  const dir = newDir();
  const [idle, busy] = [await openStore(dir), await openStore(dir)];
  await transfer(idle, 1, 1);
  const early = idle.begin();
  await transfer(busy, 2, 150);
  expect(readCounter(await early.get("transfers"))).toBe(1);
  early.abort();
  await transfer(idle, 1, 1);
  expect([await transfers(idle), await transfers(busy)]).toEqual([152, 152]);
});

test("no one sees a commit before it is flushed, and the loop turns meanwhile", async () => {
  const kv = await openStore();
  const attempt = kv.begin();
  attempt.add("transfers", 1);
  const commit = attempt.commit();
  await new Promise((resolve) => process.nextTick(resolve));
  expect(await transfers(kv)).toBe(0);
  await commit;
  expect(await transfers(kv)).toBe(1);
});

test("a power cut that loses the head and tears the last record loses no earlier commit", async () => {
  const random = new SeededRandom(3);
  const dir = newDir();
  const logs = ["log.0", "log.1"].map((name) => join(dir, name));
  let expected = 0;
  for (let round = 0; round < 12; round++) {
    const kv = await openLmdbKv(dir);
    expect(await transfers(kv)).toBe(expected);
    const staleHead = random.chance(0.5) ? readFileSync(join(dir, "head")) : "";
    const count = random.below(40);
    await transfer(kv, round, count);
    expected += count;
    const before = logs.map((path) => readFileSync(path));
    await run(kv, (t) => t.add("transfers", 1_000_000));
    await kv.close();
    for (const [i, path] of logs.entries()) {
      const after = readFileSync(path);
      const written = [...after.keys()].filter((at) => after[at] !== before[i][at]);
      const lost = random.pick(written);
      if (lost !== undefined) writeFileSync(path, after.fill(before[i][lost], lost, lost + 1));
    }
    writeFileSync(join(dir, "head"), staleHead);
  }
});

test.each([
  ["damaged", (path) => writeFileSync(path, readFileSync(path).fill(7, 20, 30)), /lost flushed commits/],
  ["missing", (path) => rmSync(path), /cannot open.*log\.0/],
])("a %s log is refused, and not read as a shorter history", async (_, harm, message) => {
  const dir = newDir();
  const kv = await openLmdbKv(dir);
  await transfer(kv, 1, 3);
  await kv.close();
  harm(join(dir, "log.0"));
  await expect(openLmdbKv(dir)).rejects.toThrow(message);
});

/** Makes chosen writes to a new store's log fail as on Linux: the page cache has the bytes, and the device never will. */
async function faultyDevice(dir) {
  const path = join(dir, "log.0");
  const durable = readFileSync(path);
  const handle = await openFile(path);
  const prototype = Object.getPrototypeOf(handle);
  await handle.close();
  const { write } = prototype;
  const device = {
    /** For the next writes: a failure that is "cached", or one that is "refused" outright. */
    fates: [],
    powerCut() {
      writeFileSync(path, durable);
      writeFileSync(join(dir, "head"), "");
    },
  };
  const spy = vi.spyOn(prototype, "write").mockImplementation(async function (data, start, length, position) {
    const fate = device.fates.shift();
    const result = fate !== "refused" && (await write.call(this, data, start, length, position));
    if (fate) throw Object.assign(new Error("i/o error"), { code: "EIO" });
    data.copy(durable, position, start, start + result.bytesWritten);
    return result;
  });
  onTestFinished(() => spy.mockRestore());
  return device;
}

async function failToCommit(kv) {
  const attempt = kv.begin();
  attempt.set("failed", Buffer.alloc(20_000, 1));
  await expect(attempt.commit()).rejects.toMatchObject({ code: "CommitUnknown" });
}

test("a commit that failed does not appear when another process opens the store", async () => {
  const dir = newDir();
  const kv = await openStore(dir);
  (await faultyDevice(dir)).fates = ["cached", "cached"];
  await failToCommit(kv);
  await openStore(dir);
  expect(await run(kv, async (t) => (await t.get("failed"))?.length)).toBeUndefined();
});

test("later commits do not rest on a record that only the page cache holds", async () => {
  const dir = newDir();
  const first = await openLmdbKv(dir);
  const device = await faultyDevice(dir);
  device.fates = ["cached", "refused"];
  await failToCommit(first);
  await first.close();
  device.fates = [];
  const second = await openLmdbKv(dir);
  await transfer(second, 1, 3);
  await second.close();
  device.powerCut();
  expect(await transfers(await openStore(dir))).toBe(3);
});

test("a transaction that is open when the store closes fails with a fault", async () => {
  const kv = await openStore();
  const attempt = kv.begin();
  await kv.close();
  await expect(attempt.get("a")).rejects.toMatchObject({ code: "Closed" });
  await expect(attempt.range("a", "b", 1)).rejects.toMatchObject({ code: "Closed" });
  attempt.abort();
});
