/** What the kernel has cached: the inodes that it has been given and not yet forgotten, and the names that lead there. */
import type { ByteString } from "../core/bytes.ts";
import type { Inode, Step } from "../protocol/meta.ts";
import { ROOT_NODE } from "./abi.ts";

/** An inode with more cached names, or a longer path, is cheaper to look up again than to check. */
const MAX_STEPS = 256;
/** The kernel keeps nodes until its memory runs short. It is asked to drop those older than this many, bar their pages. */
export const NODES_KEPT = 32_768;
/** Many at a time, since the kernel distrusts the attributes in every reply that overlaps an eviction. */
const NODES_PER_PRUNING = 16_384;

/** A name that the kernel has been told of. */
interface Link extends Step {
  /** Until when a walk may have passed through it without asking us. */
  trustedUntil: number;
  /** Its place in its node's `links`. */
  index: number;
}

export class Node {
  /** The kernel gives back this many in FORGETs. */
  lookups = 0;
  links: Link[] = [];
  /** The last of them that the kernel was allowed to keep. */
  keptName: Link | undefined;
  children: Map<ByteString, Link> | undefined;

  /** How many handles the kernel has on it. */
  opens = 0;
  /** The kernel opens pipes, sockets and devices by itself. */
  opensAreSeen = false;

  /** As last told to the kernel, which raises the length itself as it writes. */
  mode = 0;
  length = 0;
  /** The ctime in the attributes last told, or NaN if the kernel may have kept other ones. */
  changedAt: number | undefined;
  /** Until when what was last told may be relied on. */
  toldUntil = 0;
  /** Never unset, since a reply from before the first one was set may be told after. */
  hadXattrs = false;
  /** False if "security.capability" was absent when last asked for, and the xattrs have kept their size since. */
  mayHaveCapability = false;
  #xattrBytes = 0;
  /** Rises when the kernel marks a directory dead, so that it takes one that is restored for a new inode. */
  generation = 0;
  /** Attributes that a change made here returned. They answer the GETATTR with which the kernel follows it. */
  recent: { readonly inode: Inode; readonly until: number } | undefined;

  /** The stamp of the content in the cached pages: NaN if it is unknown, and undefined until the first open. */
  pages: number | undefined;
  /** The handle whose open was the last to be told to drop the pages. */
  droppedBy = 0;

  /** Notes attributes that go to the kernel. It drops those that race with another reply, and does not say so. */
  tell(inode: Inode): void {
    const changedAt = changeTime(inode);
    this.changedAt = this.changedAt === undefined || this.changedAt === changedAt ? changedAt : Number.NaN;
    this.opensAreSeen = inode.type === "file" || inode.type === "directory";
    this.mode = inode.mode;
    this.length = inode.length;
    this.hadXattrs ||= inode.xattrBytes > 0;
    this.mayHaveCapability ||= inode.xattrBytes > 0 && inode.xattrBytes !== this.#xattrBytes;
    this.#xattrBytes = inode.xattrBytes;
    if (this.recent?.inode !== inode) this.recent = undefined;
  }

  /** Whether the kernel's attributes, if it has any, are surely these. */
  agrees(inode: Inode): boolean {
    return this.changedAt === changeTime(inode) && this.length === inode.length;
  }
}

function changeTime({ ctime }: Inode): number {
  // Wrapped, so that a double holds every nanosecond.
  return (ctime.seconds % 2 ** 22) * 1e9 + ctime.nanos;
}

export class Nodes {
  readonly #nodes = new Map<number, Node>();
  readonly #root: number;
  readonly #prune: (ids: readonly number[]) => void;
  /** The ids of the latest nodes, in batches, oldest first. */
  readonly #batches: number[][] = [];
  #batch: number[] = [];

  constructor(root: number = ROOT_NODE, prune: (ids: readonly number[]) => void = () => {}) {
    this.#root = root;
    this.#prune = prune;
    this.#nodes.set(root, new Node());
  }

  get size(): number {
    return this.#nodes.size;
  }

  get(id: number): Node | undefined {
    return this.#nodes.get(id);
  }

