/**
 * A thread that gets ESTALE walks its path once more, asking about every name, and shows a second ESTALE to the
 * program. So the second walk has to be recognised and believed, even if what was stale is a name that it never
 * visits (one above the working directory, or another hard link), or another mount has changed the path yet again.
 *
 * Nothing says when that walk is over. So the names that it finds are not cached: a later call must look them up
 * itself, and cannot be believed wrongly.
 */
import type { Clock } from "../core/clock.ts";
import type { Inode } from "../protocol/meta.ts";

/** How long after its last answer a thread may still be on its second walk. */
const WALK_MS = 1000;
/** Each link to a file with many names walks twice, and in between queues for its directory's lock. */
const LINK_WALK_MS = 30_000;

/** What a walk's first ESTALE answered, where that matters: a link, or the lookup of one of a rename's names. */
export type Cause = "link" | "renameLookup" | undefined;

interface Walk {
  /** The nodes at which it may end. */
  readonly nodes: Set<number>;
  /** Where the other path of a rename may begin, and so end without finding a name. */
  readonly above: ReadonlySet<number>;
  readonly cause: Cause;
  until: number;
}

const patience = (cause: Cause): number => (cause === "link" ? LINK_WALK_MS : WALK_MS);

export class Retries {
  /** By thread, oldest first. */
  readonly #walks = new Map<number, Walk>();
  /** The threads whose second walk has just ended in a miss. */
  readonly #missed = new Map<number, Walk>();
  readonly #clock: Clock;

  constructor(clock: Clock) {
    this.#clock = clock;
  }

  /** The thread gets ESTALE. Without finding a name, its second walk can end only at one of `nodes`. */
  begin(thread: number, nodes: readonly number[], above: ReadonlySet<number>, cause: Cause): void {
    const now = this.#clock.now();
    for (const [other, { until }] of this.#walks) {
      if (until > now) break;
      this.#walks.delete(other);
    }
    this.#walks.delete(thread);
    this.#walks.set(thread, { nodes: new Set(nodes), above, cause, until: now + patience(cause) });
  }

  /** To be asked as a request arrives: the thread's second walk, if it is on one. */
  of(thread: number): Walk | undefined {
    const walk = this.#walks.get(thread);
    return walk !== undefined && this.#clock.now() < walk.until ? walk : undefined;
  }

  /** The walk goes on to an inode, however long the answer took. A symlink may lead up without finding a name. */
  advance(thread: number, walk: Walk, { id, type }: Inode): void {
    walk.nodes.add(id);
    if (type === "symlink") for (const node of walk.above) walk.nodes.add(node);
    walk.until = this.#clock.now() + patience(walk.cause);
    this.#walks.set(thread, walk);
  }

  /** A walk has found no such name in `node`. A change may follow, which is still part of it. */
  miss(thread: number, node: number): void {
    const walk = this.of(thread);
    if (!this.end(thread, node) || walk === undefined) return;
    this.#missed.set(thread, walk);
    this.#clock.after(WALK_MS, () => this.#missed.get(thread) === walk && this.#missed.delete(thread));
  }

  /** As `end`, for a change that may follow a miss. Gives those of the `nodes` it walked to that must be checked. */
  endAfterMiss(thread: number, nodes: readonly number[]): number[] {
    const walk = this.#missed.get(thread) ?? this.of(thread);
    this.#walks.delete(thread);
    this.#missed.delete(thread);
    if (!nodes.some((node) => walk?.nodes.has(node))) return [...nodes];
    // Its other path may begin anywhere.
    if (walk?.cause === "renameLookup") return [];
    return nodes.filter((node) => !walk?.nodes.has(node) && !walk?.above.has(node));
  }

  /** A walk has come to its end at `node`. True if it was a second one. */
  end(thread: number, node: number): boolean {
    const second = this.of(thread)?.nodes.has(node) ?? false;
    this.#walks.delete(thread);
    this.#missed.delete(thread);
    return second;
  }
}
