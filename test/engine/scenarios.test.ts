import { describe, expect, test } from "vitest";
import { KiB, MiB, ordered32 } from "../../src/core/bytes.ts";
import { checksum, PAGE_SIZE } from "../../src/core/checksum.ts";
import { makeVersion } from "../../src/core/version.ts";
import type { Edit } from "../../src/engine/contract.ts";
import { TINY_SIZES } from "../sim/disk.ts";
import { applyEdits, write } from "./model.ts";
import { ALL_KEYS, OWNER, put, Rig, read, updateOf } from "./rig.ts";

const REMOVE: Edit[] = [{ kind: "remove" }];
const hex = (bytes: Uint8Array | string) => (typeof bytes === "string" ? bytes : checksum(bytes).toString(16));
const scenario = (name: string, script: (rig: Rig) => Promise<void>, ...rest: ConstructorParameters<typeof Rig>) =>
  test(name, () => new Rig(...rest).run(script), 60_000);
const DEFAULTS = { sizes: {} };

async function expectChunk(rig: Rig, key: string, data: Uint8Array): Promise<void> {
  expect(hex(await read(rig.target, key))).toBe(hex(data));
}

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

describe("bad disks", () => {
  scenario("a torn payload drops its update, and spares the committed bytes beside it", async (rig) => {
    const data = rig.bytes(33 * KiB + 1);
    await put(rig.target, { a: [write(0, data)] });
    await rig.quiet();
    rig.device.failing = (operation, file) => operation === "flush" && file.startsWith("blocks");
    await expect(put(rig.target, { a: [write(data.length, rig.bytes(30 * KiB))] })).rejects.toThrow(/I\/O error/);
    expect(rig.count("engine_appended_in_place")).toBe(1);
    rig.device.failing = () => false;
    rig.powerCut();
    await rig.open();
    expect(rig.count("engine_torn_payload_dropped")).toBe(1);
    expect(rig.target.takeRecovered()).toEqual([]);
    await expectChunk(rig, "a", data);
  });

  scenario("after a failed flush nothing is written, and what recovery keeps is durable", async (rig) => {
    const data = rig.bytes(32 * KiB);
    rig.device.failing = (operation) => operation === "flush";
    await expect(put(rig.target, { a: [write(0, data)] })).rejects.toThrow(/I\/O error/);
    rig.device.failing = () => false;
    const { writtenBytes } = rig.device.counts;
    await expect(rig.target.saveNote(data)).rejects.toThrow(/I\/O error/);
    await rig.engine.close();
    expect([rig.device.counts.writtenBytes, rig.failures.length]).toEqual([writtenBytes, 1]);

    await rig.open();
    rig.powerCut(() => "drop");
    await rig.open();
    rig.target.commit(rig.target.takeRecovered()[0].version);
    await expectChunk(rig, "a", data);
  });

  scenario("on a device that something else filled, numbered updates, deletes and restarts go on", async (rig) => {
    const data = rig.bytes(64 * KiB);
    for (let i = 0; i < 40; i++) await put(rig.target, { [i]: [write(0, data)] });
    rig.device.fill();
    await put(rig.target, { more: [write(0, rig.bytes(128 * KiB))] });
    expect(rig.engine.space().available).toBe(0);
    await rig.quiet();
    rig.device.fill();
    rig.powerCut();
    await rig.open();
    for (let i = 0; i < 40; i++) await put(rig.target, { [i]: REMOVE });
    await rig.quiet();
    expect(rig.engine.space().available).toBeGreaterThan(MiB);
    expect(rig.failures).toEqual([]);
  });

  scenario("the ballast grows and shrinks with the data", async (rig) => {
    const growth = async () => {
      const before = rig.device.usedBytes;
      rig.engine.space();
      await rig.quiet();
      return rig.device.usedBytes - before;
    };
    await put(rig.target, { a: [write(0, rig.bytes(MiB))] });
    await rig.world.sleep(3 * TINY_SIZES.idleMs);
    expect(await growth()).toBe(TINY_SIZES.headroomBytes / 4);
    await put(rig.target, { a: REMOVE });
    await rig.world.sleep(3 * TINY_SIZES.idleMs);
    expect(await growth()).toBe(-TINY_SIZES.headroomBytes / 4);
  });

  scenario(
    "capacity bounds what new data may take",
    async (rig) => {
      const data = rig.bytes(64 * KiB);
      for (let i = 0; rig.engine.space().available >= data.length; i++)
        await put(rig.target, { [i]: [write(0, data)] });
      expect(rig.engine.space()).toEqual({ capacity: MiB, used: MiB - 64 * KiB, available: 0 });
    },
    1,
    { capacity: MiB },
  );

  scenario("another owner is refused, and an emptied disk is a new one", async (rig) => {
    const { incarnation } = rig.engine;
    await rig.target.saveNote(Buffer.from("note"));
    await rig.engine.close();
    const { writtenBytes } = rig.device.counts;
    for (const other of [{ cluster: "other" }, { node: "storage-2" }, { disk: 1 }]) {
      rig.options = { ...rig.options, owner: { ...OWNER, ...other } };
      await expect(rig.open()).rejects.toMatchObject({ code: "WrongFormat" });
    }
    expect(rig.device.counts.writtenBytes).toBe(writtenBytes);
    rig.options = { ...rig.options, owner: OWNER };
    await rig.open();
    expect([rig.engine.incarnation, rig.engine.restarts, rig.engine.chains()]).toEqual([incarnation, 2, [1]]);
    rig.process.kill();
    rig.device.empty();
    await rig.open();
    expect(rig.engine.incarnation).not.toBe(incarnation);
    expect(rig.engine.chains()).toEqual([]);
  });

  test("a power cut at any moment of formatting leaves a disk that opens", async () => {
    for (let seed = 0; seed < 100; seed++) {
      const rig = new Rig(seed);
      void rig.open();
      await rig.world.advance(seed / 5);
      rig.powerCut();
      await rig.run(async () => expect(rig.engine.audit().chunks).toBe(0));
    }
  });
});
