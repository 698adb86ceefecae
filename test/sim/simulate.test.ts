import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import * as fc from "fast-check";
import { expect, test } from "vitest";
import { findViolation } from "./linearizability.ts";
import { BEYOND_A_SEED, RARE_PATHS } from "./rare-paths.ts";
import { simulate } from "./simulate.ts";

test("one seed gives one history, and another seed another", async () => {
  const [first, other, again] = [await simulate(1), await simulate(2), await simulate(1)];
  expect(again).toEqual(first);
  expect(other.digest).not.toBe(first.digest);
});

test("every counter in simulated code is reported, or has a reason not to be", () => {
  const folders = ["chain", "engine", "files", "kv", "manager", "meta", "rpc", "storage"];
  const counted = folders.flatMap((folder) => {
    const dir = join(import.meta.dirname, "../../src", folder);
    const source = readdirSync(dir).map((name) => readFileSync(join(dir, name), "utf8"));
    const calls = source.join("\n").match(/count\([^)]*\)/g) ?? [];
    return calls.flatMap((call) => call.match(/(?<=")[a-z]+_[a-z_]+(?=")/g) ?? []);
  });
  expect(new Set([...RARE_PATHS, ...Object.keys(BEYOND_A_SEED)])).toEqual(new Set(counted));
});

const write = (value, calledAt, returnedAt) => ({ label: "", calledAt, returnedAt, step: () => value });
const read = (value, calledAt, returnedAt) => ({
  ...write(value, calledAt, returnedAt),
  isRead: true,
  step: (state) => (state === value ? state : undefined),
});

test.each([
  [true, "either value during a write", [write("b", 1, 8), read("a", 2, 3), read("b", 4, 5)]],
  [false, "a value that goes back during a write", [write("b", 1, 8), read("b", 2, 3), read("a", 4, 5)]],
  [false, "a stale read", [write("b", 1, 2), read("a", 3, 4)]],
  [false, "a read from the future", [read("b", 1, 2), write("b", 3, 4)]],
  [true, "a write in doubt that never lands", [write("b", 1, Infinity), read("a", 2, 3)]],
  [true, "a write in doubt that lands late", [write("b", 1, Infinity), write("c", 2, 3), read("b", 4, 5)]],
  [false, "a write that lands twice", [write("b", 1, Infinity), read("b", 2, 3), write("c", 4, 5), read("b", 6, 7)]],
])("the checker says %s of %s", (linearizable, _, history) => {
  expect(findViolation("a", history) === undefined).toBe(linearizable);
});

const append = (value, calledAt, returnedAt) => ({
  ...write(value, calledAt, returnedAt),
  step: (state) => (state + value).slice(-2),
});

function someOrderFits(state, unplaced) {
  if (unplaced.every(({ returnedAt }) => returnedAt === Infinity)) return true;
  return unplaced.some((first) => {
    const after = unplaced.some(({ returnedAt }) => returnedAt < first.calledAt) ? undefined : first.step(state);
    const rest = unplaced.filter((other) => other !== first);
    return after !== undefined && someOrderFits(after, rest);
  });
}

test("the checker's shortcuts never change the verdict of trying every order", async () => {
  const operation = fc.tuple(
    fc.constantFrom(read, write, append),
    fc.constantFrom("a", "b", "ab", "ba"),
    fc.nat(12),
    fc.constantFrom(0, 1, 3, 8, Infinity),
  );
  const verdicts = new Set();
  await fc.assert(
    fc.property(fc.array(operation, { minLength: 3, maxLength: 7 }), (drawn) => {
      const history = drawn.map(([kind, value, at, length]) => kind(value, at, at + length + 0.5));
      const fits = someOrderFits("a", history);
      verdicts.add(fits);
      expect(findViolation("a", history) === undefined).toBe(fits);
    }),
    { seed: 1, numRuns: 3000 },
  );
  expect(verdicts.size).toBe(2);
});

test("the checker is not lost among many reads at once", () => {
  const reads = Array.from({ length: 40 }, () => read("a", 1, 2));
  expect(findViolation("a", [...reads, read("b", 3, 4)])).toContain("no order fits");
});
