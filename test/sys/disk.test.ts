import { closeSync, openSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, onTestFinished, test } from "vitest";
import { KiB, MiB } from "../../src/core/bytes.ts";
import { Metrics } from "../../src/core/metrics.ts";
import { openDirectory } from "../../src/sys/directory.ts";
import type { DiskFile } from "../../src/sys/disk.ts";
import type { Driver, DriverName } from "../../src/sys/driver.ts";
import { declare, ERRNO } from "../../src/sys/libc.ts";
import { Loop } from "../../src/sys/loop.ts";
import { PLAIN_DRIVER } from "../../src/sys/plain-driver.ts";
import { describeDrivers, descriptors, isCloseOnExec, pattern, scratchDirectory, testHost } from "./support.ts";

function read(file: DiskFile, position: number, length: number) {
  const into = Buffer.alloc(length, 0xee);
  return new Promise<Buffer>((resolve, reject) => {
    let returned = false;
    file.read(into, position, (fault) => (fault || !returned ? reject(fault) : resolve(into)));
    returned = true;
  });
}

function evict(path: string) {
  const POSIX_FADV_DONTNEED = 4;
  const fd = openSync(path, "r");
  declare("int posix_fadvise(int fd, long position, long length, int advice)")(fd, 0, 0, POSIX_FADV_DONTNEED);
  closeSync(fd);
}

async function openFile(driver: DriverName) {
  const host = testHost(driver);
  const disk = await host.openDisk(join(scratchDirectory(), "node", "disk"));
  onTestFinished(() => disk.close());
  return { host, disk, file: await disk.open("data"), path: join(disk.path, "data") };
}

/** A file on a device that behaves as `changes` say. */
async function openOddFile(changes: Partial<Driver>) {
  const context = { loop: new Loop(), driver: { ...PLAIN_DRIVER, ...changes }, metrics: new Metrics() };
  const disk = await openDirectory(scratchDirectory(), context, () => {});
  onTestFinished(() => disk.close());
  return { file: await disk.open("data"), path: join(disk.path, "data") };
}

const answer =
  (result: number) =>
  (...args) =>
    setImmediate(args.at(-1), result);

async function checkAllocation(file: DiskFile, path: string) {
  const bytes = pattern(3 * MiB);
  await file.write([bytes], 0);
  await file.allocate(0, 4 * MiB);
  await file.allocate(0, KiB);
  expect(statSync(path).size).toBe(4 * MiB);
  await file.deallocate(100, 2 * MiB);
  await file.deallocate(4 * MiB - 1, MiB);
  expect(readFileSync(path).equals(Buffer.concat([bytes.fill(0, 100, 100 + 2 * MiB)], 4 * MiB))).toBe(true);
}

describeDrivers("disk", (driver) => {
  test.each([undefined, "journal"] as const)("mixes cached and direct writes in a file for %s", async (use) => {
    const { host, disk } = await openFile(driver);
    const file = await disk.open("mixed", use);
    const expected = Buffer.alloc(64 * 4096);
    for (let i = 1; i <= 200; i++) {
      // Every third write is unaligned, and so cannot be direct.
      const position = ((i * 7) % 60) * 4096 + (i % 3 === 0 ? 100 : 0);
      const data = host.pool.take(4096 * (1 + (i % 3))).fill(i);
      await file.write([data], position, i % 2 === 0);
      data.copy(expected, position);
      host.pool.give(data);
      const found = Buffer.alloc(expected.length);
      expect(await new Promise((done) => file.read(found, 0, done))).toBeUndefined();
      expect(found.equals(expected)).toBe(true);
    }
    await file.flush();
    await disk.close();
  });

  test("keeps private files across a reopening", async () => {
    const { host, disk, file, path } = await openFile(driver);
    expect(file.initialLength).toBe(0);
    await file.write([Buffer.from("ab"), new Uint8Array(0), Uint8Array.of(99)], 2);
    await file.write([], 100);
    await file.flush();
    expect([statSync(disk.path).mode & 0o777, statSync(path).mode & 0o777]).toEqual([0o700, 0o600]);
    expect(new Set(descriptors(/node\/disk/).map(isCloseOnExec))).toEqual(new Set([true]));
    await disk.close();
    expect(descriptors(/node\/disk/)).toEqual([]);

    const again = await host.openDisk(disk.path);
    expect(await again.list()).toEqual(["data"]);
    const reopened = await again.open("data");
    expect(reopened.initialLength).toBe(5);
    expect(String(await read(reopened, 0, 7))).toBe("\0\0abc\0\0");
    expect(String(await read(reopened, 1000, 2))).toBe("\0\0");
    expect(await read(reopened, 0, 0)).toHaveLength(0);
    const { capacity, available } = await again.space();
    expect(available).toBeGreaterThan(0);
    expect(capacity).toBeGreaterThan(available);
    await again.close();
  });

  test("reads the same cached, cold and half cached, beyond 4 GiB", async () => {
    const { file, path } = await openFile(driver);
    const [bytes, position] = [pattern(6 * MiB), 2 ** 32 + 17];
    const parts = Array.from({ length: 3 * KiB }, (_, i) => bytes.subarray(i * 2 * KiB, (i + 1) * 2 * KiB));
    await file.write(parts, position);
    await file.flush();
    expect((await read(file, position, MiB)).equals(bytes.subarray(0, MiB))).toBe(true);
    evict(path);
    for (const length of [4 * KiB, 3 * MiB, 6 * MiB]) {
      expect((await read(file, position, length)).equals(bytes.subarray(0, length))).toBe(true);
    }
  });

  test("allocates and deallocates", async () => {
    const { file, path } = await openFile(driver);
    await checkAllocation(file, path);
    await file.flush();
    expect(statSync(path).blocks * 512).toBeLessThan(3 * MiB);
  });

  test("takes more calls at once than the driver has room for, and finishes them before it closes", async () => {
    const { host, disk, file, path } = await openFile(driver);
    const bytes = pattern(1500 * 8);
    const calls = [];
    for (let at = 0; at < bytes.length; at += 8) {
      calls.push(file.write([Uint8Array.from(bytes.subarray(at, at + 8))], at), file.flush());
      if (at % 32 === 0) calls.push(file.allocate(at, 8));
    }
    host.close();
    await disk.close();
    expect(readFileSync(path).equals(bytes)).toBe(true);
    await Promise.all(calls);
    await expect(file.write([bytes], 0)).rejects.toMatchObject({ code: "DiskFailed" });
    await expect(read(file, 0, 1)).rejects.toMatchObject({ code: "DiskFailed" });
  });

  test("a path through a file is a fault, and a negative offset is a bug", async () => {
    const { host, file, path } = await openFile(driver);
    expect(() => file.write([pattern(1)], -1)).toThrow(/assertion/);
    await expect(host.openDisk(join(path, "below"))).rejects.toMatchObject({
      code: "DiskFailed",
      message: expect.stringContaining("ENOTDIR"),
    });
  });

  test("has one user at a time", async () => {
    const { disk } = await openFile(driver);
    const other = testHost(driver);
    await expect(other.openDisk(disk.path)).rejects.toMatchObject({ code: "InUse" });
    await disk.close();
    await (await other.openDisk(disk.path)).close();
  });
});

