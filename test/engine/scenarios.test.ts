import { describe, expect } from "vitest";
import { KiB, MiB, ordered32 } from "../../src/core/bytes.ts";
import { checksum, PAGE_SIZE } from "../../src/core/checksum.ts";
import { makeVersion } from "../../src/core/version.ts";
import type { Edit } from "../../src/engine/contract.ts";
import { TINY_SIZES } from "../sim/disk.ts";
import { applyEdits, write } from "./model.ts";
import { ALL_KEYS, put, type Rig, read, updateOf } from "./rig.ts";
import { DEFAULTS, expectChunk, hex, REMOVE, scenario } from "./scenario.ts";

describe("costs", () => {
  scenario(
    "a new 4 KiB chunk takes one flush and 4 KiB, and an attribute-only one no block",
    async (rig) => {
      const { flushes } = rig.device.counts;
      await put(rig.target, { a: [write(0, rig.bytes(4 * KiB))], slot: [{ kind: "attributes", attributes: "x" }] });
      expect(rig.device.counts.flushes - flushes).toBe(1);
      expect(rig.engine.space().used).toBe(4 * KiB);
      expect(rig.device.usedBytes).toBeLessThan(50e6);
    },
    1,
    DEFAULTS,
  );

  scenario("updates that wait together share a flush", async (rig) => {
    const { flushes } = rig.device.counts;
    const edits: Edit[] = [{ kind: "attributes", attributes: "x" }];
    await Promise.all(
      [1, 2, 3].flatMap((chain) => ["a", "b"].map((key) => put(rig.engine.target(chain), { [key]: edits }))),
    );
    expect(rig.device.counts.flushes - flushes).toBe(1);
  });

  scenario(
    "a large payload is written once, and small overwrites do not rewrite it",
    async (rig) => {
      const { counts } = rig.device;
      const data = rig.bytes(MiB);
      for (let i = 0; i < 8; i++) await put(rig.target, { [i]: [write(0, data)] });
      expect(counts.writtenBytes).toBeLessThan(8.5 * MiB);
      counts.writtenBytes = 0;
      for (let i = 0; i < 400; i++) {
        await put(rig.target, {
          [i % 8]: [write(PAGE_SIZE * rig.world.random.below(256), data.subarray(0, PAGE_SIZE))],
        });
      }
      await rig.engine.close();
      expect(counts.writtenBytes / 400).toBeLessThan(24 * KiB);
    },
    1,
    DEFAULTS,
  );

  scenario("an idle engine does nothing, and opening reads no chunk records", async (rig) => {
    for (let i = 0; i < 300; i++) await put(rig.target, { [i]: [write(0, rig.bytes(10))] });
    await rig.world.sleep(5000);
    const { eventCount } = rig.world;
    await rig.world.sleep(60_000);
    expect(rig.world.eventCount - eventCount).toBe(1);
    await rig.engine.close();
    rig.device.counts.indexReads = 0;
    await rig.open();
    expect(rig.device.counts.indexReads).toBeLessThan(5);
    expect(rig.engine.audit().chunks).toBe(300);
  });

  scenario("freed blocks are reused, and go back to the device if they stay free", async (rig) => {
    const empty = rig.device.usedBytes;
    const data = rig.bytes(64 * KiB);
    for (let i = 0; i < 50; i++) await put(rig.target, { a: [write(0, data)] });
    expect(rig.device.usedBytes - empty).toBeLessThan(6 * data.length);
    await put(rig.target, { a: REMOVE });
    await rig.quiet();
    rig.crash();
    await rig.open();
    await rig.world.sleep(3 * TINY_SIZES.idleMs);
    expect(rig.device.usedBytes - empty).toBeLessThan(data.length);
  });

  scenario("a stalled update does not pin the journal, and survives its checkpoints", async (rig) => {
    const stalled = updateOf(rig.target, { a: [write(5, rig.bytes(3000))], b: [write(0, rig.bytes(40_000))] });
    await rig.target.prepare(stalled);
    for (let i = 0; i < 200; i++) await put(rig.engine.target(2), { a: [write(0, rig.bytes(4000))] });
    expect(rig.count("engine_checkpoint")).toBeGreaterThan(10);
    rig.powerCut();
    await rig.open();
    expect(rig.target.takeRecovered()).toEqual([stalled]);
    expect(rig.target.takeRecovered()).toEqual([]);
  });
});

