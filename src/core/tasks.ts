/** Unlike `Promise.all`, it waits for the rest after a failure, since they may still borrow buffers. */
export async function finishAll(calls: readonly Promise<unknown>[]): Promise<void> {
  for (const result of await Promise.allSettled(calls)) if (result.status === "rejected") throw result.reason;
}

/** Runs `job` on each item, `limit` at a time. After a failure it starts no more, and waits for those under way. */
export function forEachLimited<T>(items: readonly T[], limit: number, job: (item: T) => Promise<unknown>) {
  let next = 0;
  const work = async (): Promise<void> => {
    try {
      while (next < items.length) await job(items[next++] as T);
    } finally {
      next = items.length;
    }
  };
  return finishAll(Array.from({ length: Math.min(limit, items.length) }, work));
}
