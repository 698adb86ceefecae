/** Decodes what one read of /dev/fuse gives. */
import type { ByteString } from "../core/bytes.ts";
import { Fault } from "../core/errors.ts";
import type { Lock } from "../protocol/locks.ts";
import type { Time } from "../protocol/meta.ts";
import * as abi from "./abi.ts";
import { FATTR, getInt64, IN_HEADER, OPCODE, SETATTR_IN } from "./abi.ts";

export interface Header {
  /** The reply quotes it. */
  readonly unique: number;
  /** The inode, or the directory of the name, that the request is about. */
  readonly node: number;
  readonly uid: number;
  readonly gid: number;
  /** The calling thread, or 0 if it is the kernel's own or outside our PID namespace. */
  readonly thread: number;
}

export interface AttributeChanges {
  readonly mode: number | undefined;
  readonly uid: number | undefined;
  readonly gid: number | undefined;
  readonly size: number | undefined;
  readonly atime: Time | "now" | undefined;
  readonly mtime: Time | "now" | undefined;
  readonly dropPrivileges: boolean;
}

/** The reply to a copy counts in 32 bits. */
const LONGEST_COPY = 2 ** 32 - 2 ** 20;

interface Bodies {
  init: { major: number; minor: number; features: number; features2: number };
  interrupt: { target: number };
  forget: { nodes: readonly { node: number; lookups: number }[] };
  lookup: { name: ByteString };
  getattr: unknown;
  /** A GETATTR with which the kernel finds the end of an open file. */
  measure: { handle: number };
  setattr: AttributeChanges;
  readlink: unknown;
  statfs: unknown;
  symlink: { name: ByteString; target: ByteString };
  mknod: { name: ByteString; mode: number; rdev: number };
  mkdir: { name: ByteString; mode: number };
  unlink: { name: ByteString };
  rmdir: { name: ByteString };
  rename: { name: ByteString; newParent: number; newName: ByteString; flags: number };
  link: { name: ByteString; inode: number };
  create: { name: ByteString; flags: number; mode: number };
  open: { flags: number; dropPrivileges: boolean };
  read: { handle: number; offset: number; size: number; flags: number };
  /** `data` is a view of the message. `writeback` is for pages of a mapping, whose writer is unknown. */
  write: { handle: number; offset: number; data: Buffer; flags: number; writeback: boolean; dropPrivileges: boolean };
  /** `owner` is the closing process, as its locks name it. */
  flush: { handle: number; owner: bigint };
  getlk: { handle: number; lock: Lock };
  setlk: { handle: number; lock: Lock; unlock: boolean; wait: boolean };
  fallocate: { handle: number; offset: number; length: number; mode: number };
  lseek: { handle: number; offset: number; whence: number };
  copy: { handle: number; offset: number; toHandle: number; toOffset: number; length: number };
  fsync: { handle: number };
  release: { handle: number };
  opendir: unknown;
  readdir: { handle: number; offset: number; size: number; plus: boolean };
  releasedir: { handle: number };
  setxattr: { name: ByteString; value: Buffer; flags: number };
  /** A `size` of zero asks how long the answer is. */
  getxattr: { name: ByteString; size: number };
  listxattr: { size: number };
  removexattr: { name: ByteString };
  unsupported: unknown;
  malformed: unknown;
}

export type Operation = keyof Bodies;
export type Request<Op extends Operation = Operation> = {
  [Name in Op]: { readonly op: Name; readonly header: Header } & Readonly<Bodies[Name]>;
}[Op];

/** A buffer that messages are read into, one at a time. */
export class Inbox {
  readonly buffer: Buffer;
  readonly #view: DataView;
  readonly #root: number;
  #length = 0;
  /** Where the part not yet decoded begins. */
  #next = 0;

  /** The kernel has one number for the root of every mount. Requests get `root`, its inode, in place of that. */
  constructor(buffer: Buffer, root: number = abi.ROOT_NODE) {
    this.buffer = buffer;
    this.#root = root;
    this.#view = new DataView(buffer.buffer, buffer.byteOffset, buffer.length);
  }

