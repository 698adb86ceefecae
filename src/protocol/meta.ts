/**
 * What clients ask of the metadata service. Any of the services answers any request. The client is trusted: it checks
 * permissions itself. A request that names an inode which no longer exists fails with `StaleFile`.
 *
 * The service never sees file data, so its promises rest on these duties of the client.
 *
 * Sessions. A client picks a random session id, and numbers its handles without reuse. While it has a handle it calls
 * `renew` every `SESSION_RENEW_MS`. After `SESSION_EXPIRY_MS` of silence its handles are dropped and their files
 * fenced, and `sync` on them fails with `SessionExpired`. The session id stays good for new handles.
 *
 * Generations. Every chunk update carries the condition `generation` on `fenceKey(inode)`. When a chain refuses it
 * with `StaleFile`, call `sync`, take `generation`, `width` and `length` together from the reply, and send it again.
 * A writer takes those only from replies to `create`, `open`, `sync` and `truncate`, which prove its handle.
 *
 * Lengths. `fsync` and `close` wait for the writes, then `sync` if one ended past the known length. After overwrites
 * alone `fsync` needs no request, and the new mtime goes with a later `sync`. Never report an end while a write below
 * it is under way. If a write failed, or was never reported, release the handle as `abandoned`.
 *
 * Quotas. A write that would end past the `allowance` of the last reply needs a `sync` first, which reports the length
 * so far and names the end that is `wanted`. If the allowance still falls short, the write fails with `QuotaExceeded`.
 *
 * Appends. A writer chooses the offset of an append only while a `sync` has told it that it holds the `lease`. It
 * gives that up in a `sync` that reports all its writes, as soon as `watchLease` asks. A truncate fails with
 * `Appending` while another session holds it: take the lease, then truncate.
 *
 * Holes. An absent or short chunk below the length reads as zeros only if a read-only `open` sent after the read shows
 * the same generation, and a length that still covers it. With another generation, read again.
 */
import { KiB } from "../core/bytes.ts";
import {
  bool,
  byteString,
  f64,
  type Layout,
  list,
  nothing,
  oneOf,
  optional,
  struct,
  u8,
  u32,
  u53,
  type Value,
} from "../core/layout.ts";
import { type Method, method, ROLES } from "../rpc/method.ts";

export const ROOT_INODE = 1;
export const MAX_NAME_LENGTH = 255;
/** For a path and for a symlink's target. */
export const MAX_PATH_LENGTH = 4 * KiB - 1;
export const MAX_PATH_STEPS = 2048;
/** Each change reads all the directories above it. No path reaches half as deep. */
export const MAX_DEPTH = 4096;
export const MAX_SYMLINK_HOPS = 40;
export const MAX_LINKS = 65_000;
/** For a page of `readdir`, and for every list in a request bar `via`. */
export const MAX_LIST_LENGTH = 1024;
export const SESSION_ID_LENGTH = 16;
export const SESSION_RENEW_MS = 5000;
export const SESSION_EXPIRY_MS = 30_000;

/** Since 1970. `seconds` is an integer and may be negative. */
export const Time = struct({ seconds: f64, nanos: u32 });
export type Time = Value<typeof Time>;

export function timeFromMs(ms: number): Time {
  const seconds = Math.floor(ms / 1000);
  return { seconds, nanos: Math.floor((ms - seconds * 1000) * 1e6) };
}

export const INODE_TYPES = ["file", "directory", "symlink", "fifo", "socket", "character", "block"] as const;
export type InodeType = (typeof INODE_TYPES)[number];

/** What a directory hands down to new files and directories. A file's stripe is at most its table's length. */
export const DirectoryLayout = struct({ table: u32, chunkSize: u32, stripe: u32 });
export type DirectoryLayout = Value<typeof DirectoryLayout>;

/** The most that a directory may hold, at any depth. Bytes are files' lengths. What is absent has no limit. */
export const Quota = struct({ bytes: optional(u53), inodes: optional(u53) });
export type Quota = Value<typeof Quota>;

