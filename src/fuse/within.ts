import type { Clock } from "../core/clock.ts";

/** Resolves with nothing if `work` takes longer than this. The work goes on, and must not fail. */
export function within<T>(clock: Clock, limitMs: number, work: Promise<T>): Promise<T | undefined> {
  return new Promise((resolve) => {
    const timer = clock.after(limitMs, () => resolve(undefined));
    void work.then((result) => {
      timer.cancel();
      resolve(result);
    });
  });
}
