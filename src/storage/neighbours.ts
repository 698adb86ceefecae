import type { Timer } from "../core/clock.ts";
import { expectFault } from "../core/errors.ts";
import { ping } from "../protocol/replication.ts";
import type { Routing } from "../protocol/routing.ts";
import type { Host } from "../sys/host.ts";
import type { Peers } from "./peers.ts";

const PING_MS = 1000;
const RETRY_MS = 250;
const PING_TIMEOUT_MS = 1000;
/** More than one, because a stall of this node's own loop can time out a single ping. */
const MISSES_TO_SUSPECT = 2;
const SILENCE_TO_SUSPECT_MS = 1000;

interface Neighbour {
  misses: number;
  firstMissAt: number;
  suspected: boolean;
  timer: Timer | undefined;
}

/** Pings the nodes that share a chain with this one. Those that stay silent are this node's votes. */
export class Neighbours {
  readonly #host: Host;
  readonly #id: string;
  readonly #peers: Peers;
  readonly #onChange: () => void;
  readonly #neighbours = new Map<string, Neighbour>();

  constructor(host: Host, id: string, peers: Peers, onChange: () => void) {
    this.#host = host;
    this.#id = id;
    this.#peers = peers;
    this.#onChange = onChange;
  }

  get suspects(): string[] {
    return [...this.#neighbours].filter(([, { suspected }]) => suspected).map(([node]) => node);
  }

  follow({ chains }: Pick<Routing, "chains">): void {
    const shared = chains.filter(({ targets }) => targets.some(({ node }) => node === this.#id));
    const siblings = new Set(shared.flatMap(({ targets }) => targets.map(({ node }) => node)));
    siblings.delete(this.#id);
    for (const [node, { timer }] of this.#neighbours) {
      if (siblings.delete(node)) continue;
      timer?.cancel();
      this.#neighbours.delete(node);
    }
    for (const node of siblings) {
      const neighbour: Neighbour = { misses: 0, firstMissAt: 0, suspected: false, timer: undefined };
      this.#neighbours.set(node, neighbour);
      void this.#ping(node, neighbour);
    }
  }

  close(): void {
    this.follow({ chains: [] });
    this.#peers.close();
  }

  async #ping(node: string, neighbour: Neighbour): Promise<void> {
    const { clock } = this.#host;
    const sentAt = clock.now();
    try {
      await this.#peers.call(node, ping, undefined, { timeoutMs: PING_TIMEOUT_MS });
      neighbour.misses = 0;
    } catch (error) {
      // A fresh connection finds a healed network sooner than TCP's own retries do.
      if (expectFault(error).code === "Timeout") this.#peers.disconnect(node);
      if (neighbour.misses++ === 0) neighbour.firstMissAt = sentAt;
    }
    if (this.#neighbours.get(node) !== neighbour) return;
    const { misses, firstMissAt } = neighbour;
    const suspected = misses >= MISSES_TO_SUSPECT && clock.now() - firstMissAt >= SILENCE_TO_SUSPECT_MS;
    if (suspected !== neighbour.suspected) this.#onChange();
    neighbour.suspected = suspected;
    neighbour.timer = clock.after(misses === 0 ? PING_MS : RETRY_MS, () => this.#ping(node, neighbour));
  }
}