export const DirectoryState = struct({
  /** The root is its own parent. */
  parent: u53,
  layout: DirectoryLayout,
  quota: optional(Quota),
  /** How long the trash keeps what is deleted at any depth. If absent, the parent decides. The root always has it. */
  trashMs: optional(u53),
});
export type DirectoryState = Value<typeof DirectoryState>;

export const FileState = struct({
  /** The `FileLayout` of `placement/stripe.ts`. It never changes. */
  layout: struct({ table: u32, chunkSize: u32, stripe: u32, first: u32, shuffle: u8, seed: u32 }),
  /** Rises once a truncate, or the loss of a writer, has been carried out on the file's chains. */
  generation: u53,
  /** Chunk i may be written only if i mod stripe is below this. `sync` raises it. It starts at min(stripe, 16). */
  width: u32,
  /** How many write handles are open, on all clients. */
  writers: u32,
  /**
   * Rises by one when a write handle is closed or released, and with each truncate or new generation. Cached pages
   * are good at an open if this is unchanged (bar the client's own doing) and `writers` counts no one else's handle.
   */
  contentVersion: u53,
  /** True if it may have holes. Other files are not searched for any. */
  sparse: optional(bool),
});
export type FileState = Value<typeof FileState>;

export const Inode = struct({
  /** Never reused. */
  id: u53,
  type: oneOf(INODE_TYPES),
  /** The twelve permission bits, without the type. */
  mode: u32,
  uid: u32,
  gid: u32,
  /** Zero for a file that only handles keep alive. */
  nlink: u32,
  /** Of a file, or of a symlink's target. */
  length: u53,
  /** Reading does not change it. */
  atime: Time,
  mtime: Time,
  ctime: Time,
  /** Of a device node. */
  rdev: u32,
  /** Present for exactly the type "file". */
  file: optional(FileState),
  /** Present for exactly the type "directory". */
  directory: optional(DirectoryState),
  /** The size of its extended attributes, names included. Zero if it has none. */
  xattrBytes: u32,
  /** Only in replies that prove a write handle, and under a quota: the length past which the writer must `sync` again. */
  allowance: optional(u53),
  /** Only in replies to `sync`: where the handle stands with the append lease. */
  lease: optional(oneOf(["held", "queued"])),
});
export type Inode = Value<typeof Inode>;

/**
 * Makes a mutation take effect once. A retry, to any service, sends the same id and gets the same result or fault.
 * One too old for its result to be known fails with `OutcomeUnknown`.
 */
export const RequestId = struct({
  session: byteString,
  /** Never reused in the session. */
  sequence: u53,
  /** Whole milliseconds when first sent, on the service's clock: the last `renew`'s `now` plus the time since. */
  issuedAt: u53,
});
export type RequestId = Value<typeof RequestId>;

/** A directory entry that the client believes in. */
export const Step = struct({ parent: u53, name: byteString, inode: u53 });
export type Step = Value<typeof Step>;

/** The cached entries that led here, in any order; may be empty. If one has changed, the answer is `StaleFile`. */
const via = list(Step);

/**
 * The session's write handles on this file that have nothing under way, unreported or failed, and will send nothing
 * before the reply. If they are all the writers, a truncate touches only the chains that hold data to cut.
 * One that no longer exists gives `SessionExpired`.
 */
const quiet = list(u53);

export const place = { parent: u53, name: byteString };
/** `mode` has had the umask applied. A setgid parent overrides `gid`. */
const newEntry = { id: RequestId, ...place, mode: u32, uid: u32, gid: u32, via };

/** The inode and its directory as the change left them, so that neither needs a `getattr`. */
export const Changed = struct({ inode: Inode, parent: Inode });
export type Changed = Value<typeof Changed>;

/**
 * Keeps a file that loses its last name readable, under a new handle, until that is released. The client lists in
 * `only` the files that it has open or is opening, or leaves it out to hold whichever file it turns out to be.
 */
