import { describe, expect } from "vitest";
import { KiB, MiB, ordered32 } from "../../src/core/bytes.ts";
import { PAGE_SIZE } from "../../src/core/checksum.ts";
import type { Edit } from "../../src/engine/contract.ts";
import { MAX_KEY_LENGTH } from "../../src/protocol/chunks.ts";
import { TINY_SIZES } from "../sim/disk.ts";
import { write } from "./model.ts";
import { put, type Rig, updateOf } from "./rig.ts";
import { DEFAULTS, expectChunk, REMOVE, scenario } from "./scenario.ts";

describe("the largest updates", () => {
  const keysOf = (count: number, length = 4) =>
    Array.from({ length: count }, (_, i) => ordered32(i).padEnd(length, "k"));
  const toEach = (keys: string[], edits: Edit[]) => Object.fromEntries(keys.map((key) => [key, edits]));

  /** Cuts the power once while the update is pending, and once after its commit. */
  async function putThroughPowerCuts(rig: Rig, changes: Record<string, Edit[]>): Promise<void> {
    const update = updateOf(rig.target, changes);
    await rig.target.prepare(update);
    rig.powerCut(() => "drop");
    await rig.open();
    expect(rig.target.takeRecovered().map(({ version }) => version)).toEqual([update.version]);
    rig.target.commit(update.version);
    await rig.quiet();
    rig.powerCut();
    await rig.open();
  }

  scenario(
    "1,024 new small chunks are written about once, and do not outgrow the journal",
    async (rig) => {
      const [keys, data] = [keysOf(1024), rig.bytes(64 * KiB)];
      await put(rig.target, toEach(keys, [write(0, data)]));
      await rig.reopen();
      expect(rig.device.counts.writtenBytes).toBeLessThan(80 * MiB);
      for (const key of keys) await expectChunk(rig, key, data);
    },
    1,
    DEFAULTS,
  );

  scenario("small overwrites of many times the journal's size survive power cuts", async (rig) => {
    const [keys, data, piece] = [keysOf(128), rig.bytes(64 * KiB), rig.bytes(TINY_SIZES.smallBytes)];
    await put(rig.target, toEach(keys, [write(0, data)]));
    await putThroughPowerCuts(rig, toEach(keys, [write(PAGE_SIZE, piece)]));
    piece.copy(data, PAGE_SIZE);
    for (const key of keys) await expectChunk(rig, key, data);
  });

  scenario("tiny appends that move many chunks do not hold all the copies in memory", async (rig) => {
    const [keys, data, tail] = [keysOf(64), rig.bytes(64 * KiB), rig.bytes(1)];
    await put(rig.target, toEach(keys, [write(0, data)]));
    await rig.reopen();
    const { counts } = rig.device;
    Object.assign(counts, { readBytes: 0, writtenBytes: 0 });
    let mostHeld = 0;
    rig.device.failing = () => {
      mostHeld = Math.max(mostHeld, counts.readBytes - counts.writtenBytes);
      return false;
    };
    // The last change alone needs its pool's file flushed.
    await putThroughPowerCuts(rig, { ...toEach(keys, [write(data.length, tail)]), last: [write(0, data)] });
    await expectChunk(rig, "last", data);
    expect(mostHeld).toBeGreaterThan(0);
    expect(mostHeld).toBeLessThan(4 * data.length);
    for (const key of keys) await expectChunk(rig, key, Buffer.concat([data, tail]));
  });

  scenario("256 removals with the longest keys survive power cuts", async (rig) => {
    const keys = keysOf(256, MAX_KEY_LENGTH);
    await put(rig.target, toEach(keys, [write(0, rig.bytes(10))]));
    await putThroughPowerCuts(rig, toEach(keys, REMOVE));
    expect(rig.engine.audit()).toEqual({ chunks: 0, blocks: 0, blocksInTransit: 0 });
  });
});
