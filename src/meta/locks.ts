/** Advisory locks: a record for each session that locks a file. */
import { type ByteString, NO_BYTES, prefixEnd } from "../core/bytes.ts";
import { Fault } from "../core/errors.ts";
import { decode } from "../core/layout.ts";
import type * as Locks from "../protocol/locks.ts";
import { clash, type Lock, MAX_LOCK_HOLDERS, MAX_LOCKS } from "../protocol/locks.ts";
import type { Inode, RequestOf } from "../protocol/meta.ts";
import { checkCount } from "./checks.ts";
import { settled } from "./files.ts";
import type { Namespace } from "./namespace.ts";
import {
  LockHolder,
  lockedKey,
  lockHolderKey,
  lockHoldersPrefix,
  trailingNumber,
  waitingKey,
  waitingPrefix,
} from "./records.ts";

/** The search for a deadlock gives up after this many owners, or this many files that one of them waits for. */
const MAX_SEARCH = 64;

/** A lock, held or wanted, and whose it is. */
interface Claim {
  readonly session: ByteString;
  readonly lock: Lock;
}

export async function setLocks(
  space: Namespace,
  request: RequestOf<typeof Locks.setLocks>,
): Promise<Inode | undefined> {
  const { inode, locks, waits } = request;
  const { session, sequence } = request.id;
  checkCount([...locks, ...waits], MAX_LOCKS, "locks");
  const before = await space.read(LockHolder, lockHolderKey(inode, session));
  if (before !== undefined && before.sequence > sequence) throw new Fault("Invalid", "a later request came first");
  if (request.holding && !before?.locks.length) {
    space.host.metrics.count("meta_locks_were_expired");
    throw new Fault("SessionExpired", "the file's locks expired while the cluster was out of reach; open it again");
  }
  const gained = added(locks, before?.locks);
  const record = await space.find(inode);
  if (gained.length > 0) {
    const others = (await holdersOf(space, inode)).filter((holder) => holder.session !== session);
    if (gained.some((lock) => blockers(others, { session, lock }).length > 0)) {
      throw new Fault("WouldBlock", "another client has a lock in the way");
    }
    if (others.length >= MAX_LOCK_HOLDERS) throw new Fault("NoLocks", "too many clients have locked this file");
    // The last holder's late writes must be fenced first.
    if (record !== undefined) settled(record);
  }

  if (before !== undefined) erase(space, inode, before);
  if (locks.length + waits.length > 0) {
    space.keepAlive(session);
    space.write(LockHolder, lockHolderKey(inode, session), { session, sequence, locks, waits });
    space.kv.set(lockedKey(session, inode), NO_BYTES);
    for (const { owner } of waits) space.kv.set(waitingKey(session, owner, inode), NO_BYTES);
  }
  for (const lock of added(waits, before?.waits)) await checkDeadlock(space, inode, { session, lock });
  return record?.inode;
}

export async function testLock(space: Namespace, request: RequestOf<typeof Locks.testLock>): Promise<Lock | undefined> {
  const [first] = blockers(await holdersOf(space, request.inode), request);
  return first && (first.session === request.session ? first.lock : { ...first.lock, pid: 0 });
}

/** Those that could all be granted now, with the earlier ones preferred. */
export async function grantable<T extends Claim>(space: Namespace, inode: number, claims: readonly T[]): Promise<T[]> {
  const holders: Holding[] = await holdersOf(space, inode);
  return claims.filter((claim) => {
    const free = blockers(holders, claim).length === 0;
    if (free) holders.push({ session: claim.session, locks: [claim.lock] });
    return free;
  });
}

export async function dropLocks(space: Namespace, session: ByteString, inode: number): Promise<void> {
  const holder = await space.read(LockHolder, lockHolderKey(inode, session));
  if (holder !== undefined) erase(space, inode, holder);
}

type Holding = Pick<LockHolder, "session" | "locks">;

function blockers(holders: readonly Holding[], claim: Claim): Claim[] {
  return holders.flatMap(({ session, locks }) =>
    locks.filter((lock) => clash(lock, claim.lock, session === claim.session)).map((lock) => ({ session, lock })),
  );
}

async function holdersOf(space: Namespace, inode: number): Promise<LockHolder[]> {
  const prefix = lockHoldersPrefix(inode);
  const pairs = await space.kv.range(prefix, prefixEnd(prefix), MAX_LOCK_HOLDERS + 1);
  return pairs.map(({ value }) => decode(LockHolder, value));
}

function erase(space: Namespace, inode: number, { session, waits }: LockHolder): void {
  space.kv.clear(lockHolderKey(inode, session));
  space.kv.clear(lockedKey(session, inode));
  for (const { owner } of waits) space.kv.clear(waitingKey(session, owner, inode));
}

function added(locks: readonly Lock[], before: readonly Lock[] = []): Lock[] {
  const byStart = Map.groupBy(before, ({ start }) => start);
  const same = (a: Lock, b: Lock) =>
    a.family === b.family && a.owner === b.owner && a.exclusive === b.exclusive && a.end === b.end;
  return locks.filter((lock) => !byStart.get(lock.start)?.some((known) => same(known, lock)));
}

/** Follows who waits for whom, across files and sessions. */
async function checkDeadlock(space: Namespace, inode: number, first: Claim): Promise<void> {
  const name = ({ session, lock }: Claim) => waitingPrefix(session, lock.owner);
  const seen = new Set<ByteString>();
  const waits = [{ inode, claim: first }];
  for (const wait of waits) {
    for (const blocker of blockers(await holdersOf(space, wait.inode), wait.claim)) {
      const { session, lock } = blocker;
      const prefix = name(blocker);
      if (prefix === name(first)) throw new Fault("Deadlock", "the lock's holder is waiting for one of the caller's");
      if (seen.has(prefix)) continue;
      if (seen.add(prefix).size > MAX_SEARCH) return;
      for (const { key } of await space.kv.range(prefix, prefixEnd(prefix), MAX_SEARCH)) {
        const file = trailingNumber(key);
        const holder = await space.read(LockHolder, lockHolderKey(file, session));
        for (const wanted of holder?.waits ?? []) {
          if (wanted.owner === lock.owner) waits.push({ inode: file, claim: { session, lock: wanted } });
        }
      }
    }
  }
}
