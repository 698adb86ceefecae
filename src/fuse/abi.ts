/**
 * The kernel's FUSE protocol, as far as the mount speaks it. Structures and fields keep the names that they have in
 * linux/fuse.h, and a test holds them against that header.
 */

export const MAJOR = 7;
export const MINOR = 38;
/** Linux 4.0. Since then, no structure read or written here has changed, other than by growing at its end. */
export const OLDEST_MINOR = 23;

export const ROOT_NODE = 1;

type Offsets<Fields> = { readonly [Name in keyof Fields | "SIZE"]: number };

/** Turns the widths of a structure's fields into their offsets, and its `SIZE`. Names from `_` on are padding. */
function struct<Fields extends Record<string, number>>(widths: Fields): Offsets<Fields> {
  let size = 0;
  const offsets = Object.entries(widths).map(([name, width]) => {
    size += width;
    return [name, size - width];
  });
  return Object.fromEntries([...offsets, ["SIZE", size]]);
}

export const IN_HEADER = struct({ len: 4, opcode: 4, unique: 8, nodeid: 8, uid: 4, gid: 4, pid: 4, _: 4 });
export const OUT_HEADER = struct({ len: 4, error: 4, unique: 8 });

export const INIT_IN = struct({ major: 4, minor: 4, max_readahead: 4, flags: 4 });
export const FORGET_IN = struct({ nlookup: 8 });
export const BATCH_FORGET_IN = struct({ count: 4, _: 4 });
export const FORGET_ONE = struct({ nodeid: 8, nlookup: 8 });
export const INTERRUPT_IN = struct({ unique: 8 });
export const GETATTR_IN = struct({ getattr_flags: 4, _: 4, fh: 8 });
export const MKNOD_IN = struct({ mode: 4, rdev: 4, _: 8 });
export const MKDIR_IN = struct({ mode: 4, _: 4 });
export const RENAME_IN = struct({ newdir: 8 });
export const RENAME2_IN = struct({ newdir: 8, flags: 4, _: 4 });
export const LINK_IN = struct({ oldnodeid: 8 });
export const OPEN_IN = struct({ flags: 4, open_flags: 4 });
export const CREATE_IN = struct({ flags: 4, mode: 4, _: 8 });
export const READ_IN = struct({ fh: 8, offset: 8, size: 4, read_flags: 4, lock_owner: 8, flags: 4, _: 4 });
export const WRITE_IN = struct({ fh: 8, offset: 8, size: 4, write_flags: 4, lock_owner: 8, flags: 4, _: 4 });
export const FLUSH_IN = struct({ fh: 8, _: 8, lock_owner: 8 });
export const FILE_LOCK = struct({ start: 8, end: 8, type: 4, pid: 4 });
export const LK_IN = struct({ fh: 8, owner: 8, lk: FILE_LOCK.SIZE, lk_flags: 4, _: 4 });
export const FALLOCATE_IN = struct({ fh: 8, offset: 8, length: 8, mode: 4, _: 4 });
export const LSEEK_IN = struct({ fh: 8, offset: 8, whence: 4, _: 4 });
export const COPY_FILE_RANGE_IN = struct({ fh_in: 8, off_in: 8, nodeid_out: 8, fh_out: 8, off_out: 8, len: 8, _: 8 });
export const FSYNC_IN = struct({ fh: 8, _: 8 });
export const RELEASE_IN = struct({ fh: 8, _: 16 });
/** Without FUSE_SETXATTR_EXT, the kernel sends these fields alone. The name and the value follow. */
export const SETXATTR_IN = struct({ size: 4, flags: 4 });
export const GETXATTR_IN = struct({ size: 4, _: 4 });
export const SETATTR_IN = struct({
  valid: 4,
  _: 4,
  fh: 8,
  size: 8,
  lock_owner: 8,
  atime: 8,
  mtime: 8,
  ctime: 8,
  atimensec: 4,
  mtimensec: 4,
  ctimensec: 4,
  mode: 4,
  _2: 4,
  uid: 4,
  gid: 4,
  _3: 4,
});

export const INIT_OUT = struct({
  major: 4,
  minor: 4,
  max_readahead: 4,
  flags: 4,
  max_background: 2,
  congestion_threshold: 2,
  max_write: 4,
  time_gran: 4,
  max_pages: 2,
  _: 2,
  flags2: 4,
  _2: 28,
});
export const ATTR = struct({
  ino: 8,
  size: 8,
  blocks: 8,
  atime: 8,
  mtime: 8,
  ctime: 8,
  atimensec: 4,
  mtimensec: 4,
  ctimensec: 4,
  mode: 4,
  nlink: 4,
  uid: 4,
  gid: 4,
  rdev: 4,
  blksize: 4,
  _: 4,
});
export const ATTR_OUT = struct({ attr_valid: 8, attr_valid_nsec: 4, _: 4, attr: ATTR.SIZE });
export const ENTRY_OUT = struct({
  nodeid: 8,
  generation: 8,
  entry_valid: 8,
  attr_valid: 8,
  entry_valid_nsec: 4,
  attr_valid_nsec: 4,
  attr: ATTR.SIZE,
});
export const OPEN_OUT = struct({ fh: 8, open_flags: 4, _: 4 });
export const WRITE_OUT = struct({ size: 4, _: 4 });
export const GETXATTR_OUT = struct({ size: 4, _: 4 });
export const LSEEK_OUT = struct({ offset: 8 });
export const KSTATFS = struct({
  blocks: 8,
  bfree: 8,
  bavail: 8,
  files: 8,
  ffree: 8,
  bsize: 4,
  namelen: 4,
  frsize: 4,
  _: 28,
});
/** The name follows, padded to `RECORD_ALIGNMENT`. In a READDIRPLUS reply, an `ENTRY_OUT` comes before each. */
export const DIRENT = struct({ ino: 8, off: 8, namelen: 4, type: 4 });
export const RECORD_ALIGNMENT = 8;
/** The name follows, with a zero byte. */
export const NOTIFY_INVAL_ENTRY_OUT = struct({ parent: 8, namelen: 4, _: 4 });
export const NOTIFY_INVAL_INODE_OUT = struct({ ino: 8, off: 8, len: 8 });

