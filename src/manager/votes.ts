import { serving, writers } from "../chain/routing-view.ts";
import type { Chain } from "../protocol/routing.ts";
import type { Host } from "../sys/host.ts";
import type { Roster } from "./roster.ts";

const VOTES_NEEDED = 2;
/** A broken link between two nodes gets one vote each way, and stalls their chains until one of them leaves. */
const LONE_VOTE_MS = 3000;

/**
 * Decides which node's lease is not renewed although its heartbeats arrive, because its siblings cannot reach it.
 * It is one node at a time, so that a storm of votes cannot empty a chain.
 */
export class Votes {
  readonly #host: Host;
  #accusedSince = new Map<string, number>();
  #convicted: string | undefined;

  constructor(host: Host) {
    this.#host = host;
  }

  isConvicted(node: string): boolean {
    return node === this.#convicted;
  }

  count(chains: readonly Chain[], roster: Roster): void {
    const now = this.#host.clock.now();
    const accusers = this.#accusers(chains, roster);
    this.#accusedSince = new Map([...accusers.keys()].map((node) => [node, this.#accusedSince.get(node) ?? now]));
    if (this.#convicted !== undefined && accusers.has(this.#convicted)) return;

    this.#convicted = undefined;
    for (const [node, by] of [...accusers].sort(([, a], [, b]) => b.size - a.size)) {
      if (by.size < VOTES_NEEDED && now - (this.#accusedSince.get(node) ?? now) < LONE_VOTE_MS) continue;
      this.#convicted = node;
      this.#host.metrics.count(by.size < VOTES_NEEDED ? "manager_lone_vote" : "manager_two_votes");
      this.#host.log.warn({ node, by: [...by] }, "siblings cannot reach a node, so its lease is not renewed");
      return;
    }
  }

  /** A vote counts only from a live serving target, against one that takes the same chain's writes. */
  #accusers(chains: readonly Chain[], roster: Roster): Map<string, Set<string>> {
    const accusers = new Map<string, Set<string>>();
    if (roster.all().every(({ storage }) => !storage?.suspects.length)) return accusers;
    for (const chain of chains) {
      for (const { node: voter } of serving(chain)) {
        if (this.isConvicted(voter) || !roster.isUp("storage", voter)) continue;
        for (const { node } of writers(chain)) {
          if (roster.accuses(voter, node)) accusers.set(node, (accusers.get(node) ?? new Set()).add(voter));
        }
      }
    }
    return accusers;
  }
}
