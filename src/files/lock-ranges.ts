/** What a request makes of the locks that its owner has: they are split and merged, as in fcntl(2). */
import { type Lock, overlap } from "../protocol/locks.ts";

export function sameOwner(a: Pick<Lock, "family" | "owner">, b: Pick<Lock, "family" | "owner">): boolean {
  return a.family === b.family && a.owner === b.owner;
}

export function withoutRange(locks: readonly Lock[], range: Lock): Lock[] {
  return locks.flatMap((lock) => {
    if (!sameOwner(lock, range) || !overlap(lock, range)) return [lock];
    const sides = [
      { ...lock, end: range.start - 1n },
      { ...lock, start: range.end + 1n },
    ];
    return sides.filter(({ start, end }) => start <= end);
  });
}

export function withLock(locks: readonly Lock[], wanted: Lock): Lock[] {
  let { start, end } = wanted;
  const apart = withoutRange(locks, wanted).filter((lock) => {
    if (!sameOwner(lock, wanted) || lock.exclusive !== wanted.exclusive) return true;
    if (lock.end + 1n === wanted.start) start = lock.start;
    else if (lock.start - 1n === wanted.end) end = lock.end;
    else return true;
    return false;
  });
  return [...apart, { ...wanted, start, end }];
}
