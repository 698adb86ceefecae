/** Many clients on a few chunks, with every kind of change, so that a lost, repeated or reordered one shows. */
import { ABSENT, type Chains, type Change } from "../../src/chain/contract.ts";
import type { ClusterLink } from "../../src/chain/link.ts";
import { keyAfter, prefixEnd } from "../../src/core/bytes.ts";
import { checksum } from "../../src/core/checksum.ts";
import { Fault, isRetryable } from "../../src/core/errors.ts";
import { NO_VERSION } from "../../src/core/version.ts";
import { type Condition, read } from "../../src/protocol/chunks.ts";
import type { Caller } from "../../src/rpc/method.ts";
import { fillCells, readCells, ZERO_CELL } from "./cells.ts";
import type { SimCluster } from "./cluster.ts";
import { ABSENT_STATE, type History, type Step, seeing, unchanged } from "./history.ts";
import type { State } from "./linearizability.ts";
import type { World } from "./world.ts";

const MAX_CELLS = 6;
/** Appends may pass `MAX_CELLS` before a truncate comes. */
const READ_CELLS = 12;
const TWINS = "t";

interface Chunk {
  /** The stamp of the last write, kept in the attributes. */
  writer: string;
  cells: number[];
}

interface Subject {
  readonly chain: number;
  readonly key: string;
  readonly name: string;
}

function parse(state: State): Chunk {
  const [writer, cells] = state === ABSENT_STATE ? ["", ""] : state.split("|");
  return { writer, cells: cells === "" ? [] : cells.split(",").map(Number) };
}

const format = ({ writer, cells }: Chunk): State => `${writer}|${cells}`;

function written(state: State, stamp: number, first: number, count: number): State {
  const { cells } = parse(state);
  while (cells.length < first + count) cells.push(ZERO_CELL);
  return format({ writer: String(stamp), cells: cells.fill(stamp, first, first + count) });
}

/** For a change that leaves an absent chunk absent. */
const editing =
  (edit: (cells: number[]) => number[]): Step =>
  (state) => {
    const chunk = parse(state);
    return state === ABSENT_STATE ? state : format({ ...chunk, cells: edit(chunk.cells) });
  };

const reading =
  (seen: string): Step =>
  (state) => {
    const shown = state === ABSENT_STATE ? state : String(parse(state).cells.slice(0, READ_CELLS));
    return shown === seen ? state : undefined;
  };

export class ChunkLoad {
  readonly #cluster: SimCluster;
  readonly #world: World;
  readonly #history: History;
  readonly #chains: readonly number[];
  readonly #subjects: Subject[];
  readonly #cellBytes: number;
  #stamp = 0;

