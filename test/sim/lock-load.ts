/** Programs that share a file: they count under a lock, and append to a log. */
import assert from "node:assert/strict";
import { expectFault } from "../../src/core/errors.ts";
import type { FileClient, Handle } from "../../src/files/client.ts";
import { LAST_BYTE, type Lock } from "../../src/protocol/locks.ts";
import { ROOT_INODE } from "../../src/protocol/meta.ts";
import { fillCells, readCells } from "./cells.ts";
import type { History } from "./history.ts";
import type { World } from "./world.ts";

/** Each has a range of its own, in a chunk of its own. */
const COUNTERS = 2;
const COUNTER_SPACING = 16_384;
/** Does not divide a chunk, so that some appends span two. */
const RECORD_BYTES = 1500;
const PATIENCE_MS = 3000;
/** After these, nothing is promised of the step. */
const EXCUSED = new Set(["WouldBlock", "Interrupted", "NoSpace", "Unavailable", "OutcomeUnknown", "SessionExpired"]);

export class LockLoad {
  readonly #world: World;
  readonly #history: History;
  /** By counter, the highest value that was written and unlocked. */
  readonly #counted = Array.from({ length: COUNTERS }, () => 0);
  /** By counter, the values that were. Two holders at once would write the same one. */
  readonly #values = Array.from({ length: COUNTERS }, () => new Set<number>());
  /** By stamp, where each append that was synced or closed lies. */
  readonly #appended = new Map<number, number>();
  #stamp = 0;

  constructor(world: World, history: History) {
    this.#world = world;
    this.#history = history;
  }

  async step(client: FileClient): Promise<void> {
    const counts = this.#world.random.chance(0.5);
    const work = (handle: Handle) => (counts ? this.#count(client, handle) : this.#append(handle));
    await withFile(client, counts ? "counters" : "log", work).catch((error) => {
      const { code, message } = expectFault(error);
      assert(EXCUSED.has(code), `${code}: ${message}`);
    });
    this.#history.operations++;
  }

  async readAll(client: FileClient): Promise<void> {
    await withFile(client, "counters", async (handle) => {
      for (const [counter, least] of this.#counted.entries()) {
        assert((await readCounter(handle, counter)) >= least, `counter ${counter} has fallen below ${least}`);
      }
    });
    await withFile(client, "log", async (handle) => {
      const data = Buffer.alloc(handle.length);
      const stamps = readCells(data.subarray(0, await handle.read(0, data)), RECORD_BYTES, "the log");
      assert(!stamps.includes(0), "the log has a gap");
      assert.equal(new Set(stamps).size, stamps.length, "an append is in the log twice");
      for (const [stamp, at] of this.#appended) assert.equal(stamps[at / RECORD_BYTES], stamp, "an append was lost");
    });
  }

  /** Every lock must be free in the end, whatever became of its holder. */
  async lockAll(client: FileClient): Promise<void> {
    const lock: Lock = { family: "fcntl", owner: 0n, exclusive: true, start: 0n, end: LAST_BYTE, pid: 0 };
    await withFile(client, "counters", (handle) => client.locks.take(handle, lock, new AbortController().signal));
  }

  async #count(client: FileClient, handle: Handle): Promise<void> {
    const { random } = this.#world;
    const counter = random.below(COUNTERS);
    const start = BigInt(counter * COUNTER_SPACING);
    const lock: Lock = { family: "fcntl", owner: BigInt(++this.#stamp), exclusive: true, start, end: start, pid: 0 };
    const patience = new AbortController();
    client.link.host.clock.after(PATIENCE_MS, () => patience.abort());
    const least = this.#counted[counter];
    await client.locks.take(handle, lock, random.chance(0.8) ? patience.signal : undefined);
    const value = (await readCounter(handle, counter)) + 1;
    assert(value > least, `counter ${counter} reads ${value - 1} after ${least} was unlocked`);
    await handle.write(Number(start), new Uint8Array(Uint32Array.of(value).buffer));
    await client.locks.give(handle, lock);
    assert(!this.#values[counter].has(value), `two holders of the lock counted ${value} on counter ${counter}`);
    this.#values[counter].add(value);
    this.#counted[counter] = Math.max(this.#counted[counter], value);
  }

  async #append(handle: Handle): Promise<void> {
    const { random } = this.#world;
    const written = new Map<number, number>();
    for (let left = 1 + random.below(3); left > 0; left--) {
      const stamp = ++this.#stamp;
      written.set(stamp, await handle.append(fillCells(stamp, 1, RECORD_BYTES), false));
    }
    await (random.chance(0.5) ? handle.sync() : handle.close());
    for (const [stamp, at] of written) this.#appended.set(stamp, at);
  }
}

async function withFile(client: FileClient, name: string, work: (handle: Handle) => Promise<unknown>): Promise<void> {
  const { handle } = await client.create(ROOT_INODE, name, { mode: 0o644, uid: 0, gid: 0, write: true });
  await work(handle).finally(() => handle.close());
}

async function readCounter(handle: Handle, counter: number): Promise<number> {
  const value = new Uint32Array(1);
  await handle.read(counter * COUNTER_SPACING, new Uint8Array(value.buffer));
  return value[0];
}
