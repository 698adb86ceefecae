import assert from "node:assert/strict";
import { expect, test } from "vitest";
import { KiB } from "../../src/core/bytes.ts";
import { checksum, PAGE_SIZE } from "../../src/core/checksum.ts";
import { expectFault } from "../../src/core/errors.ts";
import { makeVersion, NO_VERSION } from "../../src/core/version.ts";
import type { Edit, Update } from "../../src/engine/contract.ts";
import { TINY_SIZES } from "../sim/disk.ts";
import { applyEdits, type ModelChunk, write } from "./model.ts";
import { ALL_KEYS, Rig, read } from "./rig.ts";

const SEEDS = Number(process.env.ENGINE_SEEDS ?? 120);
const STEPS = 400;
const KEYS = ["a", "b", "b\0", "c", "d", "e", "\xff"];

interface State {
  readonly chunks: ReadonlyMap<string, ModelChunk>;
  readonly committed: string;
  readonly pending: readonly Update[];
}

/** Drives one target at random, and knows each state that a crash may leave it in. */
class Driver {
  history: State[] = [{ chunks: new Map(), committed: NO_VERSION, pending: [] }];
  /** No crash may go back before this state. */
  floor = 0;
  readonly durable = new Set<string>();
  notes = { asked: 0, saved: 0 };
  installing = false;
  counter = 0;

  constructor(
    readonly rig: Rig,
    readonly chain: number,
    /** Pages may then be bad that the model holds good. They may never be wrong. */
    readonly rots: boolean,
  ) {}

  get state(): State {
    return this.history[this.history.length - 1];
  }

  get target() {
    return this.rig.engine.target(this.chain);
  }

  get random() {
    return this.rig.world.random;
  }

  push(change: Partial<State>): () => void {
    const at = this.history.push({ ...this.state, ...change }) - 1;
    return () => {
      this.floor = Math.max(this.floor, at);
    };
  }

  size(most: number): number {
    const size = this.random.below(this.random.pick([100, 2 * PAGE_SIZE, most]));
    return this.random.chance(0.5) ? size : PAGE_SIZE * Math.round(size / PAGE_SIZE);
  }

  edit(length: number): Edit {
    const roll = this.random.below(20);
    if (roll < 6) return write(this.size(48 * KiB), this.rig.bytes(this.size(32 * KiB)));
    if (roll < 12) return write(length > 96 * KiB ? 0 : length, this.rig.bytes(this.size(32 * KiB)));
    if (roll < 14) return { kind: "truncate", length: this.size(64 * KiB) };
    if (roll < 16) return { kind: "punch", offset: this.size(48 * KiB), length: this.size(32 * KiB) };
    if (roll < 17) return { kind: "lose", offset: this.size(48 * KiB), length: this.size(12 * KiB) };
    return roll < 19 ? { kind: "attributes", attributes: this.random.bytes(this.random.below(9)) } : { kind: "remove" };
  }

  freeKeys(): string[] {
    return KEYS.filter((key) => !this.state.pending.some(({ changes }) => changes.some((each) => each.key === key)));
  }

  step(): void {
    if (this.installing) return;
    const roll = this.random.below(100);
    if (roll < 35) this.prepare();
    else if (roll < 65) this.commit();
    else if (roll < 88) this.read();
    else if (roll < 92) this.list();
    else if (roll < 95) this.discard();
    else if (roll < 97) this.install();
    else if (roll < 99) this.note();
    else {
      const committed = makeVersion(1, 1, ++this.counter);
      this.target.restartLog(committed);
      this.push({ committed, pending: [] });
    }
  }

  prepare(): void {
    const changes = this.freeKeys()
      .filter(() => this.random.chance(0.3))
      .map((key) => {
        const base = this.state.chunks.get(key);
        const edits = Array.from({ length: this.random.pick([1, 1, 1, 2, 4]) }, () =>
          this.edit(base?.data.length ?? 0),
        );
        return { key, base: base?.version ?? NO_VERSION, edits };
      });
    const update = { version: makeVersion(1, 1, ++this.counter), changes };
    const reached = this.push({ pending: [...this.state.pending, update] });
    // The engine gets copies, which are spoiled as soon as it may no longer use them.
    const lent = structuredClone(update);
    this.target.prepare(lent).then(() => {
      for (const edit of lent.changes.flatMap(({ edits }) => edits)) if (edit.kind === "write") edit.data.fill(0xee);
      const at = this.state.pending.indexOf(update);
      if (at < 0) return;
      assert(at === 0 || this.durable.has(this.state.pending[at - 1].version), "updates become durable in order");
      this.durable.add(update.version);
      reached();
    }, expectFault);
  }