describe("on an odd device", () => {
  test("allocation works without fallocate, and spares writes that overtake it", async () => {
    const { file, path } = await openOddFile({ fallocate: answer(-ERRNO.EOPNOTSUPP) });
    await checkAllocation(file, path);
    const ends = Array.from({ length: 50 }, (_, i) => 5 * MiB + 100 * i);
    const allocations = [];
    for (const end of ends) {
      allocations.push(file.allocate(0, end), file.write([Buffer.of(1)], end));
      await new Promise(setImmediate);
    }
    await Promise.all(allocations);
    const stored = readFileSync(path);
    expect(ends.filter((end) => stored[end] !== 1)).toEqual([]);
  });

  test("short and interrupted transfers are carried on", async () => {
    let calls = 0;
    const { file, path } = await openOddFile({
      writev: (fd, [first], position, done) =>
        calls++ % 2 ? answer(-ERRNO.EINTR)(done) : PLAIN_DRIVER.writev(fd, [first.subarray(0, 7)], position, done),
      read: (fd, into, position, done) =>
        calls++ % 2 ? answer(-ERRNO.EINTR)(done) : PLAIN_DRIVER.read(fd, into.subarray(0, MiB), position, done),
    });
    await file.write([pattern(20), pattern(30)], 0);
    expect(readFileSync(path)).toEqual(Buffer.concat([pattern(20), pattern(30)]));
    const large = pattern(5 * MiB);
    writeFileSync(path, large);
    expect((await read(file, 0, large.length)).equals(large)).toBe(true);
  });

  test.for([
    ["ENOSPC", "NoSpace"],
    ["EDQUOT", "NoSpace"],
    ["EIO", "DiskFailed"],
  ])("%s is %s", async ([errno, code]) => {
    const fail = answer(-ERRNO[errno]);
    const { file } = await openOddFile({ read: fail, writev: fail, fallocate: fail, fdatasync: fail });
    const calls = [read(file, 0, 1), file.write([pattern(1)], 0), file.allocate(0, 1), file.flush()];
    await Promise.all(calls.map((call) => expect(call).rejects.toMatchObject({ code })));
  });

  test("a flush never rests on one that began before it, and those that wait share one", async () => {
    const started = [];
    const { file } = await openOddFile({ fdatasync: (_, done) => started.push(done) });
    const first = file.flush();
    await new Promise(setImmediate);
    let finished = 0;
    const later = [file.flush(), file.flush()].map((flush) => flush.then(() => finished++));
    started[0](0);
    await first;
    await new Promise(setImmediate);
    expect([started.length, finished]).toEqual([2, 0]);
    started[1](0);
    await Promise.all(later);
  });

  test("after one flush fails, all fail, though the kernel would report success", async () => {
    const results = [-ERRNO.EIO];
    const { file } = await openOddFile({ fdatasync: (_, done) => setImmediate(done, results.pop() ?? 0) });
    for (let i = 0; i < 3; i++) await expect(file.flush()).rejects.toMatchObject({ code: "DiskFailed" });
  });
});
