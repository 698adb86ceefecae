import { assert, must } from "../core/errors.ts";

/** With this many targets on each disk, a cluster can grow tenfold by moving targets. */
export const DEFAULT_CHAINS_PER_DISK = 10;

export interface Place {
  readonly node: string;
}

/**
 * Chooses the disks of `count` chains, head first. Replicas never share a node. Disks get equal loads
 * as far as that allows, and nodes meet equally often, so that a failed node's reads spread over all others.
 */
export function placeChains<Disk extends Place>(disks: readonly Disk[], replicas: number, count: number): Disk[][] {
  assert(new Set(disks.map(({ node }) => node)).size >= replicas, "there is a node for each replica");
  const loads = new Tally<Disk>();
  const meetings = new Tally<string>();
  const places = Array.from({ length: replicas }, () => new Tally<Disk>());
  const pair = (a: Disk, b: Disk): string => JSON.stringify([a.node, b.node].sort());

  return Array.from({ length: count }, () => {
    const chosen: Disk[] = [];
    while (chosen.length < replicas) {
      const free = disks.filter(({ node }) => chosen.every((other) => other.node !== node));
      const idlest = least(free, (disk) => loads.of(disk));
      const met = (disk: Disk): number => chosen.reduce((sum, other) => sum + meetings.of(pair(disk, other)), 0);
      const disk = must(least(idlest, met)[0]);
      for (const other of chosen) meetings.add(pair(disk, other));
      loads.add(disk);
      chosen.push(disk);
    }
    // Heads and tails do different work, so each disk takes every place in turn.
    return places.map((place) => {
      const disk = must(least(chosen, (disk) => place.of(disk))[0]);
      chosen.splice(chosen.indexOf(disk), 1);
      place.add(disk);
      return disk;
    });
  });
}

function least<T>(items: readonly T[], cost: (item: T) => number): T[] {
  const lowest = Math.min(...items.map(cost));
  return items.filter((item) => cost(item) === lowest);
}

class Tally<Key> {
  readonly #counts = new Map<Key, number>();

  of(key: Key): number {
    return this.#counts.get(key) ?? 0;
  }

  add(key: Key): void {
    this.#counts.set(key, this.of(key) + 1);
  }
}
