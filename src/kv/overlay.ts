/** Changes held in memory, in key order, and the view that they give on top of another. */
import type { ByteString } from "../core/bytes.ts";
import type { Pair } from "./kv.ts";

export interface View {
  get(key: ByteString): Buffer | undefined;
  /** The pairs with start <= key < end, in order, read as they are asked for. */
  scan(start: ByteString, end: ByteString): Iterable<Pair>;
}

/** Without a value, the key is cleared. */
export interface KeyChange {
  readonly key: ByteString;
  readonly value?: Buffer | undefined;
}

/** A treap whose nodes never change, so that keeping a root keeps a snapshot. */
export type ChangeTree = TreeNode | undefined;

interface TreeNode extends KeyChange {
  readonly priority: number;
  readonly left: ChangeTree;
  readonly right: ChangeTree;
}

let nodesMade = 0;

export function withChange(tree: ChangeTree, { key, value }: KeyChange): TreeNode {
  // Priorities shape the tree and show nowhere, so a scrambled counter serves.
  const mixed = Math.imul(++nodesMade, 0x9e3779b1);
  const priority = Math.imul(mixed ^ (mixed >>> 15), 0x85ebca6b) >> 2;
  return insert(tree, { key, value, priority, left: undefined, right: undefined });
}

export function* changesIn(tree: ChangeTree, start: ByteString, end: ByteString): Generator<KeyChange, undefined> {
  const above: TreeNode[] = [];
  for (let node = tree; ; node = node.right) {
    while (node !== undefined) {
      if (node.key >= start) above.push(node);
      node = node.key >= start ? node.left : node.right;
    }
    node = above.pop();
    if (node === undefined || node.key >= end) return;
    yield node;
  }
}

export function firstPairs(view: View, start: ByteString, end: ByteString, limit: number): Pair[] {
  const pairs: Pair[] = [];
  if (limit > 0) for (const pair of view.scan(start, end)) if (pairs.push(pair) === limit) break;
  return pairs;
}

export class Overlay implements View {
  readonly #below: View;
  tree: ChangeTree;

  constructor(below: View, tree?: ChangeTree) {
    this.#below = below;
    this.tree = tree;
  }

  change(key: ByteString, value: Buffer | undefined): void {
    this.tree = withChange(this.tree, { key, value });
  }

  get(key: ByteString): Buffer | undefined {
    let node = this.tree;
    while (node !== undefined && node.key !== key) node = key < node.key ? node.left : node.right;
    return node === undefined ? this.#below.get(key) : node.value;
  }

  *scan(start: ByteString, end: ByteString): Generator<Pair> {
    const changes = changesIn(this.tree, start, end);
    let change = changes.next().value;
    for (const pair of this.#below.scan(start, end)) {
      let hidden = false;
      for (; change !== undefined && change.key <= pair.key; change = changes.next().value) {
        hidden = change.key === pair.key;
        if (change.value !== undefined) yield { key: change.key, value: change.value };
      }
      if (!hidden) yield pair;
    }
    for (; change !== undefined; change = changes.next().value) {
      if (change.value !== undefined) yield { key: change.key, value: change.value };
    }
  }
}

function insert(node: ChangeTree, leaf: TreeNode): TreeNode {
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

function withChildren({ key, value, priority }: TreeNode, left: ChangeTree, right: ChangeTree): TreeNode {
  return { key, value, priority, left, right };
}