  constructor(cluster: SimCluster, history: History) {
    const { random } = cluster.world;
    const { chains } = cluster.routing.tables[0];
    this.#cluster = cluster;
    this.#world = cluster.world;
    this.#history = history;
    this.#chains = chains;
    this.#cellBytes = random.pick([100, 1000, 2048, 3000, 4096]);
    this.#subjects = Array.from({ length: 2 + random.below(14) }, (_, i) => {
      const chain = random.pick(chains);
      const key = `k${String.fromCharCode(97 + i)}`;
      return { chain, key, name: `chunk ${key} of chain ${chain}` };
    });
  }

  async step({ chains, caller }: ClusterLink): Promise<void> {
    const { random } = this.#world;
    // The first few are hot, and the rest are what a resync has to find.
    const subject = this.#subjects[random.below(1 + random.below(this.#subjects.length))];
    const { key } = subject;
    const size = this.#cellBytes;
    const first = random.below(MAX_CELLS);
    const count = 1 + random.below(MAX_CELLS - first);
    // Reads are what shows a fault, so there are more of them than of changes.
    const roll = random.chance(0.3) ? random.below(45) : random.below(100);

    if (roll < 20) await this.#readAnywhere(caller, subject);
    else if (roll < 45) await this.#read(chains, subject);
    else if (roll < 48) await this.#readRelaxed(chains, subject);
    else if (roll < 54) await this.#compareAndWrite(chains, subject);
    else if (roll < 60) await this.#twins(chains);
    else if (roll < 78) await this.#write(chains, subject, first, count);
    else if (roll < 87) await this.#append(chains, subject);
    else if (roll < 93) {
      const step = editing((cells) => cells.slice(0, first));
      await this.#change(
        chains,
        subject,
        `truncate to ${first}`,
        [{ kind: "truncate", key, length: first * size }],
        step,
      );
    } else if (roll < 96) {
      const punch: Change = { kind: "punch", key, offset: first * size, length: count * size };
      const step = editing((cells) => cells.fill(ZERO_CELL, first, first + count));
      await this.#change(chains, subject, `punch ${count} at ${first}`, [punch], step);
    } else {
      const remove: Change =
        roll < 98 ? { kind: "remove", key } : { kind: "removeRange", start: key, end: keyAfter(key) };
      await this.#change(chains, subject, "remove", [remove], () => ABSENT_STATE);
    }
  }

  /** Reads everything, so that the history shows whatever was lost. */
  async readAll(chains: Chains): Promise<void> {
    for (const subject of this.#subjects) {
      if ((await this.#read(chains, subject)) === undefined) throw new Error(`${subject.name} cannot be read`);
    }
  }

  async removeAll(chains: Chains): Promise<void> {
    for (const chain of this.#chains) await chains.update(chain, [{ kind: "removeRange", start: "k", end: "u" }]);
  }

  async #fetch(chains: Chains, { chain, key, name }: Subject, relaxed: boolean): Promise<string> {
    const into = Buffer.allocUnsafe(READ_CELLS * this.#cellBytes);
    const [length] = await chains.read([{ chain, key, offset: 0, into, relaxed }]);
    return length === ABSENT ? ABSENT_STATE : String(readCells(into.subarray(0, length), this.#cellBytes, name));
  }

  #read(chains: Chains, subject: Subject): Promise<string | undefined> {
    return this.#history.record(subject.name, "read", () => this.#fetch(chains, subject, false), { returned: reading });
  }

  /** As a client with any routing, however old, might. A target may refuse, but what it answers must be current. */
  async #readAnywhere(caller: Caller, { chain, key, name }: Subject): Promise<void> {
    const { id, address } = this.#world.random.pick(this.#cluster.members(chain));
    const ask = async () => {
      const into = Buffer.allocUnsafe(READ_CELLS * this.#cellBytes);
      const reads = [{ chain, key, offset: 0, length: into.length, mode: "normal" as const }];
      const [result] = await caller.call(address, read, reads, { timeoutMs: 50, receive: [into] });
      const data = into.subarray(0, result.length);
      if (result.status === "absent") return ABSENT_STATE;
      if (result.status !== "found" || checksum(data) !== result.checksum) throw new Fault("NotServing", "no answer");
      return String(readCells(data, this.#cellBytes, name));
    };
    const failed = (fault: Fault) => (isRetryable(fault) ? unchanged : undefined);
    await this.#history.record(name, `read at ${id}`, ask, { returned: reading, failed });
  }

  /** It may be out of date, but each of its bytes must be one that was written. */
  async #readRelaxed(chains: Chains, subject: Subject): Promise<void> {
    const read = () => this.#fetch(chains, subject, true);
    await this.#history.record(subject.name, "relaxed read", read, { returned: () => unchanged });
  }

  async #write(chains: Chains, subject: Subject, first: number, count: number, guard?: Guard): Promise<void> {
    const { key } = subject;
    const stamp = ++this.#stamp;
    const data = fillCells(stamp, count, this.#cellBytes);
    const changes: Change[] = [
      { kind: "write", key, offset: first * this.#cellBytes, data },
      { kind: "attributes", key, attributes: String(stamp) },
    ];
    const step: Step = (state) => (guard?.holds(state) === false ? undefined : written(state, stamp, first, count));
    await this.#change(chains, subject, `write ${stamp} to ${count} at ${first}`, changes, step, guard?.condition);
  }

  async #append(chains: Chains, { chain, key, name }: Subject): Promise<void> {
    const stamp = ++this.#stamp;
    const changes: Change[] = [
      { kind: "append", key, data: fillCells(stamp, 1, this.#cellBytes) },
      { kind: "attributes", key, attributes: String(stamp) },
    ];
    const append = async () => (await chains.update(chain, changes)).appendedAt / this.#cellBytes;
    await this.#history.record(name, `append ${stamp}`, append, {
      blind: (state) => written(state, stamp, parse(state).cells.length, 1),
      returned: (at) => (state) => (parse(state).cells.length === at ? written(state, stamp, at, 1) : undefined),
      failed: ({ code }) => (code === "NoSpace" ? unchanged : undefined),
    });
  }

  async #compareAndWrite(chains: Chains, subject: Subject): Promise<void> {
    const { chain, key, name } = subject;
    const shown = (state: State) => {
      const { writer, cells } = parse(state);
      return state === ABSENT_STATE ? state : `${writer} ${cells.length * this.#cellBytes}`;
    };
    let version = NO_VERSION;
    const list = async () => {
      const [found] = await chains.list(chain, key, keyAfter(key), 1);
      version = found?.version ?? NO_VERSION;
      return found ? `${found.attributes} ${found.length}` : ABSENT_STATE;
    };
    const seen = await this.#history.record(name, "list", list, {
      returned: (seen) => (state) => (shown(state) === seen ? state : undefined),
    });
    if (seen === undefined) return;
    const guard: Guard = { condition: { kind: "version", key, version }, holds: (state) => shown(state) === seen };
    await this.#write(chains, subject, 0, 1, guard);
  }

  /** Two keys that change in one update, and so are never listed apart. */
  async #twins(chains: Chains): Promise<void> {
    const { random } = this.#world;
    const chain = random.pick(this.#chains);
    const subject = { chain, key: TWINS, name: `the twins of chain ${chain}` };
    if (random.chance(0.5)) {
      const attributes = String(++this.#stamp);
      const changes = ["1", "2"].map((twin): Change => ({ kind: "attributes", key: TWINS + twin, attributes }));
      return this.#change(chains, subject, `set to ${attributes}`, changes, () => `${attributes},${attributes}`);
    }
    const list = async () => {
      const found = await chains.list(chain, TWINS, prefixEnd(TWINS), 2);
      return found.length === 0 ? ABSENT_STATE : String(found.map(({ attributes }) => attributes));
    };
    await this.#history.record(subject.name, "list", list, { returned: seeing });
  }

  async #change(chains: Chains, to: Subject, what: string, changes: Change[], step: Step, condition?: Condition) {
    const update = async () => void (await chains.update(to.chain, changes, condition && [condition]));
    await this.#history.record(to.name, condition ? `${what} if unchanged` : what, update, {
      blind: step,
      returned: () => step,
      failed: ({ code }) => (code === "NoSpace" || (condition && code === "ConditionFailed") ? unchanged : undefined),
    });
  }
}

interface Guard {
  readonly condition: Condition;
  holds(state: State): boolean;
}
