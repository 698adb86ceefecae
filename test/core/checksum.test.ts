import { crc32 } from "node:zlib";
import { expect, test } from "vitest";
import { appendPage, checksum, PAGE_SIZE, sumPages } from "../../src/core/checksum.ts";
import { SeededRandom } from "../sim/random.ts";

test("it is the standard CRC-32, and can be continued", () => {
  expect(checksum(Buffer.from("123456789"))).toBe(0xcbf43926);
  expect(checksum(Buffer.from("6789"), checksum(Buffer.from("12345")))).toBe(0xcbf43926);
  expect(checksum(Buffer.alloc(0), 0xcbf43926)).toBe(0xcbf43926);
});

test("appending a page's sum equals summing its bytes", () => {
  const random = new SeededRandom(1);
  for (const before of [0, 2 ** 31, 2 ** 32 - 1, ...Array.from({ length: 200 }, () => random.u32())]) {
    const page = random.buffer(PAGE_SIZE);
    expect(appendPage(before, checksum(page))).toBe(crc32(page, before));
  }
});

test("pages are summed right on each side of every boundary", () => {
  const memory = new SeededRandom(1).buffer(4 * PAGE_SIZE);
  const edges = [0, 1, 100, ...[1, 2, 3].flatMap((pages) => [-1, 0, 1].map((off) => pages * PAGE_SIZE + off))];
  for (const offset of edges) {
    for (const length of edges) {
      const data = memory.subarray(3, 3 + length);
      const sums = [];
      for (let at = 0, end = PAGE_SIZE - (offset % PAGE_SIZE); at < length; at = end, end += PAGE_SIZE) {
        sums.push(crc32(data.subarray(at, end)));
      }
      expect(sumPages(offset, data)).toEqual({ sums: Uint32Array.from(sums), whole: crc32(data) });
    }
  }
});