export const Hold = struct({ handle: u53, only: optional(list(u53)) });
export type Hold = Value<typeof Hold>;

/** Who deletes a name. They may restore it, and what one process deleted in a directory comes back with the directory. */
export const Remover = struct({ uid: u32, process: u32 });
export type Remover = Value<typeof Remover>;
/** If absent, root does, and the whole session counts as one process. */
const remover = optional(Remover);

export function metaMethod<Request, Response>(
  id: number,
  name: string,
  request: Layout<Request>,
  response: Layout<Response>,
): Method<Request, Response> {
  return method({ id, name, roles: ROLES, request, response });
}

export type RequestOf<M extends { readonly request: unknown }> = Value<M["request"]>;
export type ResponseOf<M extends { readonly response: unknown }> = Value<M["response"]>;

/** A missing name is `NotFound`. `via` is checked only if the name is missing or a symlink, as no open follows then. */
export const lookup = metaMethod(0x400, "lookup", struct({ ...place, via: optional(via) }), Inode);

/** Walks a path from the root, through symlinks, "." and "..". Only the last name may be missing. */
export const resolve = metaMethod(
  0x401,
  "resolve",
  struct({ path: byteString, followLast: bool }),
  struct({
    /** Where the last name is, or would be. `name` is empty if the path ends at the root, "." or "..". */
    ...place,
    inode: optional(Inode),
    via,
  }),
);

export const getattr = metaMethod(0x402, "getattr", struct({ inode: u53 }), Inode);

/** Sets what is given, and ctime. `sync` first, or an mtime still to be reported will replace this one. */
export const setattr = metaMethod(
  0x403,
  "setattr",
  struct({
    id: RequestId,
    inode: u53,
    mode: optional(u32),
    uid: optional(u32),
    gid: optional(u32),
    atime: optional(Time),
    mtime: optional(Time),
    /** The rest are for a directory. */
    layout: optional(DirectoryLayout),
    /** One with no limit removes the quota. */
    quota: optional(Quota),
    /** Without `ms`, the parent decides again. */
    trash: optional(struct({ ms: optional(u53) })),
  }),
  Inode,
);

/**
 * Makes a file, and opens it for writing if `handle` is given. Without `exclusive` it opens a file that is already
 * there, whose permissions no one has checked; a directory is then `IsDirectory`, and any other type `StaleFile`.
 * If the outcome of this or of `open` stays unknown, release the handle all the same.
 */
export const create = metaMethod(
  0x404,
  "create",
  struct({ ...newEntry, exclusive: bool, truncate: bool, handle: optional(u53) }),
  struct({ inode: Inode, parent: Inode, created: bool }),
);

/** Waits for any truncate under way. Without `write` it stores nothing, needs no release, and takes any type. */
export const open = metaMethod(
  0x405,
  "open",
  struct({ inode: u53, via, write: optional(struct({ id: RequestId, handle: u53, truncate: bool, quiet })) }),
  Inode,
);

/** How far the acknowledged writes of one generation reach. Those that a truncate has since cut are ignored. */
export const Written = struct({ generation: u53, end: u53 });
export type Written = Value<typeof Written>;

/** Commits a write handle's length and mtime. It never shortens the file, and waits for any truncate under way. */
export const sync = metaMethod(
  0x406,
  "sync",
  struct({
    id: RequestId,
    handle: u53,
    written: list(Written),
    /** When the file was last written, if that has not been reported. */
    mtime: optional(Time),
    /** Asks for a `width` of at least this. */
    width: optional(u32),
    /** Asks for an `allowance` of at least this. */
    wanted: optional(u53),
    /** Keeps the append lease, or a place in the queue for it. Without this, either is given up. */
    append: optional(bool),
    /** The writer has left a hole. */
    sparse: optional(bool),
    /** Also releases the handle, in the same commit. */
    close: bool,
  }),
  Inode,
);

/**
 * Ends handles, ignoring unknown ones, so it is safe to repeat. No program need wait for it: gather handles for some
 * tens of milliseconds, so that it does not take a flush from each create.
 */
