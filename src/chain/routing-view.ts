import type { ByteString } from "../core/bytes.ts";
import {
  type Chain,
  type ChainTable,
  type RoutedNode,
  type Routing,
  SAFE_COPIES,
  type Target,
} from "../protocol/routing.ts";

/** As a 32-bit fraction. Multiplying by it spreads neighbouring keys. */
const GOLDEN_RATIO = 0x9e3779b1;

export const NO_ROUTING: Routing = { version: 0, nodes: [], chains: [], tables: [] };

/** The newest routing that this process has seen, indexed. */
export class RoutingView {
  #current = NO_ROUTING;
  #chains = new Map<number, Chain>();
  #nodes = new Map<string, RoutedNode>();
  #readers = new Map<number, readonly RoutedNode[]>();
  readonly #listeners = new Set<(routing: Routing, before: Routing) => void>();

  get current(): Routing {
    return this.#current;
  }

  chain(id: number): Chain | undefined {
    return this.#chains.get(id);
  }

  table(id: number): ChainTable | undefined {
    return this.#current.tables.find((table) => table.id === id);
  }

  node(id: string): RoutedNode | undefined {
    return this.#nodes.get(id);
  }

  /** The nodes of a chain's serving targets, head first. */
  servingNodes(chain: number): readonly RoutedNode[] {
    return this.#readers.get(chain) ?? [];
  }

  /** Ignores a routing that is not newer, so the view never goes back. */
  accept(routing: Routing): void {
    const before = this.#current;
    if (routing.version <= before.version) return;
    this.#current = routing;
    this.#chains = new Map(routing.chains.map((chain) => [chain.id, chain]));
    this.#nodes = new Map(routing.nodes.map((node) => [node.id, node]));
    this.#readers = new Map(
      routing.chains.map((chain) => [chain.id, serving(chain).flatMap(({ node }) => this.#nodes.get(node) ?? [])]),
    );
    for (const listener of [...this.#listeners]) listener(routing, before);
  }

  /** Returns the way to stop listening. */
  onChange(listener: (routing: Routing, before: Routing) => void): () => void {
    this.#listeners.add(listener);
    return () => this.#listeners.delete(listener);
  }

  /**
   * Tells of each node that the manager has given up on, so that calls to it need not wait out their deadlines.
   * It tells again with every routing: a node can be down before it leaves its chains, and is dialled anew until then.
   */
  onNodeDown(listener: (node: RoutedNode) => void): () => void {
    return this.onChange((_, before) => {
      for (const node of before.nodes) if (this.node(node.id)?.state !== "up") listener(node);
    });
  }
}

/** The targets that hold a complete copy and answer reads, head first. */
export function serving(chain: Chain): Target[] {
  return chain.targets.filter(({ state }) => state === "serving");
}

/** Whether enough of its targets serve for a write to be acknowledged. */
export function takesWrites(chain: Chain): boolean {
  return serving(chain).length >= Math.min(SAFE_COPIES, chain.targets.length);
}

/** The targets that an update passes through, in order. The last of them commits it. */
export function writers(chain: Chain): Target[] {
  return chain.targets.filter(({ state }) => state === "serving" || state === "syncing");
}

/** Each chunk has one replica that is asked first. The cluster's memory then holds it once, not once for each copy. */
export function usualReader(nodes: readonly RoutedNode[], key: ByteString): RoutedNode | undefined {
  let hash = 0;
  for (let i = 0; i < key.length; i++) hash = Math.imul(hash ^ key.charCodeAt(i), GOLDEN_RATIO);
  return nodes[(hash >>> 16) % nodes.length];
}
