/** What programs do with files: publish by rename, claim a name, and keep a file of their own up to date. */
import { expectFault, type Fault } from "../../src/core/errors.ts";
import type { Cluster } from "../../src/files/cluster.ts";
import { fillCells, readCells, ZERO_CELL } from "./cells.ts";
import { ABSENT_STATE, type History, type Step, seeing, unchanged } from "./history.ts";
import type { World } from "./world.ts";

const SHARED_NAMES = 2;
const CONTENDED = "/contended";
const MAX_CELLS = 12;
/** A write or its file may meet these, and then nothing is promised of it. */
const EXCUSED = new Set(["NoSpace", "Unavailable", "OutcomeUnknown", "SessionExpired"]);

/** A file with one writer. `floor` is what it held when last closed, and `since` what each cell was given later. */
interface OwnFile {
  readonly path: string;
  floor: number[];
  since: Set<number>[];
  shortest: number;
  longest: number;
  busy: boolean;
  /** An edit ended in doubt, so its effects may still arrive. It is read from now on, and not written. */
  spoiled: boolean;
  /** Counts the edits begun and ended, so that a reader can tell whether one overlapped it. */
  moves: number;
}

export function excuse(error: unknown): void {
  const fault = expectFault(error);
  if (!EXCUSED.has(fault.code)) throw new Error(`${fault.code}: ${fault.message}`);
}

const ifMissing = ({ code }: Fault): Step | undefined => (code === "NotFound" ? seeing(ABSENT_STATE) : undefined);

export class FileLoad {
  readonly #world: World;
  readonly #history: History;
  readonly #cellBytes: number;
  readonly #own: OwnFile[] = [];
  #stamp = 0;

  constructor(world: World, history: History) {
    this.#world = world;
    this.#history = history;
    this.#cellBytes = world.random.pick([1000, 3000, 4096]);
  }

