/** What programs do with trees: race to reshape a shared one, and delete one of their own and want it back. */
import assert from "node:assert/strict";
import { expectFault } from "../../src/core/errors.ts";
import { ROOT_INODE } from "../../src/protocol/meta.ts";
import { ROOT_CALLER } from "../../src/protocol/trees.ts";
import { fillCells } from "./cells.ts";
import type { SimClient } from "./cluster.ts";
import { excuse } from "./file-load.ts";
import type { History } from "./history.ts";
import type { World } from "./world.ts";

const CELL_BYTES = 1000;
const OUTLASTS_A_SEED_MS = 3_600_000;
/** What a call on the shared tree may meet, since others change it too. */
const RACED = new Set([
  "CrossesQuota",
  "Exists",
  "Invalid",
  "IsDirectory",
  "NotDirectory",
  "NotEmpty",
  "NotFound",
  "NotPermitted",
  "QuotaExceeded",
  "StaleFile",
]);

export class TreeLoad {
  readonly #world: World;
  readonly #history: History;
  #stamp = 0;

  constructor(world: World, history: History) {
    this.#world = world;
    this.#history = history;
  }

  async step(user: SimClient): Promise<void> {
    if (this.#world.random.chance(0.1)) await this.#regret(user).catch(excuse);
    else await this.#reshape(user).catch((error) => RACED.has(expectFault(error).code) || excuse(error));
    this.#history.operations++;
  }

  /** Once every name is removed. */
  async emptyTrash({ client }: SimClient): Promise<void> {
    await client.trash(ROOT_INODE, ROOT_CALLER).empty("");
  }

  async #reshape({ files, client }: SimClient): Promise<unknown> {
    const { random } = this.#world;
    const path = () => ["tree", ...Array.from({ length: 1 + random.below(2) }, () => random.pick([..."ab"]))].join("/");
    const trash = client.trash(ROOT_INODE, ROOT_CALLER);
    const make = () => files.mkdir(path(), { recursive: true });
    const write = () => files.writeFile(path(), fillCells(++this.#stamp, random.below(8), CELL_BYTES));
    const quota = { bytes: random.pick([4 * CELL_BYTES, undefined]) };
    return random.pick([
      make,
      make,
      write,
      write,
      () => files.rename(path(), path()),
      () => files.link(path(), path()),
      () => files.rm(path(), { recursive: true }),
      () => trash.restore(path()),
      async () => client.setattr((await files.stat(path())).ino, { quota }),
    ])();
  }

  async #regret({ files, client }: SimClient): Promise<void> {
    const { random, metrics } = this.#world;
    const stamp = ++this.#stamp;
    const top = `regretted-${stamp}`;
    const data = fillCells(stamp, 1 + random.below(8), CELL_BYTES);
    await files.mkdir(`${top}/deep`, { recursive: true });
    await client.setattr((await files.stat(top)).ino, { trash: { ms: OUTLASTS_A_SEED_MS } });
    await files.writeFile(`${top}/deep/f`, data, { flag: "wx" });
    await files.link(`${top}/deep/f`, `${top}/g`);
    await files.rm(top, { recursive: true });
    await this.#world.sleep(random.pick([0, 1200]));
    try {
      await client.trash(ROOT_INODE, ROOT_CALLER).restore(top);
      for (const name of ["deep/f", "g"]) assert(data.equals(await files.readFile(`${top}/${name}`)), `${top} differs`);
    } catch (error) {
      if (!(metrics.counts.has("meta_trash_gave_way") && expectFault(error).code === "NotFound")) throw error;
    }
  }
}
