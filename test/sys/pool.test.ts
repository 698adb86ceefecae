import * as fc from "fast-check";
import { expect, test } from "vitest";
import { KiB, MiB } from "../../src/core/bytes.ts";
import { SizeClassPool } from "../../src/sys/pool.ts";

test("lent buffers have the length asked for and never overlap, and what is kept stays in bounds", async () => {
  const step = fc.oneof(fc.nat(70 * KiB), fc.constantFrom(0, 256, 257, 64 * KiB), fc.constant("give"));
  const property = fc.property(fc.array(step, { maxLength: 60, size: "max" }), (steps) => {
    const pool = new SizeClassPool({ maxRetained: 128 * KiB });
    const lent = [];
    const giveOldest = () => {
      const { buffer, mark } = lent.shift();
      expect(buffer.equals(Buffer.alloc(buffer.length, mark))).toBe(true);
      pool.give(buffer);
      expect(pool.retained).toBeLessThanOrEqual(128 * KiB);
    };
    for (const [i, length] of steps.entries()) {
      if (length !== "give") {
        const buffer = pool.take(length).fill(i + 1);
        expect(buffer.length).toBe(length);
        lent.push({ buffer, mark: i + 1 });
      } else if (lent.length > 0) giveOldest();
    }
    while (lent.length > 0) giveOldest();
    pool.close();
  });
  await fc.assert(property, { seed: 1 });
});

test("the same length gets the same Buffer, and a near one the same memory", () => {
  const pool = new SizeClassPool();
  const first = pool.take(4000);
  pool.give(first);
  expect(pool.take(4000)).toBe(first);
  pool.give(first);
  expect(pool.take(4096).buffer).toBe(first.buffer);
});

test("giving back a stranger, a view, or a buffer twice is a bug", () => {
  const pool = new SizeClassPool();
  const buffer = pool.take(100);
  expect(() => pool.give(Buffer.alloc(256))).toThrow(/assertion/);
  expect(() => pool.give(buffer.subarray(0))).toThrow(/assertion/);
  pool.give(buffer);
  expect(() => pool.give(buffer)).toThrow(/assertion/);
});

test("idle memory goes back to the kernel without waiting for the collector", async () => {
  const pool = new SizeClassPool({ idleMs: 5 });
  const [idle, busy] = [pool.take(MiB).fill(1), pool.take(MiB).fill(1)];
  pool.give(idle);
  expect(pool.retained).toBe(MiB);
  await expect.poll(() => pool.retained, { timeout: 10_000 }).toBe(0);
  // Pages that were handed back read as zeros.
  expect([idle[MiB / 2], busy.includes(0)]).toEqual([0, false]);
});
