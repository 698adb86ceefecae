/** Open files: what an open makes of the kernel's caches, and reads and writes. */
import { constants } from "node:fs";
import { expectFault, Fault, isFault } from "../core/errors.ts";
import type { Handle } from "../files/client.ts";
import type { Inode } from "../protocol/meta.ts";
import { KERNEL_PAGE_BYTES } from "../sys/libc.ts";
import { FOPEN } from "./abi.ts";
import { checkFileSize, dropCapability, dropPrivileges, modeWithoutPrivileges, replyAttributes } from "./attributes.ts";
import { CACHE_MS, type Context, noteChanged, noteEntry } from "./context.ts";
import { FailedReads } from "./failed-reads.ts";
import { stalePath, stepsToCheck } from "./lookup.ts";
import { newEntry } from "./names.ts";
import type { Node } from "./nodes.ts";
import { distrustPages, Pages } from "./pages.ts";
import { MAX_TRANSFER } from "./reply.ts";
import type { Header, Request } from "./request.ts";
import { within } from "./within.ts";

const { O_APPEND, O_DIRECT, O_DSYNC, O_EXCL, O_RDONLY, O_RDWR, O_TRUNC, O_WRONLY, R_OK, W_OK } = constants;
const O_ACCMODE = 3;
/** How long a read at the end of a file waits to hear whether the file has grown. */
const MEASURE_MS = 500;

const reads = (flags: number): boolean => (flags & O_ACCMODE) !== O_WRONLY;
const writes = (flags: number): boolean => (flags & O_ACCMODE) !== O_RDONLY || (flags & O_TRUNC) !== 0;
const accessOf = (flags: number) => ({ write: writes(flags), truncate: (flags & O_TRUNC) !== 0 });

export interface Open {
  readonly handle: Handle;
  readonly node: Node;
  /** Whether its writes go past the cache, and whether it was opened for synchronous ones. */
  readonly direct: boolean;
  readonly synchronous: boolean;
  /** Whether a shared mapping could write through it. */
  readonly mappable: boolean;
  /** Whether a program has been told that its writes were lost. */
  toldOfLoss: boolean;
}

export class OpenFiles {
  readonly pages: Pages;
  /** The files on which `fcntl` locks have been asked for. */
  readonly everLocked = new WeakSet<Node>();
  /** Whether the kernel can share a mapping through a handle that goes past the cache. */
  mapsDirect = false;
  readonly #context: Context;
  readonly #open = new Map<number, Open>();
  readonly #closing = new Set<Promise<void>>();
  readonly #failedReads: FailedReads;
  /** The first loss of writes that no program heard of. */
  #unheardLoss: Fault | undefined;
  #nextNumber = 1;

  constructor(context: Context) {
    this.#context = context;
    this.pages = new Pages(context);
    context.files.cacheIn(this.pages);
    this.#failedReads = new FailedReads(context.host.clock);
  }

