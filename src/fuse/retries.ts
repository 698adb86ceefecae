/**
 * A thread that gets ESTALE walks its path once more, asking about every name, and shows a second ESTALE to the
 * program. So the second walk has to be recognised and believed, even if what was stale is a name that it never
 * visits (one above the working directory, or another hard link), or another mount has changed the path yet again.
 *
 * Nothing says when that walk is over. So the names that it finds are not cached: a later call must look them up
 * itself, and cannot be believed wrongly.
 */
import type { Clock } from "../core/clock.ts";

/** How long after its last answer a thread may still be on its second walk. */
const WALK_MS = 1000;

interface Walk {
  /** The nodes at which it may end. */
  readonly nodes: Set<number>;
  until: number;
}

export class Retries {
  /** By thread, oldest first. */
  readonly #walks = new Map<number, Walk>();
  /** The threads whose second walk has just ended in a miss. */
  readonly #missed = new Set<number>();
  readonly #clock: Clock;

  constructor(clock: Clock) {
    this.#clock = clock;
  }

  /** The thread gets ESTALE. Without finding a name, its second walk can end only at one of `nodes`. */
  begin(thread: number, nodes: readonly number[]): void {
    const now = this.#clock.now();
    for (const [other, { until }] of this.#walks) {
      if (until > now) break;
      this.#walks.delete(other);
    }
    this.#walks.delete(thread);
    this.#walks.set(thread, { nodes: new Set(nodes), until: now + WALK_MS });
  }

  /** To be asked as a request arrives: the thread's second walk, if it is on one. */
  of(thread: number): Walk | undefined {
    const walk = this.#walks.get(thread);
    return walk !== undefined && this.#clock.now() < walk.until ? walk : undefined;
  }

  /** The walk goes on to `node`, however long the answer took. */
  advance(thread: number, walk: Walk, node: number): void {
    walk.nodes.add(node);
    walk.until = this.#clock.now() + WALK_MS;
    this.#walks.set(thread, walk);
  }

  /** A walk has found no such name in `node`. A change may follow, which is still part of it. */
  miss(thread: number, node: number): void {
    if (!this.end(thread, node)) return;
    this.#missed.add(thread);
    this.#clock.after(WALK_MS, () => this.#missed.delete(thread));
  }

  /** As `end`, for a change that may follow a miss, and has walked to each of `nodes`. */
  endAfterMiss(thread: number, nodes: readonly number[]): boolean {
    const second = this.#missed.has(thread) || nodes.some((node) => this.of(thread)?.nodes.has(node));
    this.end(thread, 0);
    return second;
  }

  /** A walk has come to its end at `node`. True if it was a second one. */
  end(thread: number, node: number): boolean {
    const second = this.of(thread)?.nodes.has(node) ?? false;
    this.#walks.delete(thread);
    this.#missed.delete(thread);
    return second;
  }
}