  async step(files: Cluster): Promise<void> {
    const { random } = this.#world;
    const name = random.below(SHARED_NAMES);
    const roll = random.below(100);
    if (roll < 12) await this.#publish(files, `/checkpoint-${name}`);
    else if (roll < 32) await this.#load(files, `/checkpoint-${name}`);
    else if (roll < 44) await this.#claim(files, `/claim-${name}`);
    else if (roll < 54) await this.#unclaim(files, `/claim-${name}`);
    else if (roll < 66) await this.#readClaim(files, `/claim-${name}`);
    else if (roll < 72) await this.#contend(files).catch(excuse);
    else if (roll < 86) await this.#edit(files);
    else if (this.#own.length > 0) await this.#inspect(files, random.pick(this.#own)).catch(excuse);
  }

  async readAll(files: Cluster): Promise<void> {
    for (let name = 0; name < SHARED_NAMES; name++) {
      await this.#load(files, `/checkpoint-${name}`);
      await this.#readClaim(files, `/claim-${name}`);
    }
    for (const file of this.#own) await this.#inspect(files, file);
  }

  async removeAll(files: Cluster): Promise<void> {
    for await (const { path } of files.readdir("/")) await files.rm(path, { recursive: true });
  }

  /** The length follows from the stamp, so a reader knows a whole checkpoint when it sees one. */
  #checkpoint(stamp: number): Buffer {
    return fillCells(stamp, 1 + (stamp % MAX_CELLS), this.#cellBytes);
  }

  async #publish(files: Cluster, path: string): Promise<void> {
    const stamp = ++this.#stamp;
    try {
      await files.writeFile(`/draft-${stamp}`, this.#checkpoint(stamp), { flag: "wx" });
    } catch (error) {
      return excuse(error);
    }
    const step = () => String(stamp);
    const rename = () => files.rename(`/draft-${stamp}`, path);
    await this.#history.record(path, `publish ${stamp}`, rename, { blind: step, returned: () => step });
  }

  async #load(files: Cluster, path: string): Promise<void> {
    const load = async () => {
      const data = await files.readFile(path);
      const stamp = data.length > 0 ? data.readUInt16LE() : ZERO_CELL;
      if (stamp === ZERO_CELL || !data.equals(this.#checkpoint(stamp))) throw new Error(`${path} is not whole`);
      return String(stamp);
    };
    await this.#history.record(path, "load", load, {
      returned: seeing,
      // Another may be published, and this one collected, while it is read.
      failed: (fault) => (fault.code === "StaleFile" ? unchanged : ifMissing(fault)),
    });
  }

  async #claim(files: Cluster, path: string): Promise<void> {
    const target = String(++this.#stamp);
    const step: Step = (state) => (state === ABSENT_STATE ? target : undefined);
    await this.#history.record(path, `claim for ${target}`, () => files.symlink(target, path), {
      blind: step,
      returned: () => step,
      failed: ({ code }) => (code === "Exists" ? (state) => (state === ABSENT_STATE ? undefined : state) : undefined),
    });
  }

  async #unclaim(files: Cluster, path: string): Promise<void> {
    const step: Step = (state) => (state === ABSENT_STATE ? undefined : ABSENT_STATE);
    const effects = { blind: step, returned: () => step, failed: ifMissing };
    await this.#history.record(path, "unclaim", () => files.rm(path), effects);
  }

  async #readClaim(files: Cluster, path: string): Promise<void> {
    await this.#history.record(path, "read", () => files.readlink(path), {
      returned: seeing,
      failed: (fault) => (fault.code === "StaleFile" ? unchanged : ifMissing(fault)),
    });
  }

  /** Writers and truncates race on one file. Whichever wins, none may fail, and nothing may be left over. */
  async #contend(files: Cluster): Promise<void> {
    const { random } = this.#world;
    const at = random.below(MAX_CELLS) * this.#cellBytes;
    await files.writeFile(CONTENDED, "", { flag: "a" });
    if (random.chance(0.4)) await files.truncate(CONTENDED, at);
    else {
      const handle = await files.open(CONTENDED, "r+");
      const write = () => handle.write(fillCells(++this.#stamp, 2, this.#cellBytes), at);
      await write()
        .then(() => handle.sync())
        .then(write)
        .finally(() => handle.close());
    }
    this.#history.operations++;
  }

  /** Opens a file that nobody else is writing, perhaps last written by another client, and changes it. */
  async #edit(files: Cluster): Promise<void> {
    const { random } = this.#world;
    const size = this.#cellBytes;
    const idle = this.#own.filter(({ busy, spoiled }) => !busy && !spoiled);
    const isNew = idle.length < 2;
    const file: OwnFile = isNew ? newFile(`/own-${++this.#stamp}`) : random.pick(idle);
    const cells = [...file.floor];
    const give = (first: number, end: number, stamp: number): void => {
      for (let i = first; i < end; i++) file.since[i].add(stamp);
    };
    file.busy = true;
    file.moves++;
    try {
      const handle = await files.open(file.path, isNew ? "wx" : "r+");
      if (isNew) this.#own.push(file);
      try {
        for (let left = 1 + random.below(4); left > 0; left--) {
          const first = random.below(MAX_CELLS);
          const end = first + 1 + random.below(Math.min(4, MAX_CELLS - first));
          const cut = random.chance(0.25);
          const length = cut ? first : Math.max(end, cells.length);
          give(Math.min(length, cells.length), Math.max(length, cells.length), ZERO_CELL);
          file.shortest = Math.min(file.shortest, length);
          file.longest = Math.max(file.longest, length);
          cells.splice(0, Infinity, ...Array.from({ length }, (_, i) => cells[i] ?? ZERO_CELL));
          if (cut) await handle.truncate(first * size);
          else {
            const stamp = ++this.#stamp;
            give(first, end, stamp);
            cells.fill(stamp, first, end);
            await handle.write(fillCells(stamp, end - first, size), first * size);
          }
          if (random.chance(0.2)) await handle.sync();
          this.#history.operations++;
        }
      } finally {
        await handle.close();
      }
      Object.assign(file, newFile(file.path, cells), { moves: file.moves + 1 });
    } catch (error) {
      excuse(error);
      file.spoiled = true;
    }
  }

  /** An open sees all that was closed before it, and of later writes only whole truth or nothing. */
  async #inspect(files: Cluster, file: OwnFile): Promise<void> {
    const { moves, busy } = file;
    const data = await files.readFile(file.path);
    this.#history.operations++;
    if (file.moves !== moves) return;
    const size = this.#cellBytes;
    if (data.length < file.shortest * size || data.length > file.longest * size) {
      throw new Error(`${file.path} has ${data.length / size} cells, not ${file.shortest} to ${file.longest}`);
    }
    if (!busy) {
      const found = readCells(data, size, file.path);
      if (String(found) !== String(file.floor)) throw new Error(`${file.path} holds ${found}, not ${file.floor}`);
      return;
    }
    // A write that spans chunks may have landed in part, so each byte is judged alone.
    for (let cell = 0; cell * size < data.length; cell++) {
      const part = data.subarray(cell * size, (cell + 1) * size);
      const allowed = [file.floor[cell] ?? ZERO_CELL, ...file.since[cell]].map((stamp) => fillCells(stamp, 1, size));
      if (allowed.some((one) => one.equals(part))) continue;
      if (!part.every((byte, i) => allowed.some((one) => one[i] === byte))) {
        throw new Error(`cell ${cell} of ${file.path} holds neither what was closed nor what was written since`);
      }
    }
  }
}

function newFile(path: string, floor: number[] = []): OwnFile {
  const since = Array.from({ length: MAX_CELLS }, () => new Set<number>());
  return { path, floor, since, shortest: floor.length, longest: floor.length, busy: false, spoiled: false, moves: 0 };
}