  async open({ header, flags, dropPrivileges: unprivileged }: Request<"open">): Promise<void> {
    const { files, channel, body, nodes } = this.#context;
    const node = nodes.get(header.node);
    if (node === undefined) throw stalePath();
    const via = stepsToCheck(this.#context, header);
    if (unprivileged) await dropPrivileges(this.#context, header.node);
    const handle = await files.open(header.node, { ...accessOf(flags), via });
    const { inode } = handle;

    if (flags & O_TRUNC) {
      node.length = 0;
    } else if (!node.agrees(inode)) {
      // Mappings and splices never ask for the size, and only a lookup can hand the kernel a new one.
      if (via !== undefined && reads(flags) && node.length !== inode.length) {
        this.#close(handle);
        throw stalePath();
      }
      await this.pages.beforeLength(inode.id, inode.length);
      await channel.expireAttributes(inode.id);
      node.changedAt = undefined;
    }
    const number = this.#nextNumber++;
    const delivered = channel.reply(header, body.opened(number, this.#openFlags(node, handle, flags)).take());
    if (delivered) this.#adopt(number, handle, node, flags);
    else this.#close(handle);
  }

  async create(request: Request<"create">): Promise<void> {
    const { channel, body, nodes } = this.#context;
    const { header, name, flags } = request;
    const handle = await this.#createOrOpen(request);
    const { inode } = handle;
    const number = this.#nextNumber++;
    body.entry(inode, CACHE_MS, CACHE_MS).opened(number, this.#openFlags(nodes.get(inode.id), handle, flags));
    if (channel.reply(header, body.take())) {
      this.#adopt(number, handle, noteEntry(this.#context, header.node, name, inode, CACHE_MS), flags);
    } else {
      this.#close(handle);
    }
  }

  async read(request: Request<"read">): Promise<void> {
    const { host, channel } = this.#context;
    const { header, offset, size, flags } = request;
    const { handle, node, direct } = this.use(request.handle);
    this.#failedReads.check(request);
    // Past the cache, the kernel does not ask whether the file has grown.
    if (direct && offset >= handle.length) await this.#askLength(handle);
    if (offset + size > handle.length && (flags & O_DIRECT) === 0) this.pages.noteTail(node, handle.length);
    const into = host.pool.take(size);
    try {
      const length = await handle.read(offset, into);
      channel.reply(header, length === size ? into : into.subarray(0, length));
    } catch (error) {
      if (isFault(error, "Unavailable") && (flags & O_DIRECT) === 0) this.#failedReads.note(request, error);
      throw error;
    } finally {
      host.pool.give(into);
    }
  }

  async write(request: Request<"write">): Promise<void> {
    const { channel, body } = this.#context;
    const { header, offset, data, flags } = request;
    const open = this.use(request.handle);
    checkFileSize(offset + data.length);
    const letGo = channel.keepData();
    let at: number;
    try {
      if (request.dropPrivileges) await dropPrivileges(this.#context, header.node);
      else if (open.direct) await dropCapability(this.#context, header.node);
      // Each request says whether it appends: fcntl can change that, and the pages of a mapping never do.
      const appends = flags & O_APPEND && !request.writeback;
      at = await (appends
        ? open.handle.append(data, mayContinue(request, open.direct))
        : open.handle.write(offset, data));
    } catch (error) {
      distrustPages(open.node);
      throw error;
    } finally {
      letGo();
    }
    if (open.direct && !request.writeback) {
      if ((flags & O_APPEND) === 0) await channel.dropPages(header.node, offset, data.length);
      await this.pages.afterDirectWrite(header.node, open.node);
    }
    open.node.length = Math.max(open.node.length, offset + data.length);
    if (at !== offset) {
      // The kernel's size was wrong. If it has cached these bytes, it is in the wrong place, and a new size drops them.
      distrustPages(open.node);
      await channel.expireAttributes(header.node);
    }
    // O_SYNC includes this bit. The kernel follows up with FSYNC, but not after asynchronous I/O. After the pages of a
    // mapping it sends nothing that munmap, or an exit, would wait for.
    if (flags & O_DSYNC || request.writeback) await this.#persist(open, header, open.handle.sync());
    channel.reply(header, body.written(data.length).take());
  }

  async measure({ header, handle: number }: Request<"measure">): Promise<void> {
    const { handle } = this.use(number);
    const inode = await this.#askLength(handle);
    replyAttributes(this.#context, header, inode ?? handle.inode, inode ? CACHE_MS : 0);
  }

  async flush({ header, handle, owner }: Request<"flush">): Promise<void> {
    const open = this.use(handle);
    const flush = (): Promise<void> => open.handle.flush();
    await this.#persist(open, header, this.#context.files.locks.giveAll(open.handle, owner)?.then(flush) ?? flush());
    this.#context.channel.reply(header);
  }

  async fsync({ header, handle }: Request<"fsync">): Promise<void> {
    const open = this.use(handle);
    await this.#persist(open, header, open.handle.sync());
    this.#context.channel.reply(header);
  }

  /** No program waits for this, but the kernel bounds how many are unanswered, which bounds our closes. */
  async release({ header, handle: number }: Request<"release">): Promise<void> {
    const open = this.use(number);
    this.#open.delete(number);
    open.node.opens--;
    if (open.mappable) this.pages.countMappable(open.handle.id, -1);
    await this.#close(open.handle, open);
    this.#context.channel.reply(header);
  }

  /** A failure stays with its handle, for the program to hear of. */
  async flushAll(): Promise<void> {
    await Promise.all([...this.#open.values()].map(({ handle }) => handle.flush().catch(expectFault)));
  }

  /** The kernel drops the RELEASEs that it still holds when a mount ends. Fails if writes were ever lost unheard. */
  async closeAll(): Promise<void> {
    for (const open of this.#open.values()) this.#close(open.handle, open);
    this.#open.clear();
    await Promise.all(this.#closing);
    if (this.#unheardLoss !== undefined) throw this.#unheardLoss;
  }

  /** Reading an open file must not depend on the metadata service, so this gives up soon. */
  #askLength(handle: Handle): Promise<Inode | undefined> {
    const { host, files } = this.#context;
    return within(
      host.clock,
      MEASURE_MS,
      files.getattr(handle.id).catch((error) => void expectFault(error)),
    );
  }

  /** A failure leaves the kernel with pages that the cluster never got. */
  async #persist(open: Open, header: Header, durable: Promise<void>): Promise<void> {
    try {
      await durable;
    } catch (error) {
      distrustPages(open.node);
      open.toldOfLoss ||= this.#context.channel.isAwaited(header);
      throw error;
    }
  }

  /** The kernel found no such name, but another mount may have made it since. */
  async #createOrOpen({ header, name, flags, mode }: Request<"create">): Promise<Handle> {
    const { host, files } = this.#context;
    const options = { ...newEntry(header, mode), write: writes(flags), exclusive: true };
    for (;;) {
      try {
        const { handle, parent } = await files.create(header.node, name, options);
        noteChanged(this.#context, parent);
        return handle;
      } catch (error) {
        if (flags & O_EXCL || !isFault(error, "Exists")) throw error;
      }
      host.metrics.count("fuse_create_raced");
      try {
        const inode = await files.lookup(header.node, name);
        if (!surelyMayOpen(inode, header, flags)) break;
        return await files.open(inode.id, accessOf(flags));
      } catch (error) {
        if (!isFault(error, "NotFound") && !isFault(error, "StaleFile")) throw error;
      }
    }
    throw stalePath();
  }

  /** An appender goes past the cache, where the kernel would put its data at an end that it can only guess. */
  #isDirect(flags: number): boolean {
    return (flags & O_APPEND) !== 0 && writes(flags) && (this.mapsDirect || !reads(flags));
  }

  #openFlags(node: Node | undefined, handle: Handle, flags: number): number {
    // A reader's close is worth a request only if it may end locks.
    const flushes = writes(flags) || (node !== undefined && this.everLocked.has(node));
    const keeps = keepsPages(node, handle);
    return (
      (keeps ? FOPEN.KEEP_CACHE : 0) | (flushes ? 0 : FOPEN.NOFLUSH) | (this.#isDirect(flags) ? FOPEN.DIRECT_IO : 0)
    );
  }

  #adopt(number: number, handle: Handle, node: Node, flags: number): void {
    const mappable = (flags & O_ACCMODE) === O_RDWR;
    node.opens++;
    if (mappable) this.pages.countMappable(handle.id, 1);
    this.#open.set(number, {
      handle,
      node,
      direct: this.#isDirect(flags),
      synchronous: (flags & O_DSYNC) !== 0,
      mappable,
      toldOfLoss: false,
    });
    if (keepsPages(node, handle)) {
      node.pages = handle.stamp?.after ?? Number.NaN;
    } else {
      node.pages = Number.NaN;
      node.droppedBy = number;
    }
  }

  /**
   * The opening thread drops stale pages some time after our answer, and until then another open must not keep them.
   * A request on its handle shows that it has.
   */
  use(number: number): Open {
    const open = this.#open.get(number);
    if (open === undefined) throw new Fault("BadHandle", "the file is not open");
    if (open.node.droppedBy === number) {
      open.node.droppedBy = 0;
      open.node.pages = open.handle.stamp?.after ?? Number.NaN;
    }
    return open;
  }

  /** `open` is absent if no program ever had the handle. */
  #close(handle: Handle, open?: Open): Promise<void> {
    const { id } = handle.inode;
    const closing = handle
      .close()
      .catch((error) => {
        const { code, message } = expectFault(error);
        this.#context.host.log.error({ inode: id }, `a write was lost: ${message}`);
        if (open === undefined) return;
        distrustPages(open.node);
        if (open.toldOfLoss) return;
        this.#unheardLoss ??= new Fault(code, `writes to inode ${id} were lost, and no program was told: ${message}`);
      })
      .finally(() => this.#closing.delete(closing));
    this.#closing.add(closing);
    return closing;
  }
}

function keepsPages(node: Node | undefined, handle: Handle): boolean {
  return node?.pages === undefined || node.pages === handle.stamp?.before;
}

/**
 * Whether the system call may have more to write. The kernel cuts it into requests of the largest size, and through
 * the cache also after a first page that it fills in part.
 */
function mayContinue({ offset, data, flags }: Request<"write">, direct: boolean): boolean {
  if (data.length > MAX_TRANSFER - KERNEL_PAGE_BYTES) return true;
  if (direct || flags & O_DIRECT) return false;
  return data.length < KERNEL_PAGE_BYTES && (offset + data.length) % KERNEL_PAGE_BYTES === 0;
}

/**
 * The kernel checks no permission on a file that it asked us to create. Where the answer depends on what only it
 * knows, such as the caller's other groups, it has to walk the path again.
 */
function surelyMayOpen({ type, mode, uid, gid }: Inode, caller: Header, flags: number): boolean {
  if (type !== "file" || modeWithoutPrivileges(mode) !== undefined) return false;
  const [owner, group, others] = [mode >> 6, mode >> 3, mode];
  const granted = caller.uid === uid ? owner : caller.gid === gid ? group : group & others;
  const wanted = (reads(flags) ? R_OK : 0) | (writes(flags) ? W_OK : 0);
  return (granted & wanted) === wanted;
}