  /** Counts a lookup that reached the kernel. */
  found(parent: number, name: ByteString, inode: Inode, trustedUntil: number): Node {
    let node = this.#nodes.get(inode.id);
    if (node === undefined) {
      node = new Node();
      this.#nodes.set(inode.id, node);
      if (this.#batch.push(inode.id) === NODES_PER_PRUNING) this.#endBatch();
    }
    node.lookups++;
    node.tell(inode);
    this.#link(parent, name, inode.id, trustedUntil);
    return node;
  }

  forget(id: number, lookups: number): void {
    const node = this.#nodes.get(id);
    if (node === undefined || id === this.#root) return;
    node.lookups -= lookups;
    if (node.lookups > 0) return;
    for (const { parent, name } of [...node.links, ...(node.children?.values() ?? [])]) this.unlink(parent, name);
    this.#nodes.delete(id);
  }

  linkAt(parent: number, name: ByteString): Readonly<Link> | undefined {
    return this.#nodes.get(parent)?.children?.get(name);
  }

  unlink(parent: number, name: ByteString): Readonly<Link> | undefined {
    const link = this.linkAt(parent, name);
    if (link === undefined) return undefined;
    this.#nodes.get(parent)?.children?.delete(name);
    const node = this.#nodes.get(link.inode);
    if (node?.keptName === link) node.keptName = undefined;
    const links = node?.links ?? [];
    const last = links.pop();
    if (last !== undefined && last !== link) {
      last.index = link.index;
      links[link.index] = last;
    }
    return link;
  }

  /** The kernel moves its entries as they are, whatever the names had come to mean elsewhere. */
  rename(parent: number, name: ByteString, newParent: number, newName: ByteString, exchange: boolean): void {
    const moved = this.unlink(parent, name);
    const displaced = this.unlink(newParent, newName);
    if (moved) this.#link(newParent, newName, moved.inode, moved.trustedUntil);
    if (displaced && exchange) this.#link(parent, name, displaced.inode, displaced.trustedUntil);
  }

  /**
   * Every cached name that a walk to this node may have taken on trust. Undefined if that cannot be said: there are
   * too many, or one has been dropped, and a walk may have passed it just before.
   */
  stepsTo(id: number, now: number): Step[] | undefined {
    const steps: Step[] = [];
    const reached = new Set([id]);
    let count = 0;
    for (const each of reached) {
      if (each === this.#root) continue;
      const links = this.#nodes.get(each)?.links ?? [];
      count += links.length;
      if (links.length === 0 || count > MAX_STEPS) return undefined;
      for (const link of links) {
        if (now < link.trustedUntil) steps.push(link);
        reached.add(link.parent);
      }
    }
    return steps;
  }

  /** A node, and the directories that lead to it. */
  above(id: number): Set<number> {
    const reached = new Set([id]);
    for (const each of reached) for (const { parent } of this.#nodes.get(each)?.links ?? []) reached.add(parent);
    return reached;
  }

  #endBatch(): void {
    const count = this.#batches.push(this.#batch);
    this.#batch = [];
    if (count * NODES_PER_PRUNING <= NODES_KEPT) return;
    const idle = this.#batches.shift()?.filter((id) => {
      const node = this.#nodes.get(id);
      return node !== undefined && (node.pages === undefined || node.length === 0);
    });
    if (idle?.length) this.#prune(idle);
  }

  #link(parent: number, name: ByteString, inode: number, trustedUntil: number): void {
    const directory = this.#nodes.get(parent);
    const node = this.#nodes.get(inode);
    if (directory === undefined || node === undefined) return;
    directory.children ??= new Map();
    const known = directory.children.get(name);
    if (known?.inode === inode) {
      known.trustedUntil = Math.max(known.trustedUntil, trustedUntil);
      if (trustedUntil > 0) node.keptName = known;
      return;
    }
    if (known !== undefined) this.unlink(parent, name);
    const link = { parent, name, inode, trustedUntil, index: node.links.length };
    // Most inodes have one name, and `push` would reserve room for seventeen.
    if (link.index === 0) node.links = [link];
    else node.links.push(link);
    directory.children.set(name, link);
    if (trustedUntil > (node.keptName?.trustedUntil ?? 0)) node.keptName = link;
  }
}
