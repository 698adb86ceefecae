import type { ByteString } from "../core/bytes.ts";
import { Fault, isFault, must } from "../core/errors.ts";
import { type Inode, type InodeType, ROOT_INODE, type Step } from "../protocol/meta.ts";
import type { CreateOptions, FileClient, Handle, NewEntry, OpenOptions, Place, Resolved } from "./client.ts";

const DIRECTORIES_KEPT = 1024;
/** How often an open walks its path again because another client changed it meanwhile. */
const MAX_WALKS = 100;

interface Directory {
  readonly parent: number;
  readonly via: readonly Step[];
}

/** Turns paths into inodes and places, by the rules of POSIX. */
export class Paths {
  readonly #client: FileClient;
  /** Where files were lately created, by path. Never stale in effect: the create itself checks `via`. */
  readonly #directories = new Map<ByteString, Directory>();

  constructor(client: FileClient) {
    this.#client = client;
  }

  async inode(path: ByteString, follow: boolean): Promise<Inode> {
    return found(path, await this.#resolve(path, follow || path.endsWith("/")));
  }

  /** The same path without symlinks or "..", as far as it leads to a directory. The rest need not exist. */
  async direct(path: ByteString): Promise<ByteString> {
    const { inode, via } = await this.#resolve(path, true).catch((error): Partial<Resolved> => {
      if (isFault(error, "NotFound") || isFault(error, "NotDirectory") || isFault(error, "SymlinkLoop")) return {};
      throw error;
    });
    if (inode?.type !== "directory") {
      const [directory, name] = split(trimSlashes(path));
      return `${await this.direct(directory || "/")}/${name}`;
    }
    // A directory has one name, and the walk has passed that of each above it.
    const steps = new Map(via?.map((step) => [step.inode, step]));
    let direct = "";
    for (let id = inode.id; id !== ROOT_INODE; id = must(steps.get(id)).parent) {
      direct = `/${must(steps.get(id)).name}${direct}`;
    }
    return direct;
  }

  /** An existing name, to remove or move. */
  async entry(path: ByteString): Promise<Place & { inode: Inode }> {
    const resolved = await this.#resolve(path, false);
    return { ...named(resolved), inode: found(path, resolved) };
  }

  /** Where a new entry of this type is to go. */
  async vacancy(path: ByteString, type: InodeType): Promise<Place> {
    const resolved = await this.#resolve(path, false);
    if (resolved.inode) throw exists();
    checkSlash(path, type);
    return resolved;
  }

  async move(from: ByteString, to: ByteString): Promise<[Place, Place]> {
    const [source, target] = await Promise.allSettled([this.entry(from), this.#resolve(to, false)]);
    if (source.status === "rejected") throw source.reason;
    if (target.status === "rejected") throw target.reason;
    checkSlash(to, source.value.inode.type);
    return [source.value, named(target.value)];
  }

  open(path: ByteString, options: OpenOptions): Promise<Handle> {
    return walkAgainIfStale(async () => {
      const resolved = await this.#resolve(path, true);
      return this.#client.open(found(path, resolved).id, { ...options, via: resolved.via });
    });
  }

  /** Takes one request in a directory that was used lately. */
  async create(path: ByteString, options: CreateOptions): Promise<Handle> {
    const [directoryPath, name] = split(path);
    if (name === "") throw new Fault("IsDirectory", "a path that ends in a slash names a directory");
    const createIn = async ({ parent, via }: Directory, name: ByteString): Promise<Handle> =>
      (await this.#client.create(parent, name, { ...options, via })).handle;

    return walkAgainIfStale(async (first) => {
      const known = first && name !== "." && name !== ".." ? this.#directories.get(directoryPath) : undefined;
      if (known) return createIn(known, name);
      this.#directories.delete(directoryPath);
      let resolved = await this.#resolve(path, false);
      if (resolved.inode === undefined) this.#remember(directoryPath, resolved);
      else if (options.exclusive) throw exists();
      else if (resolved.inode.type === "symlink") resolved = await this.#resolve(path, true);
      if (resolved.inode) return this.#client.open(resolved.inode.id, { ...options, via: resolved.via });
      return createIn(resolved, resolved.name);
    });
  }

  /** Safe beside other clients that make the same directories. */
  async makeDirectories(path: ByteString, entry: NewEntry): Promise<void> {
    const resolved = await this.#resolve(path, false).catch(async (error) => {
      if (!isFault(error, "NotFound")) throw error;
      await this.makeDirectories(split(trimSlashes(path))[0] || "/", entry);
      return this.#resolve(path, false);
    });
    if (resolved.inode?.type === "directory") return;
    try {
      if (resolved.inode) throw exists();
      await this.#client.mkdir(resolved.parent, resolved.name, entry);
    } catch (error) {
      if (!isFault(error, "Exists") || (await this.inode(path, true)).type !== "directory") throw error;
    }
  }

  #resolve(path: ByteString, follow: boolean): Promise<Resolved> {
    return this.#client.resolve(trimSlashes(path), follow);
  }

  #remember(path: ByteString, { parent, via }: Directory): void {
    if (this.#directories.size === DIRECTORIES_KEPT) this.#directories.clear();
    this.#directories.set(path, { parent, via });
  }
}

async function walkAgainIfStale<T>(attempt: (first: boolean) => Promise<T>): Promise<T> {
  for (let walk = 1; ; walk++) {
    try {
      return await attempt(walk === 1);
    } catch (error) {
      if (!isFault(error, "StaleFile") || walk === MAX_WALKS) throw error;
    }
  }
}

function split(path: ByteString): [directory: ByteString, name: ByteString] {
  const at = path.lastIndexOf("/") + 1;
  return [path.slice(0, at), path.slice(at)];
}

function trimSlashes(path: ByteString): ByteString {
  let end = path.length;
  while (end > 1 && path[end - 1] === "/") end--;
  return path.slice(0, end);
}

function checkSlash(path: ByteString, type: InodeType): void {
  if (path.endsWith("/") && type !== "directory") {
    throw new Fault("NotDirectory", "only a directory's path may end in a slash");
  }
}

function found(path: ByteString, { inode }: Resolved): Inode {
  if (inode === undefined) throw new Fault("NotFound", "no such file or directory");
  checkSlash(path, inode.type);
  return inode;
}

function named({ parent, name }: Resolved): Place {
  if (name === "") throw new Fault("Invalid", 'the root, "." and ".." cannot be removed or renamed');
  return { parent, name };
}

function exists(): Fault {
  return new Fault("Exists", "it already exists");
}
