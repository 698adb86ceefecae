import type { Clock } from "../core/clock.ts";
import { expectFault } from "../core/errors.ts";
import { WATCH_MS } from "../protocol/locks.ts";

/** Which of the wishes about one file, oldest first, have come true. */
export type Judge<Wish> = (inode: number, wishes: readonly Wish[]) => Promise<readonly Wish[]>;

interface Watched<Wish> {
  readonly answers: Map<Wish, (fulfilled: boolean) => void>;
  /** A judgement is under way, and whether it may be out of date. */
  judging: boolean;
  changed: boolean;
}

/** Requests that wait for a change to a file. However many there are, a change costs one read. */
export class Watches<Wish> {
  readonly #clock: Clock;
  readonly #judge: Judge<Wish>;
  readonly #files = new Map<number, Watched<Wish>>();

  constructor(clock: Clock, judge: Judge<Wish>) {
    this.#clock = clock;
    this.#judge = judge;
  }

  /** Resolves false if the wish has not come true in `WATCH_MS`. */
  wait(inode: number, wish: Wish): Promise<boolean> {
    const watched = this.#files.getOrInsertComputed(inode, () => ({
      answers: new Map(),
      judging: false,
      changed: false,
    }));
    return new Promise((resolve) => {
      const answer = (fulfilled: boolean): void => {
        timer.cancel();
        watched.answers.delete(wish);
        if (watched.answers.size === 0) this.#files.delete(inode);
        resolve(fulfilled);
      };
      const timer = this.#clock.after(WATCH_MS, () => answer(false));
      watched.answers.set(wish, answer);
      this.notify(inode);
    });
  }

  notify(inode: number): void {
    const watched = this.#files.get(inode);
    if (watched === undefined) return;
    watched.changed = true;
    if (!watched.judging) void this.#review(inode, watched);
  }

  async #review(inode: number, watched: Watched<Wish>): Promise<void> {
    watched.judging = true;
    while (watched.changed && watched.answers.size > 0) {
      watched.changed = false;
      // If the store fails, the watches run out, and come again.
      const fulfilled = await this.#judge(inode, [...watched.answers.keys()]).catch((error) => void expectFault(error));
      for (const wish of fulfilled ?? []) watched.answers.get(wish)?.(true);
    }
    watched.judging = false;
  }
}
