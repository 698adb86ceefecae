/** Copies trees. One walk feeds a bounded number of files in flight, so memory does not grow with the tree. */
import { randomBytes } from "node:crypto";
import { expectFault, Fault, isFault } from "../core/errors.ts";
import { pump } from "./pump.ts";
import { absent, isHopeless } from "./remote.ts";
import { childPath, type Facts, type Store, type StoredFile } from "./store.ts";

const FILES_IN_FLIGHT = 32;
const OWNER_ACCESS = 0o700;
/** Not setuid or setgid: the copy has another owner. */
const KEPT_FILE_BITS = 0o1777;
const KEPT_DIRECTORY_BITS = 0o7777;

export interface Place {
  readonly store: Store;
  readonly path: Buffer;
}

function child({ store, path }: Place, name: Buffer | string): Place {
  return { store, path: childPath(path, name) };
}

export function sibling({ store, path }: Place, name: Buffer | string): Place {
  return { store, path: Buffer.concat([path.subarray(0, path.lastIndexOf("/") + 1), Buffer.from(name)]) };
}

export class Copier {
  readonly done = { files: 0, bytes: 0 };
  readonly #report: (fault: Fault) => void;
  readonly #inFlight = new Set<Promise<void>>();
  /** Directories whose own mode would have kept their files out. Children come before parents. */
  readonly #lateModes: { to: Place; mode: number }[] = [];
  #wakeWalk = () => {};
  #abandoned: Fault | undefined;

  /** `report` hears of each file that could not be copied. The others still are. */
  constructor(report: (fault: Fault) => void) {
    this.#report = report;
  }

  /** Starts on `from`, whatever its type. `finish` waits for the files that are then still in flight. */
  async add(from: Place, facts: Facts, to: Place): Promise<void> {
    if (facts.isDirectory()) return this.#guarded(() => this.#directory(from, facts, to));
    while (this.#inFlight.size >= FILES_IN_FLIGHT) {
      await new Promise<void>((resolve) => {
        this.#wakeWalk = resolve;
      });
    }
    const task = this.#guarded(() => this.#leaf(from, facts, to)).then(() => {
      this.#inFlight.delete(task);
      this.#wakeWalk();
    });
    this.#inFlight.add(task);
  }

  /** Copies the bytes of `from`. What is at `to` is replaced only once they are all there. */
  async file(from: Place, to: Place, mode: number): Promise<void> {
    const source = await from.store.open(from.path, "r");
    try {
      await this.#replacing(to, async ({ store, path }) => {
        const sink = await store.open(path, "wx", mode & KEPT_FILE_BITS);
        await this.#fill(source, sink).catch((error) => discard({ store, path }, error));
      });
    } finally {
      await source.close();
    }
  }

  /** Copies the bytes of `from` into a device or a pipe. */
  async stream(from: Place, to: Place): Promise<void> {
    const source = await from.store.open(from.path, "r");
    try {
      await this.#fill(source, await to.store.open(to.path, "w"));
    } finally {
      await source.close();
    }
  }

  /** Ends the copy soon, and removes the files that are half written. `finish` then throws `fault`. */
  abandon(fault: Fault): void {
    this.#abandoned ??= fault;
  }

  async finish(): Promise<void> {
    await Promise.all(this.#inFlight);
    for (const { to, mode } of this.#lateModes.splice(0)) await this.#guarded(() => to.store.chmod(to.path, mode));
    if (this.#abandoned !== undefined) throw this.#abandoned;
  }

  async #guarded(work: () => Promise<void>): Promise<void> {
    try {
      if (this.#abandoned === undefined) await work();
    } catch (error) {
      if (isHopeless(error)) this.abandon(expectFault(error));
      else this.#report(expectFault(error));
    }
  }

  async #directory(from: Place, facts: Facts, to: Place): Promise<void> {
    const mode = facts.mode & KEPT_DIRECTORY_BITS;
    let isNew = true;
    try {
      await to.store.mkdir(to.path, { mode: mode | OWNER_ACCESS });
    } catch (error) {
      // Not through a symbolic link, which could lead out of the destination.
      if (!isFault(error, "Exists") || !(await to.store.lstat(to.path)).isDirectory()) throw error;
      isNew = false;
    }
    for await (const entry of from.store.readdir(from.path)) {
      if (this.#abandoned !== undefined) return;
      await this.add(child(from, entry.nameBytes), entry, child(to, entry.nameBytes));
    }
    if (isNew && (mode | OWNER_ACCESS) !== mode) this.#lateModes.push({ to, mode });
  }

  async #leaf(from: Place, facts: Facts, to: Place): Promise<void> {
    if (facts.isFile()) return this.file(from, to, facts.mode);
    if (!facts.isSymbolicLink()) {
      throw new Fault("Unsupported", `skipped ${from.path}: only files, directories and symbolic links are copied`);
    }
    const target = await from.store.readlink(from.path, "buffer");
    await this.#replacing(to, ({ store, path }) => store.symlink(target, path));
    this.done.files++;
  }

  /** `make` must fail with `Exists` if its place is taken. It then runs again on a draft, which is renamed. */
  async #replacing(to: Place, make: (place: Place) => Promise<void>): Promise<void> {
    try {
      return await make(to);
    } catch (error) {
      if (!isFault(error, "Exists")) throw error;
    }
    if ((await to.store.lstat(to.path).catch(absent))?.isDirectory()) {
      throw new Fault("IsDirectory", `cannot replace the directory ${to.path} with a file; remove it first`);
    }
    const draft = sibling(to, `.catena-${randomBytes(8).toString("hex")}`);
    await make(draft);
    await to.store.rename(draft.path, to.path).catch((error) => discard(draft, error));
  }

  async #fill(source: StoredFile, sink: StoredFile): Promise<void> {
    await pump(source, async (bytes) => {
      if (this.#abandoned !== undefined) throw this.#abandoned;
      await sink.write(bytes);
      this.done.bytes += bytes.length;
    }).finally(() => sink.close());
    this.done.files++;
  }
}

/** Removes what a failure left half made, if it can, and passes the failure on. */
async function discard({ store, path }: Place, error: unknown): Promise<never> {
  await store.rm(path).catch(expectFault);
  throw error;
}