describe("removal, the cache and the allocator", () => {
  scenario("a chunk of each size class, truncated and extended to its edges", async (rig) => {
    for (let size = 4 * KiB; size <= 64 * MiB; size *= 2) {
      const tail = rig.bytes(9);
      await put(rig.target, { a: [write(size - 9, tail)] });
      await rig.quiet();
      expect(rig.engine.space().used).toBe(size);
      expect(await read(rig.target, "a", size - 12)).toEqual(Buffer.concat([Buffer.alloc(3), tail]));
      await put(rig.target, { a: [{ kind: "truncate", length: size / 2 }] });
      await put(rig.target, { a: [{ kind: "truncate", length: size }] });
      expect(await read(rig.target, "a", size - 12)).toEqual(Buffer.alloc(12));
      await put(rig.target, { a: [{ kind: "truncate", length: 0 }] });
    }
    await rig.quiet();
    expect(rig.engine.audit()).toEqual({ chunks: 1, blocks: 0, blocksInTransit: 0 });
  });

  scenario("removed chunks stay removed through checkpoints, in lists of any length", async (rig) => {
    const keys = Array.from({ length: 100 }, (_, i) => ordered32(i));
    for (const key of keys) await put(rig.target, { [key]: [write(0, rig.bytes(20))] });
    for (const count of [TINY_SIZES.dirtyChunks - 1, TINY_SIZES.dirtyChunks, TINY_SIZES.dirtyChunks + 1]) {
      const doomed = keys.splice(0, count);
      for (const key of doomed) expect(rig.target.get(key)).toBeDefined();
      await put(rig.target, Object.fromEntries([...doomed, "absent"].map((key) => [key, REMOVE])));
      for (let i = 0; i < 30; i++) {
        expect(doomed.filter((key) => rig.target.get(key))).toEqual([]);
        expect(rig.target.list(...ALL_KEYS, i).map(({ key }) => key)).toEqual(keys.slice(0, i));
        await rig.world.sleep(0.5);
      }
    }
    await rig.reopen();
    expect(rig.engine.audit()).toEqual({ chunks: 4, blocks: 4, blocksInTransit: 0 });
  });

  for (const [name, length] of [
    ["reused", 32 * KiB],
    ["patched", 4 * KiB],
  ] as const) {
    scenario(`a block is not ${name} under a slow read`, async (rig) => {
      const first = rig.bytes(32 * KiB);
      await put(rig.target, { a: [write(0, first)] });
      rig.device.latencyMs = 1e5;
      const slow = Array.from({ length: 8 }, () => read(rig.target, "a"));
      rig.device.latencyMs = 0.5;
      for (let i = 0; i < 40; i++) await put(rig.target, { a: [write(0, rig.bytes(length))] });
      expect((await Promise.all(slow)).map(hex)).toEqual(slow.map(() => hex(first)));
    });
  }

  scenario("an install loses to a pending update, and to a remove and recreate meanwhile", async (rig) => {
    const image = applyEdits(undefined, [write(0, rig.bytes(32 * KiB))], makeVersion(0, 0, 1));
    const update = updateOf(rig.target, { a: [write(0, rig.bytes(32 * KiB))] });
    await rig.target.prepare(update);
    expect(await rig.target.install("a", image)).toBe(false);
    rig.target.commit(update.version);

    const installing = rig.target.install("a", image);
    const mine = rig.bytes(10);
    await put(rig.target, { a: [...REMOVE, write(0, mine)] });
    expect(await installing).toBe(false);
    await expectChunk(rig, "a", mine);
    await rig.quiet();
    expect(rig.engine.audit()).toEqual({ chunks: 1, blocks: 1, blocksInTransit: 0 });
  });

  scenario("a remove that overtakes a copy to a larger block frees both blocks", async (rig) => {
    const data = rig.bytes(32 * KiB);
    for (let delayMs = 0; delayMs < 4; delayMs += 0.2) {
      const { version } = await put(rig.target, { a: [write(0, data)] });
      const moving = rig.target.prepare(updateOf(rig.target, { a: [write(data.length, data)] }));
      await rig.world.sleep(delayMs);
      rig.target.discardAfter(version);
      await Promise.all([moving, put(rig.target, { a: REMOVE })]);
      await rig.quiet();
      expect(rig.engine.audit()).toEqual({ chunks: 0, blocks: 0, blocksInTransit: 0 });
    }
    expect(rig.count("engine_discarded_while_staged")).toBeGreaterThan(0);
    await rig.reopen();
    expect(rig.engine.audit()).toEqual({ chunks: 0, blocks: 0, blocksInTransit: 0 });
  });

  scenario("a chunk cannot move under a pending remove, and a read outlives the remove", async (rig) => {
    const data = rig.bytes(32 * KiB);
    await put(rig.target, { a: [write(0, data)] });
    const moving = rig.target.install("a", applyEdits(undefined, [write(0, data)], makeVersion(0, 0, 1)));
    const update = updateOf(rig.target, { a: REMOVE });
    await rig.target.prepare(update);
    expect(await moving).toBe(false);
    rig.device.latencyMs = 1e5;
    const slow = Array.from({ length: 8 }, () => read(rig.target, "a"));
    rig.device.latencyMs = 0.5;
    rig.target.commit(update.version);
    await rig.quiet();
    await put(rig.target, { b: [write(0, rig.bytes(data.length))] });
    expect((await Promise.all(slow)).map(hex)).toEqual(slow.map(() => hex(data)));
    expect(rig.target.get("a")).toBeUndefined();
    expect(rig.engine.audit()).toEqual({ chunks: 1, blocks: 1, blocksInTransit: 0 });
  });

  scenario("many size classes fragment at once, and all their space comes back", async (rig) => {
    const { random } = rig.world;
    const empty = rig.device.usedBytes;
    const live = new Map<string, Buffer>();
    for (let round = 0; round < 6; round++) {
      const fresh = Array.from({ length: 28 }, (_, i) => [`${round}-${i}`, rig.bytes(PAGE_SIZE << (i % 7))] as const);
      const doomed = [...live.keys()].filter(() => random.chance(0.6));
      await Promise.all([
        ...doomed.map((key) => put(rig.target, { [key]: REMOVE })),
        ...fresh.map(([key, data]) => put(rig.target, { [key]: [write(0, data)] })),
      ]);
      for (const key of doomed) live.delete(key);
      for (const [key, data] of fresh) live.set(key, data);
      await rig.world.sleep(random.between(0, 3 * TINY_SIZES.idleMs));
    }
    for (const [key, data] of live) await expectChunk(rig, key, data);
    for (const key of live.keys()) await put(rig.target, { [key]: REMOVE });
    await rig.reopen();
    await rig.world.sleep(3 * TINY_SIZES.idleMs);
    expect(rig.engine.audit()).toEqual({ chunks: 0, blocks: 0, blocksInTransit: 0 });
    expect(rig.device.usedBytes - empty).toBeLessThan(TINY_SIZES.journalBytes);
  });

  scenario("a discarded append that lands late does not spoil the next one", async (rig) => {
    const [head, tail] = [rig.bytes(36 * KiB), rig.bytes(16 * KiB)];
    const { version } = await put(rig.target, { a: [write(0, head)] });
    await rig.quiet();
    rig.device.latencyMs = 1e4;
    void rig.target.prepare(updateOf(rig.target, { a: [write(head.length, rig.bytes(tail.length))] }));
    await rig.world.sleep(1);
    rig.device.latencyMs = 0.5;
    rig.target.discardAfter(version);
    await put(rig.target, { a: [write(head.length, tail)] });
    await expectChunk(rig, "a", Buffer.concat([head, tail]));
  });

  scenario("a pending remove is still a remove after a crash", async (rig) => {
    await put(rig.target, { a: [write(0, rig.bytes(20_000))] });
    const update = updateOf(rig.target, { a: REMOVE });
    await rig.target.prepare(update);
    rig.powerCut();
    await rig.open();
    expect(rig.target.takeRecovered()).toEqual([update]);
    rig.target.commit(update.version);
    await rig.quiet();
    expect(rig.engine.audit()).toEqual({ chunks: 0, blocks: 0, blocksInTransit: 0 });
  });
});

