import { type ByteString, decodeUtf8, fromByteString } from "../core/bytes.ts";
import type { DirectoryLayout, Inode, InodeType, Time } from "../protocol/meta.ts";

/** What `stat` tells. The names are those of `node:fs`. */
export class Stats {
  readonly ino: number;
  readonly type: InodeType;
  /** The permission bits, without the type. */
  readonly mode: number;
  readonly uid: number;
  readonly gid: number;
  readonly nlink: number;
  readonly size: number;
  readonly atime: Date;
  readonly mtime: Date;
  readonly ctime: Date;
  /** How a file is striped, or what a directory hands down to new files. */
  readonly layout: DirectoryLayout | undefined;

  constructor(inode: Inode) {
    this.ino = inode.id;
    this.type = inode.type;
    this.mode = inode.mode;
    this.uid = inode.uid;
    this.gid = inode.gid;
    this.nlink = inode.nlink;
    this.size = inode.length;
    this.atime = toDate(inode.atime);
    this.mtime = toDate(inode.mtime);
    this.ctime = toDate(inode.ctime);
    const layout = (inode.file ?? inode.directory)?.layout;
    this.layout = layout && { table: layout.table, chunkSize: layout.chunkSize, stripe: layout.stripe };
  }

  isFile(): boolean {
    return this.type === "file";
  }

  isDirectory(): boolean {
    return this.type === "directory";
  }

  isSymbolicLink(): boolean {
    return this.type === "symlink";
  }
}

function toDate({ seconds, nanos }: Time): Date {
  return new Date(seconds * 1000 + Math.floor(nanos / 1e6));
}

/** One name in a directory, with what `lstat` would tell of it. */
export class Entry extends Stats {
  /** Decoded as UTF-8, with U+FFFD for bytes that are not. */
  readonly name: string;
  /** The name exactly. */
  readonly nameBytes: Buffer;
  /** The directory's path as it was passed, then the name. Always leads to this entry. */
  readonly path: Buffer;

  constructor(directory: ByteString, name: ByteString, inode: Inode) {
    super(inode);
    this.name = decodeUtf8(name);
    this.path = fromByteString(joinPath(directory, name));
    this.nameBytes = this.path.subarray(this.path.length - name.length);
  }
}

export function joinPath(directory: ByteString, name: ByteString): ByteString {
  return directory.endsWith("/") ? directory + name : `${directory}/${name}`;
}