export const release = metaMethod(
  0x407,
  "release",
  struct({ session: byteString, handles: list(struct({ handle: u53, abandoned: bool })) }),
  nothing,
);

/** Tells the clock for `issuedAt`, in milliseconds. With `session`, also keeps that session's handles alive. */
export const renew = metaMethod(0x408, "renew", struct({ session: optional(byteString) }), struct({ now: u53 }));

/** Sets the length and mtime, and returns once the chains are cut. `sync` the client's own writes first. */
export const truncate = metaMethod(0x409, "truncate", struct({ id: RequestId, inode: u53, length: u53, quiet }), Inode);

export const mkdir = metaMethod(0x40a, "mkdir", struct(newEntry), Changed);

export const DirectoryEntry = struct({
  name: byteString,
  id: u53,
  type: oneOf(INODE_TYPES),
  /** Present if `attributes` was asked for. */
  inode: optional(Inode),
});
export type DirectoryEntry = Value<typeof DirectoryEntry>;

/** The first `limit` names after `after`, in byte order, without "." and "..". Start with an empty `after`. */
export const readdir = metaMethod(
  0x40b,
  "readdir",
  struct({ inode: u53, after: byteString, limit: u32, attributes: bool }),
  struct({ directory: Inode, entries: list(DirectoryEntry), more: bool }),
);

export const RENAME_MODES = ["replace", "noreplace", "exchange"] as const;
export type RenameMode = (typeof RENAME_MODES)[number];

/** Like `link`, it fails with `CrossesQuota` unless the same quota is the nearest at both places. */
export const rename = metaMethod(
  0x40c,
  "rename",
  struct({
    id: RequestId,
    from: struct(place),
    to: struct(place),
    mode: oneOf(RENAME_MODES),
    hold: optional(Hold),
    remover,
    via,
  }),
  struct({
    inode: Inode,
    /** What was at `to`, as the rename left it. */
    displaced: optional(Inode),
    /** The handle in `hold` now exists. */
    held: bool,
    fromParent: Inode,
    toParent: Inode,
  }),
);

export const unlink = metaMethod(
  0x40d,
  "unlink",
  struct({ id: RequestId, ...place, hold: optional(Hold), remover, via }),
  struct({ inode: Inode, parent: Inode, held: bool }),
);

export const rmdir = metaMethod(0x40e, "rmdir", struct({ id: RequestId, ...place, remover, via }), Changed);

export const link = metaMethod(0x40f, "link", struct({ id: RequestId, inode: u53, ...place, via }), Changed);

export const symlink = metaMethod(
  0x410,
  "symlink",
  struct({ id: RequestId, ...place, uid: u32, gid: u32, target: byteString, via }),
  Changed,
);

export const readlink = metaMethod(0x411, "readlink", struct({ inode: u53 }), byteString);

export const mknod = metaMethod(
  0x412,
  "mknod",
  struct({ ...newEntry, type: oneOf(["file", "fifo", "socket", "character", "block"]), rdev: u32 }),
  Changed,
);

/** What one chain is meant to hold of a file: the chunks whose index mod `stripe` is `place`, and a fence. */
export const FileShare = struct({
  inode: u53,
  /** Zero once the file is deleted. */
  length: u53,
  chunkSize: u32,
  stripe: u32,
  place: u32,
  /** The generation below which the chain must refuse updates. Zero for none. */
  fence: u53,
});
export type FileShare = Value<typeof FileShare>;

/**
 * A page of the files that lie on a chain, with or without a name. Start with an empty `from`, and go on while there
 * is a `next`. With `revoke`, for an abandoned chain, their write handles fail from now on with `SessionExpired`, so
 * that no length comes to cover a write which went with the chain. Without it, nothing changes.
 */
export const surveyChain = method({
  id: 0x413,
  name: "surveyChain",
  roles: ["admin"],
  request: struct({ chain: u32, from: byteString, revoke: bool }),
  response: struct({ shares: list(FileShare), next: optional(byteString) }),
});
