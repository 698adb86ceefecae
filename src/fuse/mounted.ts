/** A program's side of a mount's desk: local paths, with the rights of the calling user. Its calls block. */
import { randomBytes } from "node:crypto";
import * as fs from "node:fs";
import { posix } from "node:path";
import { type ByteString, fromByteString, NO_BYTES, toByteString } from "../core/bytes.ts";
import { Fault, isFault, isFaultCode } from "../core/errors.ts";
import { decode } from "../core/layout.ts";
import { type Path, pathBytes } from "../files/arguments.ts";
import { type Errand, removeTree } from "../files/errands.ts";
import { faultOfErrno, naming } from "../files/path-fault.ts";
import { Steward } from "../files/steward.ts";
import * as libc from "../sys/libc.ts";
import { ERRNO } from "../sys/libc.ts";
import { BYTES_PER_ADD, BYTES_PER_READ, deskName, encodeRequest, Outcome, TICKET_BYTES } from "./desk-protocol.ts";
import { MOUNT_TYPE, type MountEntry, readMountTable } from "./mount-table.ts";

/** Opens a path without reading it, so it needs no permission on the file itself. */
const O_PATH = 0o10000000;

export const NOT_ON_MOUNT = "it is a local path, on no Catena mount";

/** Whatever Catena mounts this process sees. */
export class Mounted extends Steward {
  constructor() {
    super({
      run: async (path, errand, request) => onMount(path, (at) => exchange(at, errand, request)),
      locate: async (path) => locate(path),
    });
  }

  stat(path: Path): Promise<{ ino: number }> {
    return naming("stat", [path], async () => onMount(pathBytes(path), (at) => fs.statSync(at)));
  }

  /** As the library's `rm`. */
  rm(path: Path, { recursive = false, force = false } = {}): Promise<void> {
    return naming("remove", [path], async () => {
      try {
        remove(pathBytes(path), recursive);
      } catch (error) {
        if (!(force && isFault(error, "NotFound"))) throw error;
        // What is missing from another file system is still refused.
        onNearestDirectory(pathBytes(path), () => {});
      }
    });
  }
}

export function isOnMount(path: ByteString): boolean {
  try {
    return onMount(path, () => true);
  } catch (error) {
    if (isFault(error, "Unsupported")) return false;
    throw error;
  }
}

function remove(path: ByteString, recursive: boolean): void {
  const name = posix.basename(path);
  if (name === "" || name === "." || name === "..") throw new Fault("Invalid", '"/", "." and ".." cannot be removed');
  try {
    onMount(posix.dirname(path), (parent) => {
      const entry = fromByteString(`${parent}/${name}`);
      if (!fs.lstatSync(entry).isDirectory()) {
        if (path.endsWith("/")) throw new Fault("NotDirectory", "only a directory's path may end in a slash");
        return fs.unlinkSync(entry);
      }
      if (!recursive) throw new Fault("IsDirectory", "it is a directory; remove it recursively");
      exchange(parent, removeTree, { name });
      // The mount cannot drop the kernel's entry itself, as that waits for a lock which a request to it may hold.
      lookUpAfresh(entry);
    });
  } catch (error) {
    const isTop =
      isFault(error, "Unsupported") &&
      !fs.lstatSync(fromByteString(path), { throwIfNoEntry: false })?.isSymbolicLink() &&
      locate(path).way === "";
    throw isTop ? new Fault("InUse", "it is a mount point; remove what is in it, or unmount it") : error;
  }
}

/** Symlinks are followed as far as the path leads to a directory. The rest of it is taken as it is. */
function locate(path: ByteString): { top: ByteString; way: ByteString } {
  return onNearestDirectory(path, (at, mount, missing) => ({
    top: mount.path,
    way: [posix.relative(mount.path, pathOf(at)), ...missing].filter(Boolean).join("/"),
  }));
}

function pathOf(directory: string): ByteString {
  const path = toByteString(fs.readlinkSync(directory, "buffer"));
  const { nlink, dev, ino } = fs.statSync(directory);
  // A shell may still sit in a directory that has been deleted.
  if (nlink === 0) return path.replace(/ \(deleted\)$/, "");
  // Or in one that another mount has moved. The kernel goes on giving its old path, which may now be another's.
  try {
    const there = onMount(path, (at) => fs.statSync(at));
    if (there.dev === dev && there.ino === ino) return path;
  } catch (error) {
    if (isFault(error, "AccessDenied")) return path;
    if (!isMissing(error)) throw error;
  }
  throw new Fault("StaleFile", "the directory has been moved or removed; give a full path");
}