  /** Decodes the first `length` bytes. Gives undefined if they lack even a header, so that no answer is possible. */
  decode(length: number): Request | undefined {
    if (length < IN_HEADER.SIZE) return undefined;
    this.#length = length;
    this.#next = IN_HEADER.SIZE;
    const header: Header = {
      unique: this.#i64(IN_HEADER.unique),
      node: this.#node(IN_HEADER.nodeid),
      uid: this.#u32(IN_HEADER.uid),
      gid: this.#u32(IN_HEADER.gid),
      thread: this.#u32(IN_HEADER.pid),
    };
    try {
      if (this.#u32(IN_HEADER.len) === length) return this.#body(this.#u32(IN_HEADER.opcode), header);
    } catch (error) {
      if (!(error instanceof Fault)) throw error;
    }
    return { op: "malformed", header };
  }

  #body(opcode: number, header: Header): Request {
    switch (opcode) {
      case OPCODE.READ: {
        const at = this.#take(abi.READ_IN.SIZE);
        const handle = this.#i64(at + abi.READ_IN.fh);
        const offset = this.#i64(at + abi.READ_IN.offset);
        const size = this.#u32(at + abi.READ_IN.size);
        return { op: "read", header, handle, offset, size, flags: this.#u32(at + abi.READ_IN.flags) };
      }
      case OPCODE.WRITE: {
        const at = this.#take(abi.WRITE_IN.SIZE);
        const start = this.#take(this.#u32(at + abi.WRITE_IN.size));
        const writeFlags = this.#u32(at + abi.WRITE_IN.write_flags);
        return {
          op: "write",
          header,
          handle: this.#i64(at + abi.WRITE_IN.fh),
          offset: this.#i64(at + abi.WRITE_IN.offset),
          data: this.buffer.subarray(start, this.#next),
          flags: this.#u32(at + abi.WRITE_IN.flags),
          writeback: (writeFlags & abi.WRITE.CACHE) !== 0,
          dropPrivileges: (writeFlags & abi.WRITE.KILL_SUIDGID) !== 0,
        };
      }
      case OPCODE.LOOKUP:
        return { op: "lookup", header, name: this.#string() };
      case OPCODE.GETATTR: {
        const at = this.#take(abi.GETATTR_IN.SIZE);
        if ((this.#u32(at + abi.GETATTR_IN.getattr_flags) & abi.GETATTR.FH) === 0) return { op: "getattr", header };
        return { op: "measure", header, handle: this.#i64(at + abi.GETATTR_IN.fh) };
      }
      case OPCODE.SETATTR:
        return { op: "setattr", header, ...this.#changes() };
      case OPCODE.OPEN: {
        const at = this.#take(abi.OPEN_IN.SIZE);
        const dropPrivileges = (this.#u32(at + abi.OPEN_IN.open_flags) & abi.OPEN.KILL_SUIDGID) !== 0;
        return { op: "open", header, flags: this.#u32(at + abi.OPEN_IN.flags), dropPrivileges };
      }
      case OPCODE.CREATE: {
        const at = this.#take(abi.CREATE_IN.SIZE);
        const flags = this.#u32(at + abi.CREATE_IN.flags);
        return { op: "create", header, flags, mode: this.#u32(at + abi.CREATE_IN.mode), name: this.#string() };
      }
      case OPCODE.FLUSH: {
        const at = this.#take(abi.FLUSH_IN.SIZE);
        const handle = this.#i64(at + abi.FLUSH_IN.fh);
        return { op: "flush", header, handle, owner: this.#u64(at + abi.FLUSH_IN.lock_owner) };
      }
      case OPCODE.GETLK:
      case OPCODE.SETLK:
      case OPCODE.SETLKW:
        return this.#locking(opcode, header);
      case OPCODE.FALLOCATE: {
        const at = this.#take(abi.FALLOCATE_IN.SIZE);
        const handle = this.#i64(at + abi.FALLOCATE_IN.fh);
        const offset = this.#i64(at + abi.FALLOCATE_IN.offset);
        const length = this.#i64(at + abi.FALLOCATE_IN.length);
        return { op: "fallocate", header, handle, offset, length, mode: this.#u32(at + abi.FALLOCATE_IN.mode) };
      }
      case OPCODE.LSEEK: {
        const at = this.#take(abi.LSEEK_IN.SIZE);
        const handle = this.#i64(at + abi.LSEEK_IN.fh);
        const offset = this.#i64(at + abi.LSEEK_IN.offset);
        return { op: "lseek", header, handle, offset, whence: this.#u32(at + abi.LSEEK_IN.whence) };
      }
      case OPCODE.COPY_FILE_RANGE: {
        const at = this.#take(abi.COPY_FILE_RANGE_IN.SIZE);
        return {
          op: "copy",
          header,
          handle: this.#i64(at + abi.COPY_FILE_RANGE_IN.fh_in),
          offset: this.#i64(at + abi.COPY_FILE_RANGE_IN.off_in),
          toHandle: this.#i64(at + abi.COPY_FILE_RANGE_IN.fh_out),
          toOffset: this.#i64(at + abi.COPY_FILE_RANGE_IN.off_out),
          length: Math.min(this.#i64(at + abi.COPY_FILE_RANGE_IN.len), LONGEST_COPY),
        };
      }
      case OPCODE.FSYNC:
        return { op: "fsync", header, handle: this.#handle(abi.FSYNC_IN) };
      case OPCODE.RELEASE:
        return { op: "release", header, handle: this.#handle(abi.RELEASE_IN) };
      case OPCODE.OPENDIR:
        return { op: "opendir", header };
      case OPCODE.READDIR:
      case OPCODE.READDIRPLUS: {
        const at = this.#take(abi.READ_IN.SIZE);
        const handle = this.#i64(at + abi.READ_IN.fh);
        const offset = this.#i64(at + abi.READ_IN.offset);
        const size = this.#u32(at + abi.READ_IN.size);
        return { op: "readdir", header, handle, offset, size, plus: opcode === OPCODE.READDIRPLUS };
      }
      case OPCODE.RELEASEDIR:
        return { op: "releasedir", header, handle: this.#handle(abi.RELEASE_IN) };
      case OPCODE.READLINK:
        return { op: "readlink", header };
      case OPCODE.STATFS:
        return { op: "statfs", header };
      case OPCODE.SYMLINK:
        return { op: "symlink", header, name: this.#string(), target: this.#string() };
      case OPCODE.MKNOD: {
        const at = this.#take(abi.MKNOD_IN.SIZE);
        const mode = this.#u32(at + abi.MKNOD_IN.mode);
        return { op: "mknod", header, mode, rdev: this.#u32(at + abi.MKNOD_IN.rdev), name: this.#string() };
      }
      case OPCODE.MKDIR: {
        const mode = this.#u32(this.#take(abi.MKDIR_IN.SIZE) + abi.MKDIR_IN.mode);
        return { op: "mkdir", header, mode, name: this.#string() };
      }
      case OPCODE.UNLINK:
        return { op: "unlink", header, name: this.#string() };
      case OPCODE.RMDIR:
        return { op: "rmdir", header, name: this.#string() };
      case OPCODE.RENAME: {
        const newParent = this.#node(this.#take(abi.RENAME_IN.SIZE) + abi.RENAME_IN.newdir);
        return { op: "rename", header, newParent, flags: 0, name: this.#string(), newName: this.#string() };
      }
      case OPCODE.RENAME2: {
        const at = this.#take(abi.RENAME2_IN.SIZE);
        const newParent = this.#node(at + abi.RENAME2_IN.newdir);
        const flags = this.#u32(at + abi.RENAME2_IN.flags);
        return { op: "rename", header, newParent, flags, name: this.#string(), newName: this.#string() };
      }
      case OPCODE.LINK: {
        const inode = this.#i64(this.#take(abi.LINK_IN.SIZE) + abi.LINK_IN.oldnodeid);
        return { op: "link", header, inode, name: this.#string() };
      }
      case OPCODE.SETXATTR: {
        const at = this.#take(abi.SETXATTR_IN.SIZE);
        const name = this.#string();
        const start = this.#take(this.#u32(at + abi.SETXATTR_IN.size));
        const value = Buffer.from(this.buffer.subarray(start, this.#next));
        return { op: "setxattr", header, name, value, flags: this.#u32(at + abi.SETXATTR_IN.flags) };
      }
      case OPCODE.GETXATTR:
      case OPCODE.LISTXATTR: {
        const size = this.#u32(this.#take(abi.GETXATTR_IN.SIZE) + abi.GETXATTR_IN.size);
        if (opcode === OPCODE.LISTXATTR) return { op: "listxattr", header, size };
        return { op: "getxattr", header, size, name: this.#string() };
      }
      case OPCODE.REMOVEXATTR:
        return { op: "removexattr", header, name: this.#string() };
      case OPCODE.FORGET: {
        const lookups = this.#i64(this.#take(abi.FORGET_IN.SIZE) + abi.FORGET_IN.nlookup);
        return { op: "forget", header, nodes: [{ node: header.node, lookups }] };
      }
      case OPCODE.BATCH_FORGET: {
        const count = this.#u32(this.#take(abi.BATCH_FORGET_IN.SIZE) + abi.BATCH_FORGET_IN.count);
        const nodes = [];
        for (let at = this.#take(count * abi.FORGET_ONE.SIZE); at < this.#next; at += abi.FORGET_ONE.SIZE) {
          nodes.push({ node: this.#i64(at + abi.FORGET_ONE.nodeid), lookups: this.#i64(at + abi.FORGET_ONE.nlookup) });
        }
        return { op: "forget", header, nodes };
      }
      case OPCODE.INTERRUPT: {
        const target = this.#i64(this.#take(abi.INTERRUPT_IN.SIZE) + abi.INTERRUPT_IN.unique);
        return { op: "interrupt", header, target };
      }
      case OPCODE.INIT: {
        const at = this.#take(abi.INIT_IN.SIZE);
        const major = this.#u32(at + abi.INIT_IN.major);
        const minor = this.#u32(at + abi.INIT_IN.minor);
        const features = this.#u32(at + abi.INIT_IN.flags);
        const features2 = features & abi.FEATURE.INIT_EXT ? this.#u32(this.#take(Uint32Array.BYTES_PER_ELEMENT)) : 0;
        return { op: "init", header, major, minor, features, features2 };
      }
      default:
        return { op: "unsupported", header };
    }
  }

  #locking(opcode: number, header: Header): Request {
    const at = this.#take(abi.LK_IN.SIZE);
    const handle = this.#i64(at + abi.LK_IN.fh);
    const range = at + abi.LK_IN.lk;
    const type = this.#u32(range + abi.FILE_LOCK.type);
    const lock: Lock = {
      family: this.#u32(at + abi.LK_IN.lk_flags) & abi.LK.FLOCK ? "flock" : "fcntl",
      owner: this.#u64(at + abi.LK_IN.owner),
      exclusive: type === abi.LOCK.WRLCK,
      start: this.#u64(range + abi.FILE_LOCK.start),
      end: this.#u64(range + abi.FILE_LOCK.end),
      pid: this.#u32(range + abi.FILE_LOCK.pid),
    };
    if (opcode === OPCODE.GETLK) return { op: "getlk", header, handle, lock };
    return { op: "setlk", header, handle, lock, unlock: type === abi.LOCK.UNLCK, wait: opcode === OPCODE.SETLKW };
  }

  #changes(): AttributeChanges {
    const at = this.#take(SETATTR_IN.SIZE);
    const valid = this.#u32(at + SETATTR_IN.valid);
    const time = (given: number, now: number, seconds: number, nanos: number): Time | "now" | undefined => {
      if (valid & now) return "now";
      if ((valid & given) === 0) return undefined;
      const clamped = Math.max(Number.MIN_SAFE_INTEGER, Math.min(this.#i64(at + seconds), Number.MAX_SAFE_INTEGER));
      return { seconds: clamped, nanos: this.#u32(at + nanos) };
    };
    return {
      mode: valid & FATTR.MODE ? this.#u32(at + SETATTR_IN.mode) : undefined,
      uid: valid & FATTR.UID ? this.#u32(at + SETATTR_IN.uid) : undefined,
      gid: valid & FATTR.GID ? this.#u32(at + SETATTR_IN.gid) : undefined,
      size: valid & FATTR.SIZE ? this.#i64(at + SETATTR_IN.size) : undefined,
      atime: time(FATTR.ATIME, FATTR.ATIME_NOW, SETATTR_IN.atime, SETATTR_IN.atimensec),
      mtime: time(FATTR.MTIME, FATTR.MTIME_NOW, SETATTR_IN.mtime, SETATTR_IN.mtimensec),
      dropPrivileges: (valid & FATTR.KILL_SUIDGID) !== 0,
    };
  }

  #handle(layout: { readonly fh: number; readonly SIZE: number }): number {
    return this.#i64(this.#take(layout.SIZE) + layout.fh);
  }

  /** Ends with a zero byte. */
  #string(): ByteString {
    let end = this.#next;
    while (end < this.#length && this.buffer[end] !== 0) end++;
    return this.buffer.toString("latin1", this.#take(end + 1 - this.#next), end);
  }

  /** Returns where the next `length` bytes are. */
  #take(length: number): number {
    if (length > this.#length - this.#next) throw new Fault("Malformed", "a request from the kernel ends too soon");
    this.#next += length;
    return this.#next - length;
  }

  #node(at: number): number {
    const node = this.#i64(at);
    return node === abi.ROOT_NODE ? this.#root : node;
  }

  #u32(at: number): number {
    return this.#view.getUint32(at, true);
  }

  #u64(at: number): bigint {
    return this.#view.getBigUint64(at, true);
  }

  #i64(at: number): number {
    return getInt64(this.#view, at);
  }
}