describe("rot", () => {
  async function rotten(rig: Rig): Promise<Buffer> {
    const data = rig.bytes(32 * KiB);
    await put(rig.target, { a: [write(0, data)] });
    await rig.quiet();
    rig.spoil(data.subarray(PAGE_SIZE + 1000));
    return data;
  }

  scenario("every kind of read notices it, and other pages still read", async (rig) => {
    const data = await rotten(rig);
    expect(await read(rig.target, "a")).toBe("Corrupt");
    expect(rig.damage).toEqual([]);
    expect(await read(rig.target, "a", PAGE_SIZE, 10)).toBe("Corrupt");
    expect(await read(rig.target, "a", 0, data.length, true)).toBe("Corrupt");
    expect(rig.damage).toEqual(["a", "a"]);
    expect(await read(rig.target, "a", 7, 100)).toEqual(data.subarray(7, 107));
    expect(await rig.target.checksum("a")).toBeUndefined();
    await put(rig.target, { a: [write(PAGE_SIZE, data.subarray(PAGE_SIZE, 2 * PAGE_SIZE))] });
    expect(await rig.target.checksum("a")).toBe(checksum(data));
  });

  const edits: Record<string, Edit> = {
    "a partial write": write(PAGE_SIZE + 1, Buffer.from("x")),
    "a partial punch": { kind: "punch", offset: PAGE_SIZE + 1, length: 5 },
    "a truncate": { kind: "truncate", length: PAGE_SIZE + 2000 },
    "a copy to a larger block": write(32 * KiB, Buffer.alloc(32 * KiB, 1)),
  };
  for (const [name, edit] of Object.entries(edits)) {
    scenario(`${name} does not launder it`, async (rig) => {
      await rotten(rig);
      await put(rig.target, { a: [edit] });
      expect(rig.damage).toEqual(["a"]);
      await rig.reopen();
      expect((await rig.target.exportChunk("a"))?.lost).toEqual([1]);
    });
  }

  scenario("a recovered write keeps the bytes that fell on a rotten page", async (rig) => {
    await rotten(rig);
    const update = updateOf(rig.target, { a: [write(PAGE_SIZE + 9, rig.bytes(5000))] });
    await rig.target.prepare(update);
    rig.crash();
    await rig.open();
    expect(rig.target.takeRecovered()).toEqual([update]);
  });

  scenario("in a durable update it is damage, not a torn tail", async (rig) => {
    const data = rig.bytes(32 * KiB);
    const update = updateOf(rig.target, { a: [write(0, data)] });
    await rig.target.prepare(update);
    await rig.quiet();
    rig.powerCut();
    rig.spoil(data.subarray(PAGE_SIZE));
    await rig.open();
    const [{ version, changes }] = rig.target.takeRecovered();
    expect(applyEdits(undefined, changes[0].edits, version)?.lost).toEqual([1]);
    rig.target.commit(update.version);
    expect(await rig.target.checksum("a")).toBeUndefined();
    expect(await read(rig.target, "a")).toBe("Corrupt");
  });

  scenario("in the journal it fails the disk, even in the last entry", async (rig) => {
    const note = rig.bytes(40);
    await rig.target.saveNote(note);
    rig.powerCut();
    rig.spoil(note, "journal");
    await expect(rig.open()).rejects.toThrow(/is damaged: its journal has lost records/);
  });

  scenario("in the index it fails the disk, and never reads as an absent chunk", async (rig) => {
    await put(rig.target, { a: [write(0, rig.bytes(10))] });
    await rig.engine.close();
    const { disk, index } = rig.device.attach(rig.process.host);
    index.range("C", "D", 1)[0].value[12] ^= 1;
    await disk.close();
    await rig.open();
    expect(() => rig.target.get("a")).toThrow(/index is damaged/);
    expect(rig.failures).toHaveLength(1);
  });
});
