/** System calls by path, for a model test to make on any directory. Each gives what it saw, or throws an errno. */
import { createHash } from "node:crypto";
import * as fs from "node:fs";
import { checked, declare, ERRNO, errnoName } from "../../src/sys/libc.ts";
import type { SeededRandom } from "../sim/random.ts";

const { O_APPEND, O_CREAT, O_EXCL, O_RDONLY, O_RDWR, O_TRUNC, O_WRONLY } = fs.constants;
const AT_FDCWD = -100;
const MiB = 2 ** 20;
/** Allocate; keep the size; punch; zero; zero and keep the size. */
const FALLOCATE_MODES = [0, 1, 3, 16, 17];

function native(prototype: string) {
  const call = declare(prototype);
  return (...args) => {
    let result = checked(call(...args));
    // These may be V8's doing: see `checked`. A call that failed changed nothing, so it can be made again.
    if (result === -ERRNO.EIO || result === -ERRNO.EAGAIN) result = checked(call(...args));
    if (result < 0) throw Object.assign(new Error(prototype), { code: errnoName(result) });
    return result;
  };
}

const renameat2 = native("int renameat2(int, str, int, str, unsigned int)");
const truncate = native("int truncate(str, long)");
const fallocate = native("int fallocate(int, int, long, long)");
const copyRange = native("long copy_file_range(int, void *, int, void *, size_t, unsigned int)");
const setxattr = native("int setxattr(str, str, void *, size_t, int)");
const getxattr = native("long getxattr(str, str, void *, size_t)");
const listxattr = native("long listxattr(str, void *, size_t)");
const removexattr = native("int removexattr(str, str)");

function opened(path: string, flags: number, use) {
  const fd = fs.openSync(path, flags, 0o640);
  try {
    return use(fd);
  } finally {
    fs.closeSync(fd);
  }
}

const digest = (data: Buffer) => `${data.length} ${createHash("sha1").update(data).digest("hex")}`;

function attributes(stats: fs.Stats) {
  const { mode, uid, gid, nlink, size } = stats;
  // File systems differ in what they make of a directory's size and links.
  return stats.isDirectory() ? { mode, uid, gid } : { mode, uid, gid, nlink, size };
}

function xattrsOf(path: string) {
  const buffer = Buffer.alloc(4096);
  const names = buffer.toString("latin1", 0, listxattr(path, buffer, buffer.length)).split("\0");
  return names
    .filter((name) => name.startsWith("user."))
    .sort()
    .map((name) => `${name}=${buffer.toString("hex", 0, getxattr(path, name, buffer, buffer.length))}`);
}

/** All that lies below a directory, with the names of one file numbered alike. */
export function describeTree(root: string, path = "", files = new Map()) {
  return fs
    .readdirSync(root + path)
    .sort()
    .flatMap((name) => {
      const full = `${root}${path}/${name}`;
      const stats = fs.lstatSync(full);
      const facts = { path: `${path}/${name}`, file: files.getOrInsert(stats.ino, files.size), ...attributes(stats) };
      if (stats.isSymbolicLink()) return [{ ...facts, target: fs.readlinkSync(full) }];
      if (stats.isFile()) return [{ ...facts, xattrs: xattrsOf(full), data: digest(fs.readFileSync(full)) }];
      return [{ ...facts, xattrs: xattrsOf(full) }, ...describeTree(root, facts.path, files)];
    });
}

export interface Call {
  readonly label: string;
  /** It opens its paths, and so may never be stale. */
  readonly opens: boolean;
  readonly changes: boolean;
  run(root: string): unknown;
}

