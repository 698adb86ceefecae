import { randomBytes } from "node:crypto";
import {
  constants,
  cpSync,
  existsSync,
  mkdtempSync,
  readdirSync,
  readFileSync,
  readlinkSync,
  realpathSync,
  rmSync,
  writeFileSync,
} from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { afterEach, beforeEach, expect, test } from "vitest";
import { KiB, MiB } from "../../src/core/bytes.ts";
import { openEngine } from "../../src/engine/engine.ts";
import { openLmdbIndex } from "../../src/kv/lmdb-index.ts";
import { createHost, type SystemHost } from "../../src/sys/system.ts";
import { FakeDevice, TINY_SIZES } from "../sim/disk.ts";
import { write } from "./model.ts";
import { OWNER, put, read, updateOf } from "./rig.ts";

let host: SystemHost;
let root: string;

beforeEach(() => {
  host = createHost();
  root = mkdtempSync(join(tmpdir(), "catena-engine-"));
});

afterEach(() => {
  host.close();
  rmSync(root, { recursive: true });
});

async function open(dir = root, sizes = {}) {
  const events = { onDamage() {}, onFailure: (fault: Error) => expect.unreachable(fault.message) };
  return openEngine(host, await host.openDisk(dir), openLmdbIndex(join(dir, "index")), { owner: OWNER, sizes }, events);
}

test.for(["LMDB", "the fake"])("%s keeps an index in byte order", async (kind) => {
  const index = kind === "LMDB" ? openLmdbIndex(root) : new FakeDevice(host.random).attach(host).index;
  const keys = ["a", "a\0", "a\0\0", "a\x7f", "a\x80", `b${"\xff".repeat(1977)}`];
  const range = (start: string, end: string, limit: number) =>
    index.range(start, end, limit).map(({ key, value }) => `${keys.indexOf(key)}=${value}`);
  expect(index.get("a")).toBeUndefined();
  await index.write(keys.map((key, at) => ({ key, value: Buffer.from(`v${at}`) })).reverse());
  expect(range("a", "c", 10)).toEqual(["0=v0", "1=v1", "2=v2", "3=v3", "4=v4", "5=v5"]);
  expect(range("a\0", "a\x80", 2)).toEqual(["1=v1", "2=v2"]);
  await index.write([{ key: "a\0", value: undefined }]);
  expect(range("a", "a\x7f", 10)).toEqual(["0=v0", "2=v2"]);
  expect(index.get("a\x80")?.toString()).toBe("v4");
  await index.close();
});

test("chunks of unaligned sizes survive checkpoints and a reopening", async () => {
  const engine = await open(root, TINY_SIZES);
  const chunks = [1, 4095, 4097, 70_001, MiB, 5 * MiB + 3].map((length) => randomBytes(length));
  await Promise.all(
    chunks.map(async (data, key) => {
      await put(engine.target(1), { [key]: [write(0, data)] });
      for (let i = 1; i <= 20; i++) {
        const offset = (i * 7919) % data.length;
        const piece = randomBytes(Math.min(3 * KiB, data.length - offset));
        piece.copy(data, offset);
        await put(engine.target(1), { [key]: [write(offset, piece)] });
      }
    }),
  );
  await engine.close();
  const reopened = await open();
  for (const [key, data] of chunks.entries()) {
    expect(data.equals((await read(reopened.target(1), `${key}`)) as Buffer)).toBe(true);
  }
  expect(reopened.audit()).toEqual({ chunks: 6, blocks: 6, blocksInTransit: 0 });
  await reopened.close();
}, 60_000);

test("journals are synchronous from a disk's first opening on", async () => {
  const flagsOfJournals = () =>
    readdirSync("/proc/self/fd")
      .filter((fd) => existsSync(`/proc/self/fd/${fd}`))
      .filter((fd) => readlinkSync(`/proc/self/fd/${fd}`).startsWith(join(realpathSync(root), "journal-")))
      .map((fd) => Number.parseInt(/flags:\s*(\d+)/.exec(readFileSync(`/proc/self/fdinfo/${fd}`, "utf8"))[1], 8));
  for (const _ of ["formatted", "reopened"]) {
    const engine = await open();
    const synchronous = flagsOfJournals().map((flags) => (flags & constants.O_DSYNC) !== 0);
    await engine.close();
    expect(new Set(synchronous)).toEqual(new Set([true]));
  }
});

test("the files of a running engine recover from their journal", async () => {
  const engine = await open(join(root, "live"), { lazyMs: 60_000 });
  const data = randomBytes(100 * KiB);
  await put(engine.target(1), { a: [write(0, data)] });
  const pending = updateOf(engine.target(1), { a: [write(10, randomBytes(10))] });
  await engine.target(1).prepare(pending);
  cpSync(join(root, "live"), join(root, "copy"), { recursive: true });
  await engine.close();

  const copy = await open(join(root, "copy"));
  expect(copy.target(1).takeRecovered()).toEqual([pending]);
  expect(data.equals((await read(copy.target(1), "a")) as Buffer)).toBe(true);
  await copy.close();
}, 60_000);

test.for(["thesis.txt", "format"])("a directory that holds a foreign %s is refused and left alone", async (name) => {
  writeFileSync(join(root, name), "mine");
  await expect(open()).rejects.toThrow(/is not a Catena disk: use an empty directory/);
  expect([readdirSync(root), readFileSync(join(root, name), "utf8")]).toEqual([[name], "mine"]);
});

test("a second server, a newer format and a missing index are refused", async () => {
  const engine = await open();
  await expect(open()).rejects.toMatchObject({ code: "InUse" });
  await engine.close();

  const format = readFileSync(join(root, "format"));
  writeFileSync(join(root, "format"), Buffer.from(format).fill(2, 12, 13));
  await expect(open()).rejects.toMatchObject({ code: "WrongFormat", message: expect.stringMatching(/upgrade/) });
  writeFileSync(join(root, "format"), format);
  rmSync(join(root, "index"), { recursive: true });
  await expect(open()).rejects.toThrow(/its index is missing/);
}, 60_000);
