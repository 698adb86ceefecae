/**
 * Advisory locks, and waiting for them and for append leases.
 *
 * A client settles the locks of its own owners, and tells the service all that it then holds of the file. The service
 * keeps sessions apart. A session with locks is renewed like one with handles. When it expires, its write handles go
 * first, and no lock is granted until their files are fenced.
 */
import { bool, byteString, type Layout, list, oneOf, optional, struct, u32, u53, type Value } from "../core/layout.ts";
import { Inode, metaMethod, RequestId } from "./meta.ts";

/** For one client's locks and waits on one file, which are one value in the store. */
export const MAX_LOCKS = 1024;
/** For the clients that lock one file. */
export const MAX_LOCK_HOLDERS = 16_384;
/** Where a lock "to the end of the file" ends. */
export const LAST_BYTE = 2n ** 63n - 1n;
/** A watch is answered after this long at the latest. Only the service that made a change answers sooner. */
export const WATCH_MS = 1000;

const u64: Layout<bigint> = {
  write(out, value) {
    const at = out.claim(8);
    out.buffer.writeBigUInt64LE(value, at);
  },
  read: (from) => from.buffer.readBigUInt64LE(from.take(8)),
};

export const Lock = struct({
  /** As in Linux, the two families ignore each other. */
  family: oneOf(["fcntl", "flock"]),
  /** A process or an open file, numbered by the client. */
  owner: u64,
  exclusive: bool,
  start: u64,
  /** The last byte. */
  end: u64,
  pid: u32,
});
export type Lock = Value<typeof Lock>;

export function overlap(a: Lock, b: Lock): boolean {
  return a.family === b.family && a.start <= b.end && b.start <= a.end;
}

/** Whether they exclude each other. Owners are numbered by session, so only `together` can two be the same. */
export function clash(a: Lock, b: Lock, together: boolean): boolean {
  return (a.exclusive || b.exclusive) && overlap(a, b) && !(together && a.owner === b.owner);
}

/**
 * Replaces the session's locks and waits on a file, which need not exist any more. It changes nothing, and fails with
 * `WouldBlock`, if another session has a lock in the way, or with `Deadlock` if a new wait would close a circle.
 */
export const setLocks = metaMethod(
  0x440,
  "setLocks",
  struct({
    id: RequestId,
    inode: u53,
    /** The client believes that it has locks here. If it has none, the answer is `SessionExpired`. */
    holding: bool,
    locks: list(Lock),
    /** What owners that hold locks are waiting for. These only serve to find deadlocks. */
    waits: list(Lock),
  }),
  optional(Inode),
);

const asked = struct({ session: byteString, inode: u53, lock: Lock });

/** A lock of any session that is in the way. Its `pid` is zero unless that is the caller's. */
export const testLock = metaMethod(0x441, "testLock", asked, optional(Lock));

/** Whether the lock is worth trying for. Of several watches that exclude each other, the oldest is told. */
export const watchLock = metaMethod(0x442, "watchLock", asked, bool);

/** For the holder of an append lease: whether another wants it. For one who waits: whether it is time to `sync` again. */
export const watchLease = metaMethod(
  0x443,
  "watchLease",
  struct({ session: byteString, inode: u53, holding: bool }),
  bool,
);