export const OPCODE = {
  LOOKUP: 1,
  FORGET: 2,
  GETATTR: 3,
  SETATTR: 4,
  READLINK: 5,
  SYMLINK: 6,
  MKNOD: 8,
  MKDIR: 9,
  UNLINK: 10,
  RMDIR: 11,
  RENAME: 12,
  LINK: 13,
  OPEN: 14,
  READ: 15,
  WRITE: 16,
  STATFS: 17,
  RELEASE: 18,
  FSYNC: 20,
  SETXATTR: 21,
  GETXATTR: 22,
  LISTXATTR: 23,
  REMOVEXATTR: 24,
  FLUSH: 25,
  INIT: 26,
  OPENDIR: 27,
  READDIR: 28,
  RELEASEDIR: 29,
  GETLK: 31,
  SETLK: 32,
  SETLKW: 33,
  CREATE: 35,
  INTERRUPT: 36,
  BATCH_FORGET: 42,
  FALLOCATE: 43,
  READDIRPLUS: 44,
  RENAME2: 45,
  LSEEK: 46,
  COPY_FILE_RANGE: 47,
} as const;

export const NOTIFY = { INVAL_INODE: 2, INVAL_ENTRY: 3 } as const;

/** `flags` of INIT. */
export const FEATURE = {
  ASYNC_READ: 1 << 0,
  POSIX_LOCKS: 1 << 1,
  ATOMIC_O_TRUNC: 1 << 3,
  BIG_WRITES: 1 << 5,
  FLOCK_LOCKS: 1 << 10,
  DO_READDIRPLUS: 1 << 13,
  READDIRPLUS_AUTO: 1 << 14,
  ASYNC_DIO: 1 << 15,
  PARALLEL_DIROPS: 1 << 18,
  MAX_PAGES: 1 << 22,
  CACHE_SYMLINKS: 1 << 23,
  HANDLE_KILLPRIV_V2: 1 << 28,
  INIT_EXT: 1 << 30,
} as const;

/** `flags2` of INIT: bits 32 and up of the features. This one is from Linux 6.6. */
export const FEATURE2 = { DIRECT_IO_ALLOW_MMAP: 1 << 4 } as const;

/** `getattr_flags` of GETATTR. */
export const GETATTR = { FH: 1 << 0 } as const;

/** `valid` of SETATTR. */
export const FATTR = {
  MODE: 1 << 0,
  UID: 1 << 1,
  GID: 1 << 2,
  SIZE: 1 << 3,
  ATIME: 1 << 4,
  MTIME: 1 << 5,
  ATIME_NOW: 1 << 7,
  MTIME_NOW: 1 << 8,
  KILL_SUIDGID: 1 << 11,
} as const;

/** `open_flags` of an OPEN request, and of its reply. */
export const OPEN = { KILL_SUIDGID: 1 << 0 } as const;
export const FOPEN = { DIRECT_IO: 1 << 0, KEEP_CACHE: 1 << 1, NOFLUSH: 1 << 5 } as const;

/** `write_flags` of WRITE. */
export const WRITE = { CACHE: 1 << 0, KILL_SUIDGID: 1 << 2 } as const;

/** `lk_flags` of SETLK, and a lock's `type`, from linux/fcntl.h. */
export const LK = { FLOCK: 1 << 0 } as const;
export const LOCK = { RDLCK: 0, WRLCK: 1, UNLCK: 2 } as const;

/** `mode` of FALLOCATE, from linux/falloc.h. */
export const FALLOC = { KEEP_SIZE: 0x01, PUNCH_HOLE: 0x02, ZERO_RANGE: 0x10 } as const;

/** `whence` of LSEEK, from linux/fs.h. The only other that is sent is SEEK_HOLE. */
export const SEEK = { DATA: 3 } as const;

/** Requests to the device itself. */
export const DEV_IOC = { CLONE: 0x8004e500 } as const;

/** `flags` of RENAME2, from linux/fs.h. */
export const RENAME = { NOREPLACE: 1 << 0, EXCHANGE: 1 << 1 } as const;

/** `flags` of SETXATTR, from linux/xattr.h. */
export const XATTR = { CREATE: 1 << 0, REPLACE: 1 << 1 } as const;

const TWO_TO_32 = 2 ** 32;

/** Exact within 2^53 of zero. Ids and handles stay there because we choose them; offsets beyond it are refused. */
export function getInt64(view: DataView, at: number): number {
  return view.getInt32(at + 4, true) * TWO_TO_32 + view.getUint32(at, true);
}

export function setInt64(view: DataView, at: number, value: number): void {
  view.setUint32(at, value >>> 0, true);
  view.setInt32(at + 4, Math.floor(value / TWO_TO_32), true);
}
