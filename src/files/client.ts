/** The file system by inode number. Names are bytes. It checks no permissions: the mount's kernel does. */
import type { ClusterLink } from "../chain/link.ts";
import type { ByteString } from "../core/bytes.ts";
import { expectFault, isFault } from "../core/errors.ts";
import { type ClusterStatus, clusterSpace, clusterStatus, type Space } from "../protocol/manager.ts";
import type { Changed, Inode, Remover, RenameMode, RequestOf, ResponseOf, Step } from "../protocol/meta.ts";
import * as meta from "../protocol/meta.ts";
import type { Caller } from "../protocol/trees.ts";
import * as xattrs from "../protocol/xattrs.ts";
import { askManager } from "./ask-manager.ts";
import { type FileContext, type FileOptions, makeContext, type PageCache } from "./context.ts";
import { expectFile } from "./file-state.ts";
import { type Access, Handle } from "./handle.ts";
import { Locks } from "./locks.ts";
import { closedClient } from "./meta-client.ts";
import type { OpenFile } from "./open-file.ts";
import { OpenFiles } from "./open-files.ts";
import { Trash } from "./trash.ts";
import { Trees } from "./trees.ts";

export type { FileOptions, PageCache } from "./context.ts";
export type { Access, ContentStamp, Handle } from "./handle.ts";

export interface Place {
  readonly parent: number;
  readonly name: ByteString;
}

export interface Owner {
  readonly uid: number;
  readonly gid: number;
}

export interface Way {
  /** The cached entries that led here. If one has changed, the call fails with `StaleFile`. */
  readonly via?: readonly Step[];
}

export interface NewEntry extends Owner, Way {
  /** The permission bits, with the umask applied. */
  readonly mode: number;
}

export interface OpenOptions extends Access, Way {
  readonly truncate?: boolean;
}

export interface CreateOptions extends OpenOptions, NewEntry {
  readonly exclusive?: boolean;
}

export interface Removal extends Way {
  readonly remover?: Remover;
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
  readonly trees: Trees;
  readonly locks: Locks;
  readonly #context: FileContext;
  readonly #files: OpenFiles;
  readonly #handles = new Set<Handle>();
  #closed: Promise<void> | undefined;

  constructor(link: ClusterLink, options: FileOptions = {}) {
    this.link = link;
    this.#context = makeContext(link, options);
    this.#files = new OpenFiles(this.#context);
    this.trees = new Trees(this.#context.meta);
    this.locks = new Locks(this.#context, this.#files);
  }

  /** Lets the client keep a cache above it right. */
  cacheIn(pages: PageCache): void {
    this.#context.pages = pages;
  }

  async lookup(parent: number, name: ByteString, via?: readonly Step[]): Promise<Inode> {
    return this.#files.present(await this.#context.meta.call(meta.lookup, { parent, name, via }));
  }

  /** Walks a whole path in one request. Only its last name may be missing. */
  async resolve(path: ByteString, followLast: boolean): Promise<Resolved> {
    const found = await this.#context.meta.call(meta.resolve, { path, followLast });
    return found.inode ? { ...found, inode: await this.#files.present(found.inode) } : found;
  }

  async getattr(inode: number): Promise<Inode> {
    return this.#files.present(await this.#context.meta.call(meta.getattr, { inode }));
  }

  /** Fails with `StaleFile` unless the cached entries that led to an inode still stand. */
  async checkPath(inode: number, via: readonly Step[]): Promise<void> {
    if (via.length > 0) await this.#context.meta.call(meta.open, { inode, via });
  }

  async setattr(inode: number, changes: AttributeChanges): Promise<Inode> {
    // The time of an earlier write must not land on top of this one. A failed write is for its handles to report.
    if (changes.mtime) await this.#files.get(inode)?.writer?.flush().catch(expectFault);
    return this.#files.present(await this.#context.meta.mutate(meta.setattr, { ...changes, inode }));
  }

  /** Takes effect after this client's earlier writes. The file need not be open. */
  truncate(inode: number, length: number): Promise<Inode> {
    return this.#files.using(inode, (file) => this.#truncate(file, length));
  }

  /** Opens a regular file. It then shows all that any client closed or synced before. */
  open(inode: number, options: OpenOptions = {}): Promise<Handle> {
    const { meta: service, session } = this.#context;
    const { via = [], write, truncate = false } = options;
    return this.#files.using(inode, async (file) => {
      if (!write) return this.#newHandle(file, await service.call(meta.open, { inode, via }), undefined, options);
      await file.awaitWriter();
      // This client's earlier writes must land before a truncate does.
      let cutNow = truncate && file.writer === undefined;
      // A holder whose lock has expired must fail before it truncates, not after.
      if (cutNow) await this.locks.verify(inode);
      const send = (handle: number) =>
        service.callOnce(
          meta.open,
          (id) => ({ inode, via, write: { id, handle, truncate: cutNow, quiet: [] } }),
          inode,
        );
      const [handle, opened] = await session.acquire(send).catch((error) => {
        if (!isFault(error, "Appending")) throw error;
        cutNow = false;
        return session.acquire(send);
      });
      return this.#newHandle(file, opened, handle, { ...options, truncate: truncate && !cutNow });
    });
  }

  /** Makes a file and opens it. Unless `exclusive`, opens one that is there, as `meta.create` describes. */
  async create(parent: number, name: ByteString, options: CreateOptions): Promise<Created> {
    const { meta: service, session } = this.#context;
    const { mode, uid, gid, via = [], exclusive = false } = options;
    // A truncate must wait until it is known which file this is: this client may have writes to it under way.
    const send = (handle?: number) =>
      service.mutate(meta.create, { parent, name, mode, uid, gid, via, exclusive, truncate: false, handle });
    const [writeHandle, reply] = options.write ? await session.acquire(send) : [undefined, await send()];
    const truncate = options.truncate && !reply.created;
    const handle = await this.#files.using(reply.inode.id, (file) =>
      this.#newHandle(file, reply.inode, writeHandle, { ...options, truncate }),
    );
    return { handle, inode: handle.inode, parent: reply.parent, created: reply.created };
  }

