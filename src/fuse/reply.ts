/** Encodes the bodies of replies. */
import { constants } from "node:fs";
import { type ByteString, KiB, MiB } from "../core/bytes.ts";
import { type Inode, type InodeType, MAX_NAME_LENGTH, type Time } from "../protocol/meta.ts";
import * as abi from "./abi.ts";
import { ATTR, ATTR_OUT, DIRENT, ENTRY_OUT, INIT_OUT, KSTATFS, setInt64 } from "./abi.ts";

export const MAX_BODY_LENGTH = 128 * KiB;
/** The largest read or write. */
export const MAX_TRANSFER = MiB;

const SMALLEST_PAGE = 4 * KiB;
const SECTOR = 512;
/** The unit of statfs. */
const BLOCK = 4 * KiB;
/** Programs size their buffers by it. More would make each small read through stdio fetch far more than it wants. */
const PREFERRED_IO = 128 * KiB;
/** A `d_type` is the type bits of a mode, shifted down. */
const TYPE_SHIFT = 12;

export const TYPE_BITS: Readonly<Record<InodeType, number>> = {
  file: constants.S_IFREG,
  directory: constants.S_IFDIR,
  symlink: constants.S_IFLNK,
  fifo: constants.S_IFIFO,
  socket: constants.S_IFSOCK,
  character: constants.S_IFCHR,
  block: constants.S_IFBLK,
};

export interface Settings {
  readonly features: number;
  readonly features2: number;
  readonly readAhead: number;
  readonly maxBackground: number;
}

export interface Room {
  readonly total: number;
  readonly free: number;
}

export function direntLength(name: ByteString): number {
  return DIRENT.SIZE + Math.ceil(name.length / abi.RECORD_ALIGNMENT) * abi.RECORD_ALIGNMENT;
}

/** Holes count too. But tar and cp look for them only in a file with too few sectors, and take one with none for zeros. */
function sectorsOf({ length, file }: Inode): number {
  if (!file?.sparse || length <= SECTOR) return Math.ceil(length / SECTOR);
  return Math.max(1, Math.floor(length / SECTOR) - 1);
}

/** One body, reused: each method appends a structure, and `take` ends it. Nothing may be awaited in between. */
export class Body {
  readonly #buffer = Buffer.alloc(MAX_BODY_LENGTH);
  readonly #view = new DataView(this.#buffer.buffer, this.#buffer.byteOffset, MAX_BODY_LENGTH);
  readonly #generationOf: (directory: number) => number;
  #length = 0;

  constructor(generationOf: (directory: number) => number) {
    this.#generationOf = generationOf;
  }

  get length(): number {
    return this.#length;
  }

  /** Good until the next body is begun. */
  take(): Buffer {
    const bytes = this.#buffer.subarray(0, this.#length);
    this.#length = 0;
    return bytes;
  }

  init({ features, features2, readAhead, maxBackground }: Settings): this {
    const at = this.#claim(INIT_OUT.SIZE);
    this.#u32(at + INIT_OUT.major, abi.MAJOR);
    this.#u32(at + INIT_OUT.minor, abi.MINOR);
    this.#u32(at + INIT_OUT.max_readahead, readAhead);
    this.#u32(at + INIT_OUT.flags, features);
    this.#u32(at + INIT_OUT.flags2, features2);
    this.#u32(at + INIT_OUT.max_write, MAX_TRANSFER);
    this.#u32(at + INIT_OUT.time_gran, 1);
    this.#view.setUint16(at + INIT_OUT.max_background, maxBackground, true);
    this.#view.setUint16(at + INIT_OUT.congestion_threshold, maxBackground, true);
    this.#view.setUint16(at + INIT_OUT.max_pages, MAX_TRANSFER / SMALLEST_PAGE, true);
    return this;
  }

  /** The kernel may keep the name for `nameMs`, and the attributes for `attributesMs`. */
  entry(inode: Inode, nameMs: number, attributesMs: number): this {
    const at = this.#claim(ENTRY_OUT.SIZE);
    this.#i64(at + ENTRY_OUT.nodeid, inode.id);
    if (inode.type === "directory") this.#i64(at + ENTRY_OUT.generation, this.#generationOf(inode.id));
    this.#duration(at + ENTRY_OUT.entry_valid, at + ENTRY_OUT.entry_valid_nsec, nameMs);
    this.#duration(at + ENTRY_OUT.attr_valid, at + ENTRY_OUT.attr_valid_nsec, attributesMs);
    this.#attr(at + ENTRY_OUT.attr, inode);
    return this;
  }

  /** In READDIRPLUS: a name that comes without attributes, and does not count as a lookup. */
  blankEntry(): this {
    this.#claim(ENTRY_OUT.SIZE);
    return this;
  }

