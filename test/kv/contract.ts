import { expect, test } from "vitest";
import { keyAfter } from "../../src/core/bytes.ts";
import { END_OF_KEYS, type Kv, MAX_KEY_BYTES, MAX_VALUE_BYTES, readCounter } from "../../src/kv/kv.ts";
import { SeededRandom } from "../sim/random.ts";
import { host, run, transfer } from "./workload.ts";

const value = (text: string) => Buffer.from(text);
const shown = (pairs) => pairs.map((pair) => [pair.key, pair.value.toString("hex")]);
const conflict = { code: "Conflict" };

/** What every engine must do. `open` gives an empty store that the caller closes after the test. */
export function kvContract(open: () => Promise<Kv>): void {
  test("keys sort as bytes, and a range is half open and limited", async () => {
    const kv = await open();
    const keys = ["\0", "\0\0", "\x01", "a", "a\0", "a\xff", "b", "\x7f", "\x80", "\xfe\xff"];
    await run(kv, (t) => {
      for (const key of keys.toReversed()) t.set(key, Buffer.from(key, "latin1"));
    });
    const all = await run(kv, (t) => t.range("", END_OF_KEYS, 100));
    expect(all.map((pair) => [pair.key, pair.value.toString("latin1")])).toEqual(keys.map((key) => [key, key]));
    const keysOf = async (start, end, limit) => (await run(kv, (t) => t.range(start, end, limit))).map((p) => p.key);
    expect(await keysOf("a", "b", 100)).toEqual(["a", "a\0", "a\xff"]);
    expect(await keysOf("a", "b", 2)).toEqual(["a", "a\0"]);
    expect(await keysOf("a", "b", 0)).toEqual([]);
    expect(await keysOf("b", "a", 5)).toEqual([]);
  });

  test("an empty value is not an absent one", async () => {
    const kv = await open();
    await run(kv, (t) => t.set("k", value("")));
    expect(await run(kv, async (t) => [(await t.get("k"))?.length, await t.get("l")])).toEqual([0, undefined]);
  });

  test("reads stay on their snapshot, and an abort writes nothing", async () => {
    const kv = await open();
    await run(kv, (t) => t.set("a", value("1")));
    const early = kv.begin();
    await early.get("z");
    await run(kv, (t) => t.set("a", value("2")));
    await run(kv, (t) => t.set("b", value("2")));
    expect(await early.get("a")).toEqual(value("1"));
    expect(await early.range("a", "c", 9)).toHaveLength(1);
    early.set("c", value("3"));
    early.abort();
    expect(await run(kv, (t) => t.get("c"))).toBeUndefined();
  });

  test.each([
    ["a key that changed", (t) => t.get("b"), (t) => t.set("b", value("new"))],
    ["a key that appeared", (t) => t.get("c"), (t) => t.set("c", value("new"))],
    ["a key cleared by range", (t) => t.get("b"), (t) => t.clearRange("a", "z")],
    ["a range that gained a key", (t) => t.range("c", "d", 1), (t) => t.set("cc", value("new"))],
    ["a range that lost a key", (t) => t.range("a", "z", 9), (t) => t.clear("b")],
    ["a full page that gained an earlier key", (t) => t.range("a", "z", 1), (t) => t.set("a", value("new"))],
    ["a declared range", (t) => t.dependOn("b", keyAfter("b")), (t) => t.set("b", value("new"))],
    ["a counter that it read", (t) => t.get("n"), (t) => t.add("n", 1)],
  ])("two transactions that each miss the other do not both commit: %s", async (_, read, write) => {
    const kv = await open();
    await run(kv, (t) => t.set("b", value("old")));
    const loser = kv.begin();
    await read(loser);
    await run(kv, async (t) => {
      await t.get("~mark");
      write(t);
    });
    loser.set("~mark", value("1"));
    await expect(loser.commit()).rejects.toMatchObject(conflict);
    expect(await run(kv, (t) => t.get("~mark"))).toBeUndefined();
  });

  test("snapshot reads, blind writes, adds and keys past a full page do not conflict", async () => {
    const kv = await open();
    await run(kv, (t) => t.set("p1", value("old")));
    const slow = kv.begin();
    await slow.snapshot.get("a");
    await slow.snapshot.range("a", "b", 9);
    await slow.range("p", "q", 1);
    slow.set("a", value("slow"));
    slow.add("n", -7);
    await run(kv, (t) => {
      t.set("a", value("quick"));
      t.set("p2", value("quick"));
      t.add("n", 2);
    });
    await slow.commit();
    expect(await run(kv, async (t) => [await t.get("a"), readCounter(await t.get("n"))])).toEqual([value("slow"), -5]);
  });

  test("sizes up to the limits work, and larger ones are refused", async () => {
    const kv = await open();
    const key = "k".repeat(MAX_KEY_BYTES);
    const largest = host.random.buffer(MAX_VALUE_BYTES);
    await run(kv, (t) => t.set(key, largest));
    const [pair] = await run(kv, (t) => t.range(key, keyAfter(key), 1));
    expect(pair.value.equals(largest)).toBe(true);
    for (const tooLarge of [
      (t) => t.set(`${key}k`, value("")),
      (t) => t.set("k", Buffer.alloc(MAX_VALUE_BYTES + 1)),
      (t) => Array.from({ length: 101 }, (_, i) => t.set(`many${i}`, largest)),
    ]) {
      await expect(run(kv, tooLarge)).rejects.toMatchObject({ code: "TooLarge" });
    }
    expect(await run(kv, (t) => t.range("", END_OF_KEYS, 9))).toHaveLength(1);
  });

  test("random transactions read their own writes and agree with a map", async () => {
    const kv = await open();
    const random = new SeededRandom(7);
    const key = () => random.pick([..."abcdef"]) + random.pick(["", "\0", "x"]);
    const counter = (amount) => Buffer.from(BigInt64Array.of(BigInt(amount)).buffer);
    let committed = new Map();
    for (let round = 0; round < 200; round++) {
      const model = new Map(committed);
      const t = kv.begin();
      // Pushes earlier writes out of whatever an engine keeps in memory.
      t.set("padding", Buffer.alloc(MAX_VALUE_BYTES / 2));
      for (let step = 0; step < 12; step++) {
        const [a, b, n] = [key(), key(), random.below(6)];
        const within = [...model.keys()].filter((each) => a <= each && each < b).sort();
        const action = random.pick(["set", "set", "add", "clear", "clearRange", "get", "range", "range"]);
        if (action === "set") t.set(a, model.set(a, counter(n)).get(a));
        if (action === "add") {
          t.add(a, n);
          model.set(a, counter(readCounter(model.get(a)) + n));
        }
        if (action === "clear") t.clear(a);
        if (action === "clearRange") t.clearRange(a, b);
        for (const gone of { clear: [a], clearRange: within }[action] ?? []) model.delete(gone);
        if (action === "get") expect(await t.get(a)).toEqual(model.get(a));
        if (action === "range") {
          const expected = within.slice(0, n).map((each) => ({ key: each, value: model.get(each) }));
          expect(shown(await t.range(a, b, n))).toEqual(shown(expected));
        }
      }
      if (random.chance(0.2)) t.abort();
      else {
        await t.commit();
        committed = model;
      }
    }
  });

  test("concurrent transfers keep the total, as every reader sees it", async () => {
    const kv = await open();
    await Promise.all(Array.from({ length: 8 }, (_, seed) => transfer(kv, seed, 25)));
    expect(await run(kv, async (t) => readCounter(await t.get("transfers")))).toBe(200);
  });

  test("closing finishes the commits under way and refuses new work", async () => {
    const kv = await open();
    const attempt = kv.begin();
    attempt.set("k", value("v"));
    await Promise.all([attempt.commit(), kv.close()]);
    await expect(run(kv, (t) => t.get("k"))).rejects.toMatchObject({ code: "Closed" });
  });
}