  mkdir(parent: number, name: ByteString, { mode, uid, gid, via = [] }: NewEntry): Promise<Changed> {
    return this.#context.meta.mutate(meta.mkdir, { parent, name, mode, uid, gid, via });
  }

  mknod(parent: number, name: ByteString, entry: NodeEntry): Promise<Changed> {
    return this.#context.meta.mutate(meta.mknod, { ...entry, parent, name, via: entry.via ?? [] });
  }

  symlink(parent: number, name: ByteString, target: ByteString, { uid, gid, via = [] }: Owner & Way): Promise<Changed> {
    return this.#context.meta.mutate(meta.symlink, { parent, name, target, uid, gid, via });
  }

  readlink(inode: number): Promise<ByteString> {
    return this.#context.meta.call(meta.readlink, { inode });
  }

  async hardLink(inode: number, parent: number, name: ByteString, via: readonly Step[] = []): Promise<Changed> {
    const linked = await this.#context.meta.mutate(meta.link, { inode, parent, name, via });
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
  async unlink(parent: number, name: ByteString, { remover, via = [] }: Removal = {}): Promise<Changed> {
    const removed = await this.#files.holding(
      (hold) => this.#context.meta.mutate(meta.unlink, { parent, name, hold, remover, via }),
      (reply) => (reply.held ? reply.inode : undefined),
    );
    return { parent: removed.parent, inode: await this.#files.present(removed.inode) };
  }

  rmdir(parent: number, name: ByteString, { remover, via = [] }: Removal = {}): Promise<Changed> {
    return this.#context.meta.mutate(meta.rmdir, { parent, name, remover, via });
  }

  async rename(
    from: Place,
    to: Place,
    mode: RenameMode = "replace",
    { remover, via = [] }: Removal = {},
  ): Promise<Renamed> {
    const { inode, displaced, fromParent, toParent } = await this.#files.holding(
      (hold) => this.#context.meta.mutate(meta.rename, { from, to, mode, hold, remover, via }),
      (reply) => (reply.held ? reply.displaced : undefined),
    );
    return {
      inode: await this.#files.present(inode),
      displaced: displaced && (await this.#files.present(displaced)),
      fromParent,
      toParent,
    };
  }

  /** What `caller` may restore of all that was deleted below the directory `scope`. */
  trash(scope: number, caller: Caller): Trash {
    return new Trash(this.#context.meta, this.link.host.clock, scope, caller);
  }

  getXattr(inode: number, name: ByteString): Promise<Buffer> {
    return this.#context.meta.call(xattrs.getXattr, { inode, name });
  }

  listXattrs(inode: number): Promise<readonly ByteString[]> {
    return this.#context.meta.call(xattrs.listXattrs, { inode });
  }

  /** Without a value, removes it. */
  async setXattr(inode: number, name: ByteString, value?: Buffer, mode: xattrs.XattrMode = "any"): Promise<Inode> {
    return this.#files.present(await this.#context.meta.mutate(xattrs.setXattr, { inode, name, value, mode }));
  }

  statfs(): Promise<Space> {
    return askManager(this.link, clusterSpace, undefined);
  }

  status(): Promise<ClusterStatus> {
    return askManager(this.link, clusterStatus, undefined);
  }

  /** Closes every handle, then fails with the first fault among them, if any. The link stays open. */
  close(): Promise<void> {
    this.#closed ??= this.#close();
    return this.#closed;
  }

  async #close(): Promise<void> {
    const closes = await Promise.allSettled(Array.from(this.#handles, (handle) => handle.close()));
    await this.#context.session.close();
    this.#context.meta.close();
    for (const close of closes) if (close.status === "rejected") throw close.reason;
  }

  /** Only a writer can wait for the append lease. */
  async #truncate(file: OpenFile, length: number): Promise<Inode> {
    try {
      return await file.truncate(length);
    } catch (error) {
      if (!isFault(error, "Appending")) throw error;
    }
    const handle = await this.open(file.id, { write: true });
    return handle.truncate(length).finally(() => handle.close());
  }

  /** `writeHandle` is the session's handle, if `reply` made one. */
  async #newHandle(
    file: OpenFile,
    reply: Inode,
    writeHandle: number | undefined,
    options: OpenOptions,
  ): Promise<Handle> {
    const inode = expectFile(reply);
    const stamp = file.stamp(inode, writeHandle === undefined ? 0 : 1);
    try {
      await file.absorb(inode);
      await file.awaitRouting();
      if (writeHandle !== undefined) await this.locks.verify(inode.id);
    } catch (error) {
      if (writeHandle !== undefined) this.#context.session.release(writeHandle);
      throw error;
    }
    const writer = writeHandle === undefined ? undefined : await file.joinWriter(writeHandle, inode);
    const onClosed = (): void => {
      this.#handles.delete(handle);
      this.#files.leave(file);
    };
    const unlock = () => this.locks.leave(handle);
    const handle: Handle = new Handle({ file, writer, append: options.append === true, stamp, unlock, onClosed });
    file.users++;
    this.#handles.add(handle);
    try {
      if (this.#closed) throw closedClient();
      if (options.truncate) await file.truncate(0);
      return handle;
    } catch (error) {
      await handle.close().catch(expectFault);
      throw error;
    }
  }
}