  attributes(inode: Inode, validMs: number): this {
    const at = this.#claim(ATTR_OUT.SIZE);
    this.#duration(at + ATTR_OUT.attr_valid, at + ATTR_OUT.attr_valid_nsec, validMs);
    this.#attr(at + ATTR_OUT.attr, inode);
    return this;
  }

  opened(handle: number, flags: number): this {
    const at = this.#claim(abi.OPEN_OUT.SIZE);
    this.#i64(at + abi.OPEN_OUT.fh, handle);
    this.#u32(at + abi.OPEN_OUT.open_flags, flags);
    return this;
  }

  written(length: number): this {
    this.#u32(this.#claim(abi.WRITE_OUT.SIZE) + abi.WRITE_OUT.size, length);
    return this;
  }

  valueLength(length: number): this {
    this.#u32(this.#claim(abi.GETXATTR_OUT.SIZE) + abi.GETXATTR_OUT.size, length);
    return this;
  }

  offset(offset: number): this {
    this.#i64(this.#claim(abi.LSEEK_OUT.SIZE) + abi.LSEEK_OUT.offset, offset);
    return this;
  }

  /** `end` is the last byte. A lock's offsets need not lie in any file, so they keep all their bits. */
  lock(start: bigint, end: bigint, type: number, pid: number): this {
    const at = this.#claim(abi.FILE_LOCK.SIZE);
    this.#view.setBigUint64(at + abi.FILE_LOCK.start, start, true);
    this.#view.setBigUint64(at + abi.FILE_LOCK.end, end, true);
    this.#u32(at + abi.FILE_LOCK.type, type);
    this.#u32(at + abi.FILE_LOCK.pid, pid);
    return this;
  }

  /** `next` is the offset at which the listing goes on after this name. */
  dirent(name: ByteString, id: number, type: InodeType, next: number): this {
    const at = this.#claim(direntLength(name));
    this.#i64(at + DIRENT.ino, id);
    this.#i64(at + DIRENT.off, next);
    this.#u32(at + DIRENT.namelen, name.length);
    this.#u32(at + DIRENT.type, TYPE_BITS[type] >> TYPE_SHIFT);
    this.#buffer.write(name, at + DIRENT.SIZE, "latin1");
    return this;
  }

  /** `df` takes what is used from `bytes`, and shows `available` as what is left. */
  space(bytes: Room, available: number, inodes: Room): this {
    const at = this.#claim(KSTATFS.SIZE);
    this.#i64(at + KSTATFS.blocks, Math.floor(bytes.total / BLOCK));
    this.#i64(at + KSTATFS.bfree, Math.floor(bytes.free / BLOCK));
    this.#i64(at + KSTATFS.bavail, Math.floor(available / BLOCK));
    this.#i64(at + KSTATFS.files, inodes.total);
    this.#i64(at + KSTATFS.ffree, inodes.free);
    this.#u32(at + KSTATFS.bsize, BLOCK);
    this.#u32(at + KSTATFS.frsize, BLOCK);
    this.#u32(at + KSTATFS.namelen, MAX_NAME_LENGTH);
    return this;
  }

  #attr(at: number, inode: Inode): void {
    this.#i64(at + ATTR.ino, inode.id);
    this.#i64(at + ATTR.size, inode.length);
    this.#i64(at + ATTR.blocks, sectorsOf(inode));
    this.#time(at + ATTR.atime, at + ATTR.atimensec, inode.atime);
    this.#time(at + ATTR.mtime, at + ATTR.mtimensec, inode.mtime);
    this.#time(at + ATTR.ctime, at + ATTR.ctimensec, inode.ctime);
    this.#u32(at + ATTR.mode, TYPE_BITS[inode.type] | inode.mode);
    this.#u32(at + ATTR.nlink, inode.nlink);
    this.#u32(at + ATTR.uid, inode.uid);
    this.#u32(at + ATTR.gid, inode.gid);
    this.#u32(at + ATTR.rdev, inode.rdev);
    this.#u32(at + ATTR.blksize, PREFERRED_IO);
  }

  #time(secondsAt: number, nanosAt: number, time: Time): void {
    this.#i64(secondsAt, time.seconds);
    this.#u32(nanosAt, time.nanos);
  }

  #duration(secondsAt: number, nanosAt: number, ms: number): void {
    this.#i64(secondsAt, Math.floor(ms / 1000));
    this.#u32(nanosAt, (ms % 1000) * 1e6);
  }

  /** Returns where the next `length` bytes go, and clears them. */
  #claim(length: number): number {
    const at = this.#length;
    this.#length += length;
    this.#buffer.fill(0, at, this.#length);
    return at;
  }

  #u32(at: number, value: number): void {
    this.#view.setUint32(at, value, true);
  }

  #i64(at: number, value: number): void {
    setInt64(this.#view, at, value);
  }
}
