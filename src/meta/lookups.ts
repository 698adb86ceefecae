/** The operations that only read. */
import { type ByteString, keyAfter } from "../core/bytes.ts";
import { Fault, must } from "../core/errors.ts";
import { decode } from "../core/layout.ts";
import type * as Meta from "../protocol/meta.ts";
import {
  type DirectoryEntry,
  type Inode,
  MAX_LIST_LENGTH,
  MAX_NAME_LENGTH,
  MAX_PATH_STEPS,
  MAX_SYMLINK_HOPS,
  type RequestOf,
  type ResponseOf,
  ROOT_INODE,
  type Step,
} from "../protocol/meta.ts";
import { checkPath } from "./checks.ts";
import { type Namespace, notDirectory, notFound, type Place } from "./namespace.ts";
import { EntryRecord, entryKey } from "./records.ts";

export async function lookup(space: Namespace, request: RequestOf<typeof Meta.lookup>): Promise<Inode> {
  const entry = await space.entry(request);
  if (request.via !== undefined && (entry === undefined || entry.type === "symlink")) await space.checkVia(request.via);
  return space.describe((await (entry === undefined ? space.loadNamed(request) : space.load(entry.id))).inode);
}

export async function getattr(space: Namespace, request: RequestOf<typeof Meta.getattr>): Promise<Inode> {
  return space.describe((await space.load(request.inode)).inode);
}

export async function readlink(space: Namespace, request: RequestOf<typeof Meta.readlink>): Promise<ByteString> {
  const { inode, target } = await space.load(request.inode);
  if (inode.type !== "symlink") throw new Fault("Invalid", "not a symbolic link");
  return target;
}

export async function readdir(
  space: Namespace,
  request: RequestOf<typeof Meta.readdir>,
): Promise<ResponseOf<typeof Meta.readdir>> {
  const directory = await space.describe(await space.loadDirectory(request.inode));
  const limit = Math.min(request.limit, MAX_LIST_LENGTH);
  const prefix = entryKey(directory.id, "");
  const start = keyAfter(prefix + request.after.slice(0, MAX_NAME_LENGTH));
  const pairs = await space.kv.range(start, entryKey(directory.id + 1, ""), limit + 1);
  const page = pairs.slice(0, limit);
  const found = page.map(({ value }) => decode(EntryRecord, value));
  const inodes = request.attributes ? await Promise.all(found.map(({ id }) => getattr(space, { inode: id }))) : [];
  const entries = found.map(
    ({ id, type }, i): DirectoryEntry => ({ name: must(page[i]).key.slice(prefix.length), id, type, inode: inodes[i] }),
  );
  return { directory, entries, more: pairs.length > limit };
}

export async function resolve(
  space: Namespace,
  { path, followLast }: RequestOf<typeof Meta.resolve>,
): Promise<ResponseOf<typeof Meta.resolve>> {
  checkPath(path);
  const root = await space.loadDirectory(ROOT_INODE);
  const ahead = namesLastFirst(path);
  const via: Step[] = [];
  let needsDirectory = path.endsWith("/");
  let hops = 0;
  let at = root;
  let place: Place | undefined;

  for (let name = ahead.pop(); name !== undefined; name = ahead.pop()) {
    if (at.directory === undefined) throw notDirectory();
    if (name === "." || name === "..") {
      if (name === "..") at = await space.loadDirectory(at.directory.parent);
      place = undefined;
      continue;
    }
    const last = ahead.length === 0;
    place = { parent: at.id, name };
    const entry = await space.entry(place);
    if (entry === undefined) {
      if (last) return { ...place, via };
      throw notFound(name);
    }
    if (via.push({ ...place, inode: entry.id }) > MAX_PATH_STEPS) {
      throw new Fault("NameTooLong", `a path is limited to ${MAX_PATH_STEPS} names, counting those in symbolic links`);
    }
    const { inode, target } = await space.load(entry.id);
    if (inode.type !== "symlink" || (last && !followLast && !needsDirectory)) {
      at = inode;
      continue;
    }
    if (++hops > MAX_SYMLINK_HOPS) throw new Fault("SymlinkLoop", "too many levels of symbolic links");
    if (target.startsWith("/")) at = root;
    needsDirectory ||= last && target.endsWith("/");
    ahead.push(...namesLastFirst(target));
    place = undefined;
  }
  if (needsDirectory && at.directory === undefined) throw notDirectory();
  return { ...(place ?? { parent: must(at.directory).parent, name: "" }), inode: await space.describe(at), via };
}

function namesLastFirst(path: ByteString): ByteString[] {
  return path
    .split("/")
    .filter((name) => name !== "")
    .reverse();
}