/** `typed` keeps each name to one type of file, and leaves out symbolic links. */
export function drawCall(random: SeededRandom, typed: boolean): Call {
  const directory = () => Array.from({ length: random.pick([0, 0, 1, 1, 2]) }, () => `/${random.pick(["d", "e"])}`);
  const named = (names: string) => [...directory(), `/${random.pick([...(typed ? names : "defg")])}`].join("");
  const [file, dir] = [named("fg"), named("de")];
  // The kernel answers a rename or link of a name to itself from its cache.
  const unlike = (first: string, path: string) => (typed && path === first ? `${path}2` : path);
  const otherFile = unlike(file, named("fg"));
  const [a, b] = random.chance(0.7) ? [file, otherFile] : [dir, unlike(dir, named("de"))];
  const place = () => random.pick([0, 4096, MiB]) + random.below(random.pick([1, 5000]));
  const [offset, length] = [place(), 1 + random.below(random.pick([100, 9000, 70_000]))];
  const data = random.buffer(length);
  const writing = random.pick([O_WRONLY, O_RDWR]) | random.pick([O_CREAT, O_CREAT, O_CREAT | O_TRUNC, O_TRUNC, 0]);
  const [flags, mode, seconds] = [random.below(3), random.pick(FALLOCATE_MODES), random.below(2 ** 31)];
  const xattr = `user.${random.pick(["a", "b"])}`;
  const target = random.pick(["d", "f", "g", "d/f", "e/d"]);

  const opening = {
    read: (root) => opened(root + a, O_RDONLY, (fd) => [attributes(fs.fstatSync(fd)), digest(fs.readFileSync(fd))]),
    list: (root) => fs.readdirSync(root + dir).sort(),
  };
  const writes = {
    write: (root) => opened(root + file, writing, (fd) => fs.writeSync(fd, data, 0, length, offset)),
    append: (root) => opened(root + file, writing | O_APPEND, (fd) => fs.writeSync(fd, data)),
    fallocate: (root) => opened(root + file, writing, (fd) => fallocate(fd, mode, offset, length)),
    copy: (root) =>
      opened(root + otherFile, O_RDONLY, (from) =>
        opened(root + file, O_WRONLY | O_CREAT, (to) => {
          if (fs.fstatSync(from).ino === fs.fstatSync(to).ino) return "same";
          const [source, destination] = [0, offset].map((at) => BigInt64Array.of(BigInt(at)));
          for (let left = length, copied = 1; left > 0 && copied > 0; left -= copied) {
            copied = copyRange(from, source, to, destination, left, 0);
          }
          return String(destination);
        }),
      ),
  };
  const changes = {
    create: (root) => opened(root + file, O_WRONLY | O_CREAT | O_EXCL, () => {}),
    mkdir: (root) => fs.mkdirSync(root + dir, 0o750),
    rmdir: (root) => fs.rmdirSync(root + dir),
    unlink: (root) => fs.unlinkSync(root + file),
    rename: (root) => renameat2(AT_FDCWD, root + a, AT_FDCWD, root + b, flags),
    link: (root) => fs.linkSync(root + file, root + otherFile),
    truncate: (root) => truncate(root + file, offset),
    chmod: (root) => fs.chmodSync(root + a, 0o700 | (seconds & 0o77)),
    utimes: (root) => [fs.utimesSync(root + a, seconds, seconds), fs.statSync(root + a).mtimeMs],
    setxattr: (root) => setxattr(root + a, xattr, data, length % 50, flags),
    removexattr: (root) => removexattr(root + a, xattr),
    ...(!typed && { symlink: (root) => fs.symlinkSync(target, root + file) }),
  };
  const looks = typed
    ? {}
    : {
        stat: (root) => attributes(fs.statSync(root + a)),
        lstat: (root) => attributes(fs.lstatSync(root + a)),
        readlink: (root) => fs.readlinkSync(root + a),
        xattrs: (root) => xattrsOf(root + a),
      };
  const all = { ...opening, ...writes, ...changes, ...looks };
  const name = random.pick([...Object.keys(all), "mkdir", "mkdir", "write", "read", "read", "rename", "rename"]);
  return {
    label: `${name} ${JSON.stringify({ file, otherFile, dir, a, b, offset, length, writing, flags, mode })}`,
    opens: name in opening || name in writes,
    changes: name in writes || name in changes,
    run: all[name],
  };
}
