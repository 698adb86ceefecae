import { describe, expect, test } from "vitest";
import { placeChains } from "../../src/placement/chain-table.ts";
import { chunkKey, fenceKey, mulberry32, parseChunkKey, stripeChains } from "../../src/placement/stripe.ts";

// Stored files depend on these values. They were worked out apart from the source, and never change.
describe("golden vectors", () => {
  const table = { id: 1, replicas: 3, chains: Array.from({ length: 30 }, (_, i) => i + 1) };

  test("the generator", () => {
    const next = mulberry32(1);
    expect([next(), next(), next()]).toEqual([2693262067, 11749833, 2265367787]);
  });

  test.each([
    [16, 0, 0, [15, 10, 12, 4, 11, 16, 7, 2, 14, 6, 5, 1, 9, 13, 8, 3]],
    [16, 20, 123456789, [23, 27, 6, 28, 21, 2, 4, 24, 26, 3, 29, 30, 1, 25, 22, 5]],
    [5, 28, 4294967295, [3, 2, 1, 29, 30]],
    [1, 7, 9, [8]],
  ])("a stripe of %i from place %i with seed %i", (stripe, first, seed, chains) => {
    expect(stripeChains({ table: 1, chunkSize: 4096, stripe, first, shuffle: 1, seed }, table)).toEqual(chains);
  });

  test("keys", () => {
    const hex = (key) => Buffer.from(key, "latin1").toString("hex");
    expect(hex(chunkKey(2 ** 53 - 1, 2 ** 32 - 2))).toBe("46001ffffffffffffffffffffe");
    expect(hex(fenceKey(2 ** 32 + 5))).toBe("470000000100000005");
    expect(parseChunkKey(chunkKey(2 ** 40 + 3, 2 ** 31))).toEqual({ inode: 2 ** 40 + 3, index: 2 ** 31 });
  });

  test("a shuffle from a newer release is refused", () => {
    const layout = { table: 1, chunkSize: 4096, stripe: 2, first: 0, shuffle: 2, seed: 0 };
    expect(() => stripeChains(layout, table)).toThrow(/newer Catena/);
  });
});

test.each([
  [1, 1, 1],
  [3, 1, 3],
  [3, 2, 3],
  [4, 1, 3],
  [5, 3, 2],
  [12, 4, 3],
])("%i nodes of %i disks with %i replicas: chains span nodes, and loads are even", (nodes, each, replicas) => {
  const disks = Array.from({ length: nodes * each }, (_, i) => ({ node: `node-${i % nodes}` }));
  const chains = placeChains(disks, replicas, 10 * disks.length);
  for (const chain of chains) expect(new Set(chain.map(({ node }) => node)).size).toBe(replicas);
  for (const disk of disks) {
    expect(Math.abs(chains.filter((chain) => chain.includes(disk)).length - 10 * replicas)).toBeLessThanOrEqual(1);
    expect(Math.abs(chains.filter(([head]) => head === disk).length - 10)).toBeLessThanOrEqual(2);
  }
  const siblings = new Set(
    chains.filter((chain) => chain.includes(disks[0])).flatMap((c) => c.map(({ node }) => node)),
  );
  expect(siblings.size).toBe(replicas === 1 ? 1 : nodes);
});