  commit(): void {
    const [update, ...pending] = this.state.pending;
    if (!update || !this.durable.has(update.version)) return;
    const chunks = new Map(this.state.chunks);
    for (const { key, edits } of update.changes) {
      const chunk = applyEdits(chunks.get(key), edits, update.version);
      if (chunk) chunks.set(key, chunk);
      else chunks.delete(key);
    }
    this.target.commit(update.version);
    this.push({ chunks, pending, committed: update.version });
  }

  discard(): void {
    const pending = this.state.pending.slice(0, this.random.below(this.state.pending.length + 1));
    this.target.discardAfter(pending.at(-1)?.version ?? this.state.committed);
    this.push({ pending });
  }

  note(): void {
    const number = ++this.notes.asked;
    const reached = this.push({});
    this.target.saveNote(Buffer.from(`${number}`)).then(() => {
      this.notes.saved = number;
      reached();
    }, expectFault);
  }

  install(): void {
    const key = this.random.pick(this.freeKeys());
    if (key === undefined) return;
    const edits = [this.edit(0), this.edit(0)];
    const image = applyEdits(undefined, edits, makeVersion(0, 0, ++this.counter));
    const chunks = new Map(this.state.chunks);
    if (image) chunks.set(key, image);
    else chunks.delete(key);
    this.push({ chunks });
    this.installing = true;
    const at = this.history.length - 1;
    this.target.install(key, image).then((installed) => {
      assert(installed);
      this.installing = false;
      this.floor = at;
    }, expectFault);
  }

  read(): void {
    const key = this.random.pick(KEYS);
    const chunk = this.state.chunks.get(key);
    assert.equal(this.target.get(key)?.version, chunk?.version);
    if (!chunk) return;
    const offset = this.size(chunk.data.length + 1);
    const expected = chunk.data.subarray(offset, offset + this.size(64 * KiB) + 1);
    const end = offset + expected.length;
    const lost = end > offset && chunk.lost.some((page) => page * PAGE_SIZE < end && (page + 1) * PAGE_SIZE > offset);
    read(this.target, key, offset, Math.max(1, expected.length), this.random.chance(0.3)).then((got) => {
      if (got === "DiskFailed") assert(this.rig.failures.length > 0);
      else if (got === "Corrupt") assert(lost || this.rots, "only damaged pages read as damaged");
      else assert(!lost && expected.equals(got as Buffer), "a read gives the version that was committed at the call");
    });
  }

  list(): void {
    const [start, end] = [this.random.pick(["", ...KEYS]), this.random.pick([...KEYS, ALL_KEYS[1]])];
    const limit = 1 + this.random.below(8);
    const expected = KEYS.filter((key) => key >= start && key < end && this.state.chunks.has(key)).slice(0, limit);
    assert.deepEqual(
      this.target.list(start, end, limit).map(({ key }) => key),
      expected,
    );
  }

  /** Finds the state that recovery chose, checks all of it, and goes on from there. */
  async recovered(): Promise<void> {
    const { target } = this;
    const updates = target.takeRecovered();
    const versions = target.list(...ALL_KEYS, 100).map(({ key, version }) => key + version);
    const state = this.history.slice(this.floor).find(({ chunks, committed, pending }) => {
      const expected = KEYS.filter((key) => chunks.has(key)).map((key) => key + chunks.get(key)?.version);
      return (
        committed === target.committed &&
        `${expected}` === `${versions}` &&
        updates.every(({ version }, at) => pending[at]?.version === version) &&
        pending.slice(updates.length).every(({ version }) => !this.durable.has(version))
      );
    });
    assert(state, "recovery finds a prefix of the history, with all that was reported durable");
    const note = Number(target.note?.toString() ?? 0);
    assert(note >= this.notes.saved && note <= this.notes.asked, "a saved note survives");

    for (const [key, chunk] of state.chunks) {
      const image = await target.exportChunk(key);
      assert(image);
      this.compare(image, chunk);
      assert.equal(await target.checksum(key), image.lost.length > 0 ? undefined : checksum(chunk.data));
      image.release();
    }
    updates.forEach(({ version, changes }, at) => {
      const asked = state.pending[at].changes;
      assert.equal(`${changes.map(({ key, base }) => key + base)}`, `${asked.map(({ key, base }) => key + base)}`);
      changes.forEach(({ key, edits }, i) => {
        const base = state.chunks.get(key);
        this.compare(applyEdits(base, edits, version), applyEdits(base, asked[i].edits, version));
      });
      this.durable.add(version);
    });
    this.history = [{ ...state, pending: state.pending.slice(0, updates.length) }];
    this.floor = 0;
    this.notes.saved = note;
    this.installing = false;
  }

