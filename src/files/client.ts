/** The file system by inode number. Names are bytes. It checks no permissions: the mount's kernel does. */
import type { ClusterLink } from "../chain/link.ts";
import type { ByteString } from "../core/bytes.ts";
import { expectFault, Fault } from "../core/errors.ts";
import { type ClusterStatus, clusterSpace, clusterStatus, type Space } from "../protocol/manager.ts";
import type { Changed, Hold, Inode, RenameMode, RequestOf, ResponseOf, Step } from "../protocol/meta.ts";
import * as meta from "../protocol/meta.ts";
import { type FileContext, type FileOptions, makeContext } from "./context.ts";
import { type Access, Handle } from "./handle.ts";
import type { OpenFile } from "./open-file.ts";
import { OpenFiles } from "./open-files.ts";

export type { FileOptions } from "./context.ts";
export type { Access, Handle } from "./handle.ts";

export interface Place {
  readonly parent: number;
  readonly name: ByteString;
}

export interface Owner {
  readonly uid: number;
  readonly gid: number;
}

export interface NewEntry extends Owner {
  /** The permission bits, with the umask applied. */
  readonly mode: number;
}

export interface OpenOptions extends Access {
  readonly truncate?: boolean;
  /** The cached entries that led here. If one has changed, the call fails with `StaleFile`. */
  readonly via?: readonly Step[];
}

export interface CreateOptions extends OpenOptions, NewEntry {
  readonly exclusive?: boolean;
}

export interface Created extends Changed {
  readonly handle: Handle;
  /** False if the file was already there. */
  readonly created: boolean;
}

export type AttributeChanges = Omit<RequestOf<typeof meta.setattr>, "id" | "inode">;
export type NodeEntry = NewEntry & Pick<RequestOf<typeof meta.mknod>, "type" | "rdev">;
export type Resolved = ResponseOf<typeof meta.resolve>;
export type DirectoryPage = ResponseOf<typeof meta.readdir>;
export type Renamed = Omit<ResponseOf<typeof meta.rename>, "held">;

/** Every `Inode` that it returns has the length and mtime of this client's own writes, flushed or not. */
export class FileClient {
  readonly link: ClusterLink;
  readonly #context: FileContext;
  readonly #files: OpenFiles;
  readonly #handles = new Set<Handle>();
  #closed: Promise<void> | undefined;

  constructor(link: ClusterLink, options: FileOptions = {}) {
    this.link = link;
    this.#context = makeContext(link, options);
    this.#files = new OpenFiles(this.#context);
  }

  async lookup(parent: number, name: ByteString): Promise<Inode> {
    return this.#files.present(await this.#context.meta.call(meta.lookup, { parent, name }));
  }

  /** Walks a whole path in one request. Only its last name may be missing. */
  async resolve(path: ByteString, followLast: boolean): Promise<Resolved> {
    const found = await this.#context.meta.call(meta.resolve, { path, followLast });
    return found.inode ? { ...found, inode: await this.#files.present(found.inode) } : found;
  }

  async getattr(inode: number): Promise<Inode> {
    return this.#files.present(await this.#context.meta.call(meta.getattr, { inode }));
  }

  async setattr(inode: number, changes: AttributeChanges): Promise<Inode> {
    // The time of an earlier write must not land on top of this one. A failed write is for its handles to report.
    if (changes.mtime) await this.#files.get(inode)?.writer?.flush().catch(expectFault);
    return this.#files.present(await this.#context.meta.mutate(meta.setattr, { ...changes, inode }));
  }

  /** Takes effect after this client's earlier writes. The file need not be open. */
  truncate(inode: number, length: number): Promise<Inode> {
    return this.#files.using(inode, (file) => file.truncate(length));
  }

  /** Opens a regular file. */
  open(inode: number, options: OpenOptions = {}): Promise<Handle> {
    return this.#files.using(inode, async (file) => {
      const via = options.via ?? [];
      if (options.write && !file.writer) {
        await file.writersGone();
        const truncate = options.truncate === true;
        const [handle, opened] = await this.#context.session.acquire((handle) =>
          this.#context.meta.mutate(meta.open, { inode, via, handle, truncate }),
        );
        return this.#newHandle(file, opened, options, handle, false);
      }
      return this.#newHandle(file, await this.#context.meta.call(meta.open, { inode, via }), options, undefined, true);
    });
  }

  /** Makes a file and opens it. Unless `exclusive`, opens one that is there, as `meta.create` describes. */
  async create(parent: number, name: ByteString, options: CreateOptions): Promise<Created> {
    throw new Fault("Invalid", `${parent}${name}${options}`);
  }

  mkdir(parent: number, name: ByteString, { mode, uid, gid }: NewEntry): Promise<Changed> {
    return this.#context.meta.mutate(meta.mkdir, { parent, name, mode, uid, gid });
  }

  mknod(parent: number, name: ByteString, entry: NodeEntry): Promise<Changed> {
    return this.#context.meta.mutate(meta.mknod, { ...entry, parent, name });
  }

  symlink(parent: number, name: ByteString, target: ByteString, { uid, gid }: Owner): Promise<Changed> {
    return this.#context.meta.mutate(meta.symlink, { parent, name, target, uid, gid });
  }

  readlink(inode: number): Promise<ByteString> {
    return this.#context.meta.call(meta.readlink, { inode });
  }

  async hardLink(inode: number, parent: number, name: ByteString): Promise<Changed> {
    const linked = await this.#context.meta.mutate(meta.link, { inode, parent, name });
    return { parent: linked.parent, inode: await this.#files.present(linked.inode) };
  }

  /** The first `limit` names after `after` ("" at first), in byte order, without "." and "..". */
  async readdir(inode: number, after: ByteString, limit: number, attributes: boolean): Promise<DirectoryPage> {
    const page = await this.#context.meta.call(meta.readdir, { inode, after, limit, attributes });
    if (!attributes) return page;
    const entries = [];
    for (const entry of page.entries) {
      entries.push({ ...entry, inode: entry.inode && (await this.#files.present(entry.inode)) });
    }
    return { ...page, entries };
  }

  /** A file that is open on this client stays usable until it is closed. */
  async unlink(parent: number, name: ByteString): Promise<Changed> {
    const removed = await this.#files.holding(
      (hold) => this.#context.meta.mutate(meta.unlink, { parent, name, hold }),
      (reply) => (reply.held ? reply.inode : undefined),
    );
    return { parent: removed.parent, inode: await this.#files.present(removed.inode) };
  }

  rmdir(parent: number, name: ByteString): Promise<Changed> {
    return this.#context.meta.mutate(meta.rmdir, { parent, name });
  }

  async rename(from: Place, to: Place, mode: RenameMode = "replace"): Promise<Renamed> {
    const { inode, displaced, fromParent, toParent } = await this.#files.holding(
      (hold: Hold | undefined) => this.#context.meta.mutate(meta.rename, { from, to, mode, hold }),
      (reply) => (reply.held ? reply.displaced : undefined),
    );
    return {
      inode: await this.#files.present(inode),
      displaced: displaced && (await this.#files.present(displaced)),
      fromParent,
      toParent,
    };
  }

  statfs(): Promise<Space> {
    return this.link.manager.call(clusterSpace, undefined);
  }

  status(): Promise<ClusterStatus> {
    return this.link.manager.call(clusterStatus, undefined);
  }

  /** Closes every handle, then fails with the first fault among them, if any. The link stays open. */
  close(): Promise<void> {
    throw new Fault("Invalid", "");
  }
}
