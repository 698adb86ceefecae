/** Adding, removing and moving names. */
import { Fault, must } from "../core/errors.ts";
import type * as Meta from "../protocol/meta.ts";
import {
  type Changed,
  type Hold,
  type Inode,
  MAX_LINKS,
  type RequestId,
  type RequestOf,
  type ResponseOf,
  ROOT_INODE,
} from "../protocol/meta.ts";
import { addHandle, saveOrRetire } from "./lifecycle.ts";
import { exists, isDirectory, type Namespace, notDirectory, type Place, withInode } from "./namespace.ts";
import { entriesChangedKey, entryKey, type InodeRecord, inodeKey, subdirectoriesKey } from "./records.ts";

export async function link(space: Namespace, request: RequestOf<typeof Meta.link>): Promise<Changed> {
  const [record, parent, entry] = await Promise.all([
    space.load(request.inode),
    space.loadDirectory(request.parent),
    space.entry(request),
  ]);
  const { type, nlink } = record.inode;
  if (entry !== undefined) throw exists(request.name);
  if (type === "directory") throw new Fault("NotPermitted", "a directory cannot have a hard link");
  if (nlink === 0) throw new Fault("NotFound", "the file has been deleted");
  if (nlink >= MAX_LINKS) throw new Fault("TooManyLinks", `a file is limited to ${MAX_LINKS} links`);
  const { inode } = space.save(withInode(record, { nlink: nlink + 1, ctime: space.now }));
  space.addEntry(request, inode);
  return { inode, parent: await space.describe(parent) };
}

export async function unlink(
  space: Namespace,
  request: RequestOf<typeof Meta.unlink>,
): Promise<ResponseOf<typeof Meta.unlink>> {
  const [parent, record] = await Promise.all([space.loadDirectory(request.parent), space.loadNamed(request)]);
  return { ...removeLink(space, request, record, request), parent: await space.describe(parent) };
}

export async function rmdir(space: Namespace, place: Place): Promise<Changed> {
  const [parent, record] = await Promise.all([space.loadDirectory(place.parent), space.loadNamed(place)]);
  return { inode: await removeDirectory(space, place, record.inode), parent: await space.describe(parent) };
}

export async function rename(
  space: Namespace,
  request: RequestOf<typeof Meta.rename>,
): Promise<ResponseOf<typeof Meta.rename>> {
  const { from, to, mode } = request;
  const [fromParent, toParent] = await Promise.all([space.loadDirectory(from.parent), space.loadDirectory(to.parent)]);
  const source = await space.loadNamed(from);
  const target = mode === "exchange" || (await space.entry(to)) ? await space.loadNamed(to) : undefined;
  if (target !== undefined && mode === "noreplace") throw exists(to.name);

  let { inode } = source;
  let displaced: Inode | undefined;
  let held = false;
  // Two names of one file: POSIX asks that nothing happen.
  if (target?.inode.id !== inode.id) {
    await checkNoLoop(space, inode, from, toParent);
    space.removeEntry(from, inode);
    if (target !== undefined && mode === "exchange") {
      await checkNoLoop(space, target.inode, to, fromParent);
      space.removeEntry(to, target.inode);
      displaced = await space.describe(moveTo(space, from, target));
    } else if (target !== undefined) {
      if (await contains(space, target.inode, to, fromParent)) throw notEmpty();
      if (inode.type === "directory") displaced = await removeDirectory(space, to, target.inode);
      else ({ inode: displaced, held } = removeLink(space, to, target, request));
    }
    inode = moveTo(space, to, source);
  }
  return {
    inode: await space.describe(inode),
    displaced,
    held,
    fromParent: await space.describe(fromParent),
    toParent: await space.describe(toParent),
  };
}

function moveTo(space: Namespace, place: Place, record: InodeRecord): Inode {
  const directory = record.inode.directory && { ...record.inode.directory, parent: place.parent };
  const { inode } = space.save(withInode(record, { ctime: space.now, directory }));
  space.addEntry(place, inode);
  return inode;
}

async function checkNoLoop(space: Namespace, moved: Inode, from: Place, destination: Inode): Promise<void> {
  if (await contains(space, moved, from, destination)) {
    throw new Fault("Invalid", "a directory cannot be moved into itself");
  }
}

/**
 * Whether `inner` is `outer`, whose name is at `place`, or lies under it. The walk conflicts with a move
 * of any directory on the way, so two renames cannot make a loop between them.
 */
async function contains(space: Namespace, outer: Inode, place: Place, inner: Inode): Promise<boolean> {
  if (outer.type !== "directory") return false;
  let at = inner;
  while (at.id !== outer.id && at.id !== place.parent && at.id !== ROOT_INODE) {
    at = await space.loadDirectory(must(at.directory).parent);
  }
  return at.id === outer.id;
}

function removeLink(
  space: Namespace,
  place: Place,
  record: InodeRecord,
  { id, hold }: { readonly id: RequestId; readonly hold?: Hold | undefined },
): { inode: Inode; held: boolean } {
  if (record.inode.type === "directory") throw isDirectory();
  space.removeEntry(place, record.inode);
  let unlinked = withInode(record, { nlink: record.inode.nlink - 1, ctime: space.now });
  const held = hold !== undefined && unlinked.inode.nlink === 0 && (hold.only?.includes(record.inode.id) ?? true);
  if (held) unlinked = addHandle(space, unlinked, { session: id.session, handle: hold.handle, writes: false });
  return { inode: saveOrRetire(space, unlinked), held };
}

async function removeDirectory(space: Namespace, place: Place, inode: Inode): Promise<Inode> {
  const { id, type } = inode;
  if (type !== "directory") throw notDirectory();
  if ((await space.kv.range(entryKey(id, ""), entryKey(id + 1, ""), 1)).length > 0) throw notEmpty();
  space.removeEntry(place, inode);
  for (const key of [inodeKey(id), entriesChangedKey(id), subdirectoriesKey(id)]) space.kv.clear(key);
  return { ...inode, nlink: 0, ctime: space.now };
}

const notEmpty = (): Fault => new Fault("NotEmpty", "the directory is not empty");
