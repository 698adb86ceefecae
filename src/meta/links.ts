/** Adding, removing and moving names. */
import { Fault, must } from "../core/errors.ts";
import type * as Meta from "../protocol/meta.ts";
import { type Changed, type Inode, type RequestOf, type ResponseOf, ROOT_INODE } from "../protocol/meta.ts";
import { addHandle, saveOrRetire } from "./lifecycle.ts";
import { addName, checkOtherName, hasEntries, moveName } from "./names.ts";
import { exists, isDirectory, type Namespace, notDirectory, notEmpty, type Place } from "./namespace.ts";
import { checkSameQuota } from "./quotas.ts";
import type { InodeRecord } from "./records.ts";
import { discard, sweepOfProcess } from "./trash.ts";

type Removal = Omit<RequestOf<typeof Meta.unlink>, keyof Place>;

export async function link(space: Namespace, request: RequestOf<typeof Meta.link>): Promise<Changed> {
  await space.checkVia(request.via);
  const [record, parent, entry] = await Promise.all([
    space.load(request.inode),
    space.loadParent(request.parent),
    space.entry(request),
  ]);
  const { type, nlink } = record.inode;
  if (entry !== undefined) throw exists(request.name);
  if (type === "directory") throw new Fault("NotPermitted", "a directory cannot have a hard link");
  if (nlink === 0) throw new Fault("NotFound", "the file has been deleted");
  await checkOtherName(space, record, parent.id);
  return { inode: space.save(addName(space, record, request)).inode, parent: await space.describe(parent) };
}

export async function unlink(
  space: Namespace,
  request: RequestOf<typeof Meta.unlink>,
): Promise<ResponseOf<typeof Meta.unlink>> {
  await space.checkVia(request.via);
  const [parent, record] = await Promise.all([space.loadParent(request.parent), space.loadNamed(request)]);
  return { ...(await removeLink(space, request, record, request)), parent: await space.describe(parent) };
}

export async function rmdir(space: Namespace, request: RequestOf<typeof Meta.rmdir>): Promise<Changed> {
  await space.checkVia(request.via);
  const [parent, record] = await Promise.all([space.loadParent(request.parent), space.loadNamed(request)]);
  return { inode: await removeDirectory(space, request, record, request), parent: await space.describe(parent) };
}

export async function rename(
  space: Namespace,
  request: RequestOf<typeof Meta.rename>,
): Promise<ResponseOf<typeof Meta.rename>> {
  const { from, to, mode } = request;
  await space.checkVia(request.via);
  const [fromParent, toParent] = await Promise.all([space.loadParent(from.parent), space.loadParent(to.parent)]);
  const source = await space.loadNamed(from);
  const target = mode === "exchange" || (await space.entry(to)) ? await space.loadNamed(to) : undefined;
  if (target !== undefined && mode === "noreplace") throw exists(to.name);

  let { inode } = source;
  let displaced: Inode | undefined;
  let held = false;
  // Two names of one file: POSIX asks that nothing happen.
  if (target?.inode.id !== inode.id) {
    await checkNoLoop(space, inode, from, toParent);
    await checkSameQuota(space, from.parent, to.parent);
    space.removeEntry(from, inode);
    if (target !== undefined && mode === "exchange") {
      await checkNoLoop(space, target.inode, to, fromParent);
      space.removeEntry(to, target.inode);
      displaced = await space.describe(moveName(space, target, to, from).inode);
    } else if (target !== undefined) {
      if (await contains(space, target.inode, to, fromParent)) throw notEmpty();
      if (inode.type === "directory") displaced = await removeDirectory(space, to, target, request);
      else ({ inode: displaced, held } = await removeLink(space, to, target, request));
    }
    ({ inode } = moveName(space, source, from, to));
  }
  return {
    inode: await space.describe(inode),
    displaced,
    held,
    fromParent: await space.describe(fromParent),
    toParent: await space.describe(toParent),
  };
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

async function removeLink(
  space: Namespace,
  place: Place,
  record: InodeRecord,
  { id, hold, remover }: Removal,
): Promise<{ inode: Inode; held: boolean }> {
  if (record.inode.type === "directory") throw isDirectory();
  let unlinked = await discard(space, record, place, sweepOfProcess(id, remover));
  const held = hold !== undefined && unlinked.inode.nlink === 0 && (hold.only?.includes(record.inode.id) ?? true);
  if (held) unlinked = addHandle(space, unlinked, { session: id.session, handle: hold.handle, writes: false });
  return { inode: saveOrRetire(space, unlinked), held };
}

async function removeDirectory(space: Namespace, place: Place, record: InodeRecord, removal: Removal): Promise<Inode> {
  if (record.inode.type !== "directory") throw notDirectory();
  if (await hasEntries(space, record.inode.id)) throw notEmpty();
  return saveOrRetire(space, await discard(space, record, place, sweepOfProcess(removal.id, removal.remover)));
}