  compare(got?: Omit<ModelChunk, "data"> & { data: Uint8Array }, expected?: ModelChunk): void {
    if (!got || !expected) return void assert.equal(got, expected);
    assert.equal(got.attributes, expected.attributes);
    assert.deepEqual(this.rots ? got.lost.filter((page) => expected.lost.includes(page)) : got.lost, expected.lost);
    const data = Buffer.from(expected.data);
    for (const page of got.lost) data.subarray(page * PAGE_SIZE, (page + 1) * PAGE_SIZE).fill(0);
    assert(data.equals(got.data), "a chunk holds what was written");
  }
}

async function exercise(rig: Rig): Promise<void> {
  const { world, device } = rig;
  const { random } = world;
  const rots = random.chance(0.25);
  const drivers = [1, 2 ** 32 - 1].map((chain) => new Driver(rig, chain, rots));
  const interrupt = () => (random.chance(0.3) ? rig.crash() : rig.powerCut());

  async function restart(): Promise<void> {
    const { restarts, incarnation } = rig.engine;
    const graceful = random.chance(0.15);
    if (graceful) await rig.engine.close();
    if (graceful && rig.failures.length === 0) for (const each of drivers) each.floor = each.history.length - 1;
    interrupt();
    device.failing = () => false;
    // Filling the device again and again can use up any reserve.
    if (device.availableBytes < 128 * KiB) device.foreignBytes = Math.max(0, device.foreignBytes - 128 * KiB);
    rig.failures.length = 0;
    while (random.chance(0.3)) {
      void rig.open();
      await world.sleep(random.between(0, 15));
      interrupt();
    }
    await rig.open();
    assert(rig.engine.restarts > restarts && rig.engine.incarnation === incarnation);
    for (const driver of drivers) await driver.recovered();
    assert.equal(rig.engine.audit().blocksInTransit, 0);
  }

  for (let step = 0; step < STEPS; step++) {
    if (rig.failures.length > 0 || random.chance(0.015)) await restart();
    if (random.chance(0.003)) device.failing = () => random.chance(0.1);
    if (rots && random.chance(0.05)) device.rot();
    if (random.chance(0.01)) device.fill();
    if (random.chance(0.05)) device.foreignBytes = 0;
    rig.engine.space();
    random.pick(drivers).step();
    if (random.chance(0.6)) await world.sleep(random.between(0, random.chance(0.01) ? 1500 : 3));
  }
  device.failing = () => false;
  await world.sleep(2000);
  if (rig.failures.length === 0) assert.equal(rig.engine.audit().blocksInTransit, 0);
  assert.equal(rig.process.pool.outstanding, 0);
  await restart();
}

test("random histories survive crashes, power cuts, rot, I/O errors and a full device", async () => {
  const reached = new Set<string>();
  for (let seed = 1; seed <= SEEDS; seed++) {
    const cramped = { ...TINY_SIZES, journalBytes: 16 * KiB, dirtyChunks: 4, cacheBytes: 2 * KiB, smallBytes: 4 * KiB };
    const rig = new Rig(seed, { sizes: seed % 2 === 0 ? TINY_SIZES : cramped });
    await rig.run(exercise).catch((cause) => {
      throw new Error(`seed ${seed}: ${cause.message}`, { cause });
    });
    for (const event of rig.world.metrics.counts.keys()) reached.add(event.replace("engine_", ""));
  }
  expect([...reached]).toEqual(
    expect.arrayContaining([
      "appended_in_place",
      "ballast_refilled",
      "ballast_released",
      "damage_found",
      "discarded_while_staged",
      "failed",
      "pending_recovered",
      "space_given_back",
      "torn_group_dropped",
      "torn_payload_dropped",
      "waited_for_checkpoint",
    ]),
  );
}, 600_000);

test("one seed gives one history", async () => {
  const digests = [];
  for (const rig of [new Rig(7), new Rig(7)]) {
    await rig.run(exercise);
    digests.push(rig.world.digest);
  }
  expect(digests[0]).toBe(digests[1]);
}, 60_000);