function isMissing(error: unknown): boolean {
  return isFault(error, "NotFound") || isFault(error, "NotDirectory") || isFault(error, "SymlinkLoop");
}

/** `use` also gets the names of the path that lie past the last directory on it. */
function onNearestDirectory<T>(path: ByteString, use: (at: string, mount: MountEntry, missing: ByteString[]) => T): T {
  const missing: ByteString[] = [];
  for (let known = path; ; known = posix.dirname(known)) {
    try {
      return onMount(known, (at, mount) => use(at, mount, missing), fs.constants.O_DIRECTORY);
    } catch (error) {
      if (!isMissing(error) || known === posix.dirname(known)) throw error;
      missing.unshift(posix.basename(known));
    }
  }
}

/** `use` gets a path that stays with the file, whatever is renamed meanwhile. */
function onMount<T>(path: ByteString, use: (at: string, mount: MountEntry) => T, flags = 0): T {
  let fd: number | undefined;
  try {
    // An open with O_PATH never reaches the mount, so nothing else would check the cached names.
    lookUpAfresh(fromByteString(path));
    fd = fs.openSync(fromByteString(path), O_PATH | flags);
    const id = Number(/^mnt_id:\s*(\d+)/m.exec(fs.readFileSync(`/proc/self/fdinfo/${fd}`, "latin1"))?.[1]);
    const mount = readMountTable("latin1").find((entry) => entry.id === id);
    if (mount?.type !== MOUNT_TYPE) {
      throw new Fault("Unsupported", NOT_ON_MOUNT);
    }
    return use(`/proc/self/fd/${fd}`, mount);
  } catch (error) {
    const { errno } = error as NodeJS.ErrnoException;
    throw errno === undefined ? error : refusal(errno);
  } finally {
    if (fd !== undefined) fs.closeSync(fd);
  }
}

function lookUpAfresh(path: Buffer): void {
  libc.getxattr(path, deskName({ verb: "stale", ticket: newTicket() }), NO_BYTES);
}

function exchange<Request, Response>(at: string, errand: Errand<Request, Response>, request: Request): Response {
  const [path, ticket, encoded] = [Buffer.from(at), newTicket(), encodeRequest(errand, request)];
  const get = (name: string): Buffer => {
    const into = Buffer.allocUnsafe(BYTES_PER_READ);
    return into.subarray(0, succeeded(libc.getxattr(path, name, into)));
  };
  for (let i = 0; i < encoded.length; i += BYTES_PER_ADD) {
    get(deskName({ verb: "add", ticket, piece: encoded.subarray(i, i + BYTES_PER_ADD) }));
  }
  const start = deskName({ verb: "start", ticket });
  const posted = errand.changes === undefined ? 0 : libc.setxattr(path, start, NO_BYTES);
  // A change that the kernel has refused is started as a query, which the mount refuses too, to end the exchange.
  if (errand.changes === undefined || posted < 0) get(start);

  const parts: Buffer[] = [];
  do parts.push(get(deskName({ verb: "read", ticket, offset: parts.length * BYTES_PER_READ })));
  while (parts.at(-1)?.length === BYTES_PER_READ);
  succeeded(posted);
  const outcome = decode(Outcome, Buffer.concat(parts));
  if (outcome.kind === "done") return decode(errand.response, outcome.response);
  throw new Fault(isFaultCode(outcome.code) ? outcome.code : "Internal", outcome.message);
}

function newTicket(): string {
  return randomBytes(TICKET_BYTES).toString("hex");
}

function succeeded(result: number): number {
  if (result === -ERRNO.EBUSY) throw new Fault("InUse", "the mount has too many of these under way; try again");
  if (result < 0) throw refusal(result);
  return result;
}

function refusal(errno: number): Fault {
  if (errno === -ERRNO.ENOTCONN) return new Fault("Unreachable", "the mount's process has ended; mount it again");
  return faultOfErrno(libc.errnoName(errno), libc.describeErrno(errno));
}
