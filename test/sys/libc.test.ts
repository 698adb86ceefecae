import { closeSync, fstatSync, openSync } from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { sleep } from "../../src/core/clock.ts";
import * as libc from "../../src/sys/libc.ts";
import { addressOf } from "../../src/sys/memory.ts";
import { describeDrivers, isCloseOnExec, pattern, scratchDirectory, testHost } from "./support.ts";

const { ERRNO } = libc;

function socketpair() {
  const pair = libc.socketpair() as [number, number];
  onTestFinished(() => {
    for (const fd of pair) libc.close(fd);
  });
  return pair;
}

test("failures are negated errnos, with names", () => {
  const missing = join(scratchDirectory(), "missing");
  expect(libc.read(-1, Buffer.alloc(1))).toBe(-ERRNO.EBADF);
  expect(libc.writev(-1, [Buffer.alloc(1)])).toBe(-ERRNO.EBADF);
  expect(libc.mount("none", missing, "tmpfs", 0, "")).toBeOneOf([-ERRNO.ENOENT, -ERRNO.EPERM]);
  expect(libc.umount2(missing, libc.MNT_DETACH)).toBeOneOf([-ERRNO.ENOENT, -ERRNO.EPERM]);
  expect(libc.errnoName(-ERRNO.ENODEV)).toBe("ENODEV");
  expect(libc.describeErrno(ERRNO.ENOENT)).toBe("no such file or directory (ENOENT)");
});

test.for([3, 1024, 3000])("writev sends %i small parts in one call", (count) => {
  const [near, far] = socketpair();
  const bytes = pattern(count);
  const parts = Array.from(bytes, (byte) => Uint8Array.of(byte));
  expect(libc.writev(near, parts)).toBe(count);
  const into = Buffer.alloc(count);
  expect(libc.setNonBlocking(far)).toBe(0);
  expect(libc.read(far, into)).toBe(count);
  expect(into).toEqual(bytes);
  expect(libc.read(far, into)).toBe(-ERRNO.EAGAIN);
});

test("receives a descriptor, and tells when there is none", () => {
  const [near, far] = socketpair();
  expect(libc.receiveDescriptor(far)).toBe(-ERRNO.EAGAIN);
  libc.writev(near, [Buffer.of(0)]);
  expect(libc.receiveDescriptor(far)).toBe(-ERRNO.ENOMSG);

  const file = openSync(scratchDirectory(), "r");
  const words = (...values) => BigUint64Array.from(values, (value) => BigInt(value));
  const byte = Buffer.of(0);
  const vector = words(addressOf(byte), 1);
  const rights = Uint32Array.of(20, 0, 1, 1, file, 0);
  const message = words(0, 0, addressOf(vector), 1, addressOf(rights), rights.byteLength, 0);
  expect(libc.declare("long sendmsg(int fd, void *message, int flags)")(near, message, 0)).toBe(byte.length);
  const received = libc.receiveDescriptor(far);
  expect(received).not.toBe(file);
  expect(fstatSync(received).ino).toBe(fstatSync(file).ino);
  expect(isCloseOnExec(received)).toBe(true);
  closeSync(received);
  closeSync(file);
});

describeDrivers("watch", (driver) => {
  test("calls again while input is left, and never after it is closed", async () => {
    const [near, far] = socketpair();
    const host = testHost(driver);
    const seen = [];
    libc.writev(near, [Buffer.from("abcd")]);
    await new Promise<void>((resolve) => {
      const watch = host.watch(far, () => {
        const byte = Buffer.alloc(1);
        libc.read(far, byte);
        if (seen.push(String(byte)) < 3) return;
        watch.close();
        watch.close();
        resolve();
      });
    });
    await sleep(host.clock, 10);
    expect(seen).toEqual(["a", "b", "c"]);
  });

  test("keeps reporting a descriptor that has an error", async () => {
    const [near, far] = libc.socketpair() as [number, number];
    libc.writev(far, [Buffer.from("unread, so the close is a reset")]);
    libc.close(near);
    let calls = 0;
    const watch = testHost(driver).watch(far, () => calls++);
    await expect.poll(() => calls, { timeout: 10_000 }).toBeGreaterThan(2);
    watch.close();
    expect(libc.read(far, Buffer.alloc(1))).toBe(-ERRNO.ECONNRESET);
    libc.close(far);
  });
});
