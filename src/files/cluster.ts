/** The public library: the file system by path. Like the file client, it runs unchanged in the simulator. */
import { asBuffer, type ByteString, decodeUtf8, fromByteString, GiB } from "../core/bytes.ts";
import { Fault, isFault, must } from "../core/errors.ts";
import type { ClusterStatus, Space } from "../protocol/manager.ts";
import { MAX_LIST_LENGTH } from "../protocol/meta.ts";
import { ROOT_CALLER } from "../protocol/trees.ts";
import { MAX_XATTR_VALUE_LENGTH, XATTR_MODES, type XattrMode } from "../protocol/xattrs.ts";
import {
  checkInteger,
  checkMode,
  checkOptions,
  checkTime,
  dataBytes,
  invalid,
  type OpenFlags,
  type Path,
  parseFlags,
  pathBytes,
} from "./arguments.ts";
import type { AttributeChanges, FileClient, Handle, NewEntry, Owner } from "./client.ts";
import { FileHandle } from "./file-handle.ts";
import { naming } from "./path-fault.ts";
import { Paths } from "./paths.ts";
import { Entry, Stats } from "./stats.ts";
import { type Site, Steward } from "./steward.ts";
import { checkXattrName } from "./xattr-names.ts";

const FILE_MODE = 0o666;
const DIRECTORY_MODE = 0o777;
const MAX_WHOLE_FILE = 2 * GiB;

/** Who new files belong to, and which permission bits they do not get. */
export interface User extends Owner {
  readonly umask: number;
}

/** A connection to a cluster. Every call on a path fails with a `PathFault`. */
export class Cluster extends Steward implements AsyncDisposable {
  readonly #client: FileClient;
  readonly #paths: Paths;
  readonly #user: User;
  readonly #disconnect: () => void;
  #closed: Promise<void> | undefined;

  /** `disconnect` runs once `close` has closed the client. */
  constructor(client: FileClient, user: User, disconnect: () => void) {
    const paths = new Paths(client);
    super(siteOf(client, paths));
    this.#client = client;
    this.#paths = paths;
    this.#user = user;
    this.#disconnect = disconnect;
  }

