/** Keeps the kernel's pages of open files right, where an open alone would not. */
import { expectFault } from "../core/errors.ts";
import type { ContentStamp, PageCache } from "../files/client.ts";
import type { Context } from "./context.ts";
import type { Node } from "./nodes.ts";
import { within } from "./within.ts";

/** A drop waits for locked pages. Where the request in hand could be what locks one, it is awaited only this long. */
const PATIENCE_MS = 1000;

export class Pages implements PageCache {
  readonly #context: Context;
  /** Where the zeros begin with which the kernel has filled up a last page. */
  readonly #tails = new WeakMap<Node, number>();
  /** Drops of tails that are under way. */
  readonly #dropping = new WeakMap<Node, Promise<void>>();
  /** By inode, the handles through which a mapping could write. */
  readonly #mappable = new Map<number, number>();

  constructor(context: Context) {
    this.#context = context;
  }

  countMappable(inode: number, change: number): void {
    const count = (this.#mappable.get(inode) ?? 0) + change;
    if (count > 0) this.#mappable.set(inode, count);
    else this.#mappable.delete(inode);
  }

  /** The kernel does not say what is mapped. It writes a changed page back before it drops it. */
  writeBack(inode: number): Promise<void> | undefined {
    return this.#mappable.has(inode) ? this.#context.channel.dropPages(inode) : undefined;
  }

  /** As a read through the cache arrives that reaches past the file's `length`. */
  noteTail(node: Node, length: number): void {
    if (length < (this.#tails.get(node) ?? Number.POSITIVE_INFINITY)) this.#tails.set(node, length);
  }

  /**
   * The kernel takes a new length first and drops its pages second. A reader in between would get the tail's zeros.
   * But it also ignores attributes that it asked for before a drop. So opens and locks leave no outgrown tail behind.
   */
  beforeLength(inode: number, length: number): Promise<void> | undefined {
    const node = this.#context.nodes.get(inode);
    if (node === undefined) return undefined;
    const tail = this.#tails.get(node);
    const outgrown = tail !== undefined && length > Math.max(tail, node.length);
    return outgrown ? this.#dropTail(inode, node) : this.#dropping.get(node);
  }

  /** Before the answer to a write that went past the cache, which makes the kernel raise the length. */
  afterDirectWrite(inode: number, node: Node): Promise<void> | undefined {
    return this.#dropTail(inode, node);
  }

  /** After a lock is granted: drops the pages, unless the stamp shows that they are good. */
  async refresh(inode: number, node: Node, stamp: ContentStamp | undefined): Promise<void> {
    if (node.pages === stamp?.before && stamp !== undefined) return;
    distrustPages(node);
    const drop = this.#context.channel.dropPages(inode);
    if (this.#tails.has(node)) void this.#endTail(inode, node, drop);
    await drop;
    if (node.droppedBy === 0) node.pages = stamp?.after ?? Number.NaN;
  }

  #dropTail(inode: number, node: Node): Promise<void> | undefined {
    const tail = this.#tails.get(node);
    if (tail === undefined) return this.#dropping.get(node);
    return this.#endTail(inode, node, this.#context.channel.dropPages(inode, tail));
  }

  /** For a `drop` that takes the tail with it. */
  #endTail(inode: number, node: Node, drop: Promise<void>): Promise<void> {
    const { clock, log } = this.#context.host;
    this.#tails.delete(node);
    const ended = drop.catch((error) => log.warn({ inode }, expectFault(error).message));
    const dropping = within(clock, PATIENCE_MS, ended).then(() => {
      if (this.#dropping.get(node) === dropping) this.#dropping.delete(node);
    });
    this.#dropping.set(node, dropping);
    return dropping;
  }
}

/** The next open, or lock, drops the kernel's pages. */
export function distrustPages(node: Node): void {
  node.pages = Number.NaN;
  node.droppedBy = 0;
}
