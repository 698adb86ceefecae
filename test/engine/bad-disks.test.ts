import { describe, expect, test } from "vitest";
import { KiB, MiB } from "../../src/core/bytes.ts";
import { TINY_SIZES } from "../sim/disk.ts";
import { write } from "./model.ts";
import { OWNER, put, Rig, updateOf } from "./rig.ts";
import { expectChunk, REMOVE, scenario } from "./scenario.ts";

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

  scenario("a disk that one update filled, ballast and all, opens again and gets that space back", async (rig) => {
    const data = rig.bytes(32 * KiB);
    for (let i = 0; i < 20; i++) await put(rig.target, { [i]: [write(0, data)] });
    await rig.quiet();
    rig.device.fill(MiB);
    const sparse = Array.from({ length: 200 }, (_, i) => [`sparse${i}`, [write(16 * KiB - 1, rig.bytes(1))]]);
    await expect(put(rig.target, Object.fromEntries(sparse))).rejects.toMatchObject({ code: "NoSpace" });
    await rig.engine.close();
    rig.device.fill();
    await rig.open();
    await expectChunk(rig, "0", data);
    expect(rig.device.availableBytes).toBeGreaterThan(MiB);
  });

  scenario("an opening that is cut short has not given away the blocks that the last group names", async (rig) => {
    const data = rig.bytes(32 * KiB);
    await put(rig.target, { a: [write(0, data)] });
    await rig.quiet();
    // One slow flush, so that the next three entries share a group.
    rig.device.latencyMs = 50;
    const slow = put(rig.engine.target(2), { a: [{ kind: "attributes", attributes: "x" }] });
    await rig.world.sleep(0.01);
    rig.device.latencyMs = 0.01;
    void rig.target.prepare(updateOf(rig.target, { b: [write(0, data)] }));
    await rig.world.sleep(0.2);
    rig.target.discardAfter(rig.target.committed);
    const kept = updateOf(rig.target, { a: REMOVE });
    await Promise.all([slow, rig.target.prepare(kept)]);
    rig.crash();

    rig.device.fill();
    rig.device.failing = (operation) => operation === "index" && rig.count("engine_ballast_released") > 0;
    await expect(rig.open()).rejects.toThrow(/I\/O error/);
    rig.device.failing = () => false;
    await rig.open();
    expect(rig.target.takeRecovered()).toEqual([kept]);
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
