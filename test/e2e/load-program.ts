/**
 * Writes through one mount and checks every byte through another: `load-program.ts DIRECTORY SAME_ON_ANOTHER_MOUNT`.
 * After each round it prints the lane, and how many milliseconds the round's longest call took. It runs until SIGTERM,
 * checks everything once more, and exits with 0. An error or a wrong byte ends it at once.
 */
import { randomBytes, randomInt } from "node:crypto";
import * as fs from "node:fs/promises";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

const MiB = 2 ** 20;
const KEPT_FILES = 16;
const OPEN_FILE_BYTES = 3 * MiB;
/** Leaves a small machine some time for the cluster's repairs. */
const REST_MS = 20;

const views = process.argv.slice(2);
let stopping = false;
process.on("SIGTERM", () => {
  stopping = true;
});

/** Both those that travel in the journal and those that span chunks. */
const someLength = () => randomInt(1, randomInt(2) === 0 ? 64 * 1024 : 2 * MiB);

class Lane {
  readonly name: string;
  #longestMs = 0;

  constructor(name: string) {
    this.name = name;
  }

  async call<T>(pending: Promise<T>) {
    const began = performance.now();
    const result = await pending;
    this.#longestMs = Math.max(this.#longestMs, performance.now() - began);
    return result;
  }

  async write(file: fs.FileHandle, data: Buffer, offset: number) {
    const { bytesWritten } = await this.call(file.write(data, 0, data.length, offset));
    if (bytesWritten !== data.length) throw new Error(`wrote ${bytesWritten} of ${data.length} bytes`);
    await this.call(file.sync());
  }

  async check(path: string, wanted: Buffer) {
    const found = await this.call(fs.readFile(path));
    if (found.equals(wanted)) return;
    const at = wanted.findIndex((byte, i) => byte !== found[i]);
    throw new Error(`${path} has ${found.length} bytes for ${wanted.length}, and first differs at ${at}`);
  }

  async repeat(round: (number: number) => Promise<void>) {
    for (let number = 0; !stopping; number++) {
      await round(number);
      console.log(this.name, Math.round(this.#longestMs));
      this.#longestMs = 0;
      await sleep(REST_MS);
    }
  }
}

/** As checkpoints are saved: write, fsync, rename over an older one. */
async function publish(lane: Lane, here: string, there: string) {
  const kept = new Map<string, Buffer>();
  await lane.repeat(async (number) => {
    const [name, data] = [`file-${number % KEPT_FILES}`, randomBytes(someLength())];
    const file = await lane.call(fs.open(join(here, "draft"), "wx"));
    await lane.write(file, data, 0);
    await lane.call(file.close());
    await lane.call(fs.rename(join(here, "draft"), join(here, name)));
    kept.set(name, data);
    await lane.check(join(there, name), data);
  });
  for (const [name, data] of kept) await lane.check(join(there, name), data);
}

/** As a database does: change parts of a file that stays open. */
async function overwrite(lane: Lane, here: string, there: string) {
  const content = randomBytes(OPEN_FILE_BYTES);
  const file = await fs.open(join(here, "open"), "wx");
  await lane.write(file, content, 0);
  await lane.repeat(async () => {
    const data = randomBytes(someLength());
    const offset = randomInt(content.length - data.length);
    await lane.write(file, data, offset);
    data.copy(content, offset);
    await lane.check(join(there, "open"), content);
  });
  await file.close();
  await lane.check(join(there, "open"), content);
}

await Promise.all([
  publish(new Lane("publish"), views[0], views[1]),
  overwrite(new Lane("overwrite"), views[1], views[0]),
]);
