/**
 * A key-value store in memory that outlives the processes which use it, as a database server would.
 *
 *   const store = new FakeKv();
 *   const kv = store.connect(process.host);
 *   store.faults.unknownChance = 0.1;
 */
import type { ByteString } from "../../src/core/bytes.ts";
import { sleep } from "../../src/core/clock.ts";
import { Fault } from "../../src/core/errors.ts";
import { type Attempt, END_OF_KEYS, type Kv, type Pair } from "../../src/kv/kv.ts";
import { conflict, OptimisticAttempt, type Proposal, type WritableView } from "../../src/kv/optimistic.ts";
import type { Host } from "../../src/sys/host.ts";

export interface KvFaults {
  /** A commit waits up to this long before it is decided, and as long again before it is answered. */
  maxDelayMs: number;
  /** Of a conflict for no reason, which real engines also report. */
  conflictChance: number;
  /** Of `CommitUnknown`. Half of those commits are applied. */
  unknownChance: number;
  /** An outage: nothing begins, and commits under way end as unknown. */
  down: boolean;
}

const RESOLUTION = 1_000_000;

export class FakeKv {
  /** May be changed at any time. */
  readonly faults: KvFaults;
  /** How many transactions that write have been applied. */
  commits = 0;
  readonly #newest = new Tree(undefined);

  constructor(faults: Partial<KvFaults> = {}) {
    this.faults = { maxDelayMs: 0.2, conflictChance: 0, unknownChance: 0, down: false, ...faults };
  }

  /** A process's own connection. Its delays run on that process's clock, so they stop when it is paused or killed. */
  connect(host: Pick<Host, "clock" | "random" | "metrics">): Kv {
    const underWay = new Set<Promise<unknown>>();
    let closed = false;
    const checkOpen = (): void => {
      if (closed) throw new Fault("Closed", "the key-value store is closed");
    };
    const submit = (proposal: Proposal): Promise<void> => {
      checkOpen();
      const commit = this.#commit(host, proposal).finally(() => underWay.delete(commit));
      underWay.add(commit);
      return commit;
    };
    return {
      begin: (): Attempt => {
        checkOpen();
        if (this.faults.down) throw new Fault("Unreachable", "the key-value store is down");
        return new OptimisticAttempt(new Tree(this.#newest.root), submit);
      },
      async close() {
        closed = true;
        await Promise.allSettled(underWay);
      },
    };
  }

  /** Everything stored, in key order. */
  dump(): Pair[] {
    return this.#newest.range("", END_OF_KEYS, Infinity);
  }

  async #commit({ clock, random, metrics }: Pick<Host, "clock" | "random" | "metrics">, proposal: Proposal) {
    const { faults } = this;
    const fraction = () => random.below(RESOLUTION) / RESOLUTION;
    await sleep(clock, fraction() * faults.maxDelayMs);
    const unknown = faults.down || fraction() < faults.unknownChance;
    const dropped = faults.down || fraction() < (unknown ? 0.5 : faults.conflictChance);
    const applied = !dropped && proposal.applyTo(this.#newest);
    if (applied) this.commits++;
    await sleep(clock, fraction() * faults.maxDelayMs);
    if (unknown || faults.down) {
      metrics.count(applied ? "fake_kv_unknown_applied" : "fake_kv_unknown_dropped");
      throw new Fault("CommitUnknown", "the connection to the key-value store broke during a commit");
    }
    if (!applied) throw conflict();
  }
}

interface TreeNode extends Pair {
  readonly priority: number;
  readonly left: TreeNode | undefined;
  readonly right: TreeNode | undefined;
}

/** A treap whose nodes never change, so that a snapshot is just a root. */
class Tree implements WritableView {
  root: TreeNode | undefined;
  #puts = 0;

  constructor(root: TreeNode | undefined) {
    this.root = root;
  }

  get(key: ByteString): Buffer | undefined {
    let node = this.root;
    while (node !== undefined && node.key !== key) node = key < node.key ? node.left : node.right;
    return node?.value;
  }

  range(start: ByteString, end: ByteString, limit: number): Pair[] {
    const pairs: Pair[] = [];
    const visit = (node: TreeNode | undefined): void => {
      if (node === undefined || pairs.length >= limit) return;
      const { key, value } = node;
      if (key > start) visit(node.left);
      if (key >= start && key < end && pairs.length < limit) pairs.push({ key, value });
      if (key < end) visit(node.right);
    };
    visit(this.root);
    return pairs;
  }

  put(key: ByteString, value: Buffer): void {
    const mixed = Math.imul(++this.#puts, 0x9e3779b1);
    const priority = Math.imul(mixed ^ (mixed >>> 15), 0x85ebca6b);
    this.root = insert(this.root, { key, value, priority, left: undefined, right: undefined });
  }

  remove(key: ByteString): void {
    this.root = remove(this.root, key);
  }

  release(): void {}
}

function withChildren(node: TreeNode, left: TreeNode | undefined, right: TreeNode | undefined): TreeNode {
  return { key: node.key, value: node.value, priority: node.priority, left, right };
}

function insert(node: TreeNode | undefined, leaf: TreeNode): TreeNode {
  if (node === undefined) return leaf;
  if (leaf.key === node.key) return { ...node, value: leaf.value };
  if (leaf.key < node.key) {
    const left = insert(node.left, leaf);
    if (left.priority <= node.priority) return withChildren(node, left, node.right);
    return withChildren(left, left.left, withChildren(node, left.right, node.right));
  }
  const right = insert(node.right, leaf);
  if (right.priority <= node.priority) return withChildren(node, node.left, right);
  return withChildren(right, withChildren(node, node.left, right.left), right.right);
}

function remove(node: TreeNode | undefined, key: ByteString): TreeNode | undefined {
  if (node === undefined) return undefined;
  if (key === node.key) return join(node.left, node.right);
  if (key < node.key) return withChildren(node, remove(node.left, key), node.right);
  return withChildren(node, node.left, remove(node.right, key));
}

function join(left: TreeNode | undefined, right: TreeNode | undefined): TreeNode | undefined {
  if (left === undefined || right === undefined) return left ?? right;
  if (left.priority >= right.priority) return withChildren(left, left.left, join(left.right, right));
  return withChildren(right, join(left, right.left), right.right);
}