  open(path: Path, flags: OpenFlags = "r", mode = FILE_MODE): Promise<FileHandle> {
    return naming("open", [path], async () => new FileHandle(this.#client, await this.#open(path, flags, mode), path));
  }

  /** For files of up to 2 GiB. */
  readFile(path: Path): Promise<Buffer>;
  readFile(path: Path, encoding: BufferEncoding): Promise<string>;
  readFile(path: Path, encoding?: BufferEncoding): Promise<Buffer | string> {
    return naming("read", [path], async () => {
      checkEncoding(encoding);
      const handle = await this.#open(path, "r", FILE_MODE);
      try {
        const { length } = handle.inode;
        if (length > MAX_WHOLE_FILE) throw new Fault("FileTooLarge", "it is over 2 GiB; open it and read it in parts");
        const buffer = Buffer.alloc(length);
        const data = buffer.subarray(0, await handle.read(0, buffer));
        return encoding === undefined ? data : data.toString(encoding);
      } finally {
        await handle.close();
      }
    });
  }

  /** Resolves once the data is durable. `flag` is "w" by default; "a" appends, and "wx" refuses to replace. */
  writeFile(
    path: Path,
    data: string | ArrayBufferView,
    options: { flag?: OpenFlags; mode?: number } = {},
  ): Promise<void> {
    return naming("write", [path], async () => {
      const { flag = "w", mode = FILE_MODE } = checkOptions(options, "flag", "mode");
      const bytes = dataBytes(data);
      const handle = await this.#open(path, flag, mode);
      try {
        await handle.write(0, bytes);
      } finally {
        await handle.close();
      }
    });
  }

  stat(path: Path): Promise<Stats> {
    return naming("stat", [path], async () => new Stats(await this.#paths.inode(pathBytes(path), true)));
  }

  /** As `stat`, but tells of a symlink itself. */
  lstat(path: Path): Promise<Stats> {
    return naming("stat", [path], async () => new Stats(await this.#paths.inode(pathBytes(path), false)));
  }

  /** Yields the entries in byte order, a page at a time, so a directory of any size takes little memory. */
  async *readdir(path: Path): AsyncGenerator<Entry, void> {
    const { id } = await naming("list", [path], () => this.#paths.inode(pathBytes(path), true));
    const directory = pathBytes(path);
    for (let after = "", more = true; more;) {
      const page = await naming("list", [path], () => this.#client.readdir(id, after, MAX_LIST_LENGTH, true));
      for (const { name, inode } of page.entries) {
        after = name;
        yield new Entry(directory, name, must(inode));
      }
      more = page.more;
    }
  }

  /** With `recursive`, also makes missing parents, and accepts a directory that is already there. */
  mkdir(path: Path, options: { recursive?: boolean; mode?: number } = {}): Promise<void> {
    return naming("make the directory", [path], async () => {
      const { recursive, mode = DIRECTORY_MODE } = checkOptions(options, "recursive", "mode");
      const entry = this.#newEntry(mode);
      if (recursive) return this.#paths.makeDirectories(pathBytes(path), entry);
      const { parent, name } = await this.#paths.vacancy(pathBytes(path), "directory");
      await this.#client.mkdir(parent, name, entry);
    });
  }

  /** Atomic. Replaces a file or an empty directory at `to`, unless `replace` is false. */
  rename(from: Path, to: Path, options: { replace?: boolean } = {}): Promise<void> {
    return naming("rename", [from, to], async () => {
      const { replace = true } = checkOptions(options, "replace");
      const [source, target] = await this.#paths.move(pathBytes(from), pathBytes(to));
      await this.#client.rename(source, target, replace ? "replace" : "noreplace");
    });
  }

  /** Removes a file or a symlink; with `recursive`, a directory and all in it. `force` accepts a missing path. */
  rm(path: Path, options: { recursive?: boolean; force?: boolean } = {}): Promise<void> {
    return naming("remove", [path], async () => {
      const { recursive, force } = checkOptions(options, "recursive", "force");
      try {
        const { parent, name, inode } = await this.#paths.entry(pathBytes(path));
        if (inode.type !== "directory") await this.#client.unlink(parent, name);
        else if (recursive) await this.#client.trees.remove({ parent, name }, ROOT_CALLER);
        else throw new Fault("IsDirectory", "it is a directory; remove it recursively");
      } catch (error) {
        if (!(force && isFault(error, "NotFound"))) throw error;
      }
    });
  }

  /** Removes an empty directory. */
  rmdir(path: Path): Promise<void> {
    return naming("remove", [path], async () => {
      const { parent, name } = await this.#paths.entry(pathBytes(path));
      await this.#client.rmdir(parent, name);
    });
  }

  /** Gives the file at `existing` a second name. */
  link(existing: Path, path: Path): Promise<void> {
    return naming("link", [existing, path], async () => {
      const { id } = await this.#paths.inode(pathBytes(existing), false);
      const { parent, name } = await this.#paths.vacancy(pathBytes(path), "file");
      await this.#client.hardLink(id, parent, name);
    });
  }

  /** The library follows a `target` that starts with a slash from the cluster's root; a mount, from the machine's. */
  symlink(target: Path, path: Path): Promise<void> {
    return naming("make the symlink", [path], async () => {
      const bytes = pathBytes(target, "the target");
      const { parent, name } = await this.#paths.vacancy(pathBytes(path), "symlink");
      await this.#client.symlink(parent, name, bytes, this.#user);
    });
  }

  readlink(path: Path): Promise<string>;
  readlink(path: Path, encoding: "buffer"): Promise<Buffer>;
  readlink(path: Path, encoding?: "buffer"): Promise<string | Buffer> {
    return naming("read the symlink", [path], async () => {
      const decode = decoderOf(encoding);
      return decode(await this.#client.readlink((await this.#paths.inode(pathBytes(path), false)).id));
    });
  }

  truncate(path: Path, length = 0): Promise<void> {
    return naming("truncate", [path], async () => {
      checkInteger("the length", length);
      await this.#client.truncate(await this.#id(path), length);
    });
  }

  chmod(path: Path, mode: number): Promise<void> {
    return naming("set the mode of", [path], () => this.#change(path, { mode: checkMode(mode) }));
  }

  /** A number is seconds since 1970. */
  utimes(path: Path, atime: Date | number, mtime: Date | number): Promise<void> {
    return naming("set the times of", [path], () =>
      this.#change(path, { atime: checkTime("atime", atime), mtime: checkTime("mtime", mtime) }),
    );
  }

  /** A name starts with "user.", "trusted." or "security.". A missing one is `NoAttribute`. */
  getXattr(path: Path, name: Path): Promise<Buffer> {
    return naming("read an attribute of", [path], async () => this.#client.getXattr(await this.#id(path), xattr(name)));
  }

  listXattrs(path: Path): Promise<string[]>;
  listXattrs(path: Path, encoding: "buffer"): Promise<Buffer[]>;
  listXattrs(path: Path, encoding?: "buffer"): Promise<(string | Buffer)[]> {
    return naming("list the attributes of", [path], async () => {
      const decode = decoderOf(encoding);
      return (await this.#client.listXattrs(await this.#id(path))).map(decode);
    });
  }

  /** The mode "create" refuses to replace, and "replace" to create. */
  setXattr(path: Path, name: Path, value: string | ArrayBufferView, options: { mode?: XattrMode } = {}): Promise<void> {
    return naming("set an attribute of", [path], async () => {
      const { mode = "any" } = checkOptions(options, "mode");
      if (!XATTR_MODES.includes(mode)) throw invalid("the mode", XATTR_MODES.join(" or "), mode);
      const bytes = asBuffer(dataBytes(value));
      if (bytes.length > MAX_XATTR_VALUE_LENGTH) {
        throw new Fault("TooLarge", `the value is over ${MAX_XATTR_VALUE_LENGTH} bytes long`);
      }
      await this.#client.setXattr(await this.#id(path), xattr(name), bytes, mode);
    });
  }

  removeXattr(path: Path, name: Path): Promise<void> {
    return naming("remove an attribute of", [path], async () => {
      await this.#client.setXattr(await this.#id(path), xattr(name));
    });
  }

  /** In bytes of file data, that is, after replication. */
  statfs(): Promise<Space> {
    return this.#client.statfs();
  }

  status(): Promise<ClusterStatus> {
    return this.#client.status();
  }

  /** Closes the files that are still open, then the connections, so that the process can exit. */
  close(): Promise<void> {
    this.#closed ??= this.#client.close().finally(this.#disconnect);
    return this.#closed;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  #open(path: Path, flags: OpenFlags, mode: number): Promise<Handle> {
    const { create, ...access } = parseFlags(flags);
    if (!create) return this.#paths.open(pathBytes(path), access);
    return this.#paths.create(pathBytes(path), { ...access, ...this.#newEntry(mode) });
  }

  #newEntry(mode: number): NewEntry {
    const { uid, gid, umask } = this.#user;
    return { uid, gid, mode: checkMode(mode) & ~umask };
  }

  async #change(path: Path, changes: AttributeChanges): Promise<void> {
    await this.#client.setattr(await this.#id(path), changes);
  }

  async #id(path: Path): Promise<number> {
    return (await this.#paths.inode(pathBytes(path), true)).id;
  }
}

/** The library has root's rights. */
function siteOf(client: FileClient, paths: Paths): Site {
  return {
    async run(path, errand, request) {
      const { id } = await paths.inode(path, true);
      return errand.perform({ client, inode: id, caller: ROOT_CALLER, maySetQuotas: true, onChanged() {} }, request);
    },
    locate: async (path) => ({ top: "/", way: await paths.direct(path) }),
  };
}

function xattr(name: Path): ByteString {
  if (name === "") throw new Fault("OutOfRange", "the attribute's name is empty");
  return checkXattrName(pathBytes(name, "the attribute's name"));
}

function decoderOf(encoding: "buffer" | undefined): (bytes: ByteString) => string | Buffer {
  if (encoding !== undefined && encoding !== "buffer") throw invalid("the encoding", '"buffer" or absent', encoding);
  return encoding === "buffer" ? fromByteString : decodeUtf8;
}

function checkEncoding(encoding: BufferEncoding | undefined): void {
  if (encoding !== undefined && !Buffer.isEncoding(encoding)) throw invalid("the encoding", 'such as "utf8"', encoding);
}
