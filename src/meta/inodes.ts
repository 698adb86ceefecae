/** Making inodes, and changing their attributes. */
import type { ByteString } from "../core/bytes.ts";
import { Fault, must } from "../core/errors.ts";
import { text, u32, u53 } from "../core/layout.ts";
import type * as Meta from "../protocol/meta.ts";
import {
  type Changed,
  type DirectoryLayout,
  type DirectoryState,
  type FileState,
  type Inode,
  type InodeType,
  MAX_DEPTH,
  type RequestOf,
  ROOT_INODE,
  type Step,
  type Time,
} from "../protocol/meta.ts";
import { DEFAULT_TRASH_MS, MAX_TRASH_MS } from "../protocol/trees.ts";
import { checkPath, checkTime } from "./checks.ts";
import type { Layouts } from "./layouts.ts";
import { addName, DIRECTORY_LINKS } from "./names.ts";
import { exists, type Namespace, notDirectory, type Place, withInode } from "./namespace.ts";
import { CLUSTER_KEY, entriesChangedKey, FORMAT, FORMAT_KEY, type InodeRecord, NEXT_INODE_KEY } from "./records.ts";

const PERMISSION_BITS = 0o7777;
const SETGID = 0o2000;
/** As /tmp: anyone may add to a new file system, and only owners may remove. */
const ROOT_MODE = 0o1777;
const SYMLINK_MODE = 0o777;
const FIRST_WIDTH = 16;

export interface NewInode extends Place {
  readonly type: InodeType;
  readonly mode: number;
  readonly uid: number;
  readonly gid: number;
  readonly rdev?: number;
  readonly target?: ByteString;
}

/** An unused inode id, and the source of its layout should it become a file. */
export interface Birth {
  readonly id: number;
  readonly layouts: Layouts;
}

/** Makes the root in an empty store, and refuses a store of another format or cluster. */
export async function formatOnce(
  space: Namespace,
  cluster: string,
  { layout, trashMs }: Pick<DirectoryState, "layout" | "trashMs">,
): Promise<void> {
  const format = await space.read(u32, FORMAT_KEY);
  if (format === FORMAT) {
    const owner = await space.read(text, CLUSTER_KEY);
    if (owner === cluster) return;
    throw new Fault("WrongFormat", `the metadata belongs to cluster ${owner}, not ${cluster}; use another store`);
  }
  if (format !== undefined) {
    throw new Fault("WrongFormat", `the metadata has format ${format} and this Catena reads ${FORMAT}; upgrade Catena`);
  }
  space.write(text, CLUSTER_KEY, cluster);
  space.write(u32, FORMAT_KEY, FORMAT);
  space.write(u53, NEXT_INODE_KEY, ROOT_INODE + 1);
  const root = blank(ROOT_INODE, space.now, { type: "directory", mode: ROOT_MODE, uid: 0, gid: 0 });
  space.save(withInode(root, { nlink: DIRECTORY_LINKS, directory: { parent: ROOT_INODE, layout, trashMs } }));
}

/** Gives a new inode its name, which must be free. The caller saves the record. */
export function addInode(space: Namespace, parent: Inode, wanted: NewInode, { id, layouts }: Birth): InodeRecord {
  const { layout } = must(parent.directory);
  const record = blank(id, space.now, wanted);
  const setgid = parent.mode & SETGID;
  const gid = setgid === 0 ? wanted.gid : parent.gid;
  const state =
    wanted.type === "directory"
      ? { gid, mode: record.inode.mode | setgid, directory: { parent: parent.id, layout } }
      : { gid, file: wanted.type === "file" ? newFile(layouts, layout) : undefined };
  return addName(space, withInode(record, state), wanted);
}

export async function make(
  space: Namespace,
  wanted: NewInode & { readonly via: readonly Step[] },
  birth: Birth,
): Promise<Changed> {
  await space.checkVia(wanted.via);
  const [parent, entry] = await Promise.all([space.loadParent(wanted.parent), space.entry(wanted)]);
  if (entry !== undefined) throw exists(wanted.name);
  if (wanted.type === "directory" && (await space.lineage(parent.id)).length > MAX_DEPTH) {
    throw new Fault("NameTooLong", `directories are limited to ${MAX_DEPTH} levels`);
  }
  const { inode } = space.save(addInode(space, parent, wanted, birth));
  return { inode, parent: await space.describe(parent) };
}

export function symlink(space: Namespace, request: RequestOf<typeof Meta.symlink>, birth: Birth): Promise<Changed> {
  checkPath(request.target);
  if (request.target === "") throw new Fault("NotFound", "a symbolic link needs a target");
  return make(space, { ...request, type: "symlink", mode: SYMLINK_MODE }, birth);
}

export async function setattr(
  space: Namespace,
  request: RequestOf<typeof Meta.setattr>,
  layouts: Layouts,
): Promise<Inode> {
  checkTime(request.atime);
  checkTime(request.mtime);
  const record = await space.load(request.inode);
  const { inode } = record;
  const directory = changeDirectory(inode, request, layouts);
  if (directory !== undefined && request.mtime !== undefined) space.kv.clear(entriesChangedKey(inode.id));
  const changed = withInode(record, {
    mode: (request.mode ?? inode.mode) & PERMISSION_BITS,
    uid: request.uid ?? inode.uid,
    gid: request.gid ?? inode.gid,
    atime: request.atime ?? inode.atime,
    mtime: request.mtime ?? inode.mtime,
    ctime: space.now,
    directory,
  });
  return space.describe(space.save(changed).inode);
}

function changeDirectory(
  { id, directory }: Inode,
  { layout, quota, trash }: RequestOf<typeof Meta.setattr>,
  layouts: Layouts,
): DirectoryState | undefined {
  if (layout === undefined && quota === undefined && trash === undefined) return directory;
  if (directory === undefined) throw notDirectory();
  let changed = directory;
  if (layout !== undefined) {
    layouts.check(layout);
    changed = { ...changed, layout };
  }
  if (quota !== undefined)
    changed = { ...changed, quota: (quota.bytes ?? quota.inodes) === undefined ? undefined : quota };
  if (trash !== undefined) {
    if ((trash.ms ?? 0) > MAX_TRASH_MS) throw new Fault("Invalid", "the trash keeps things for ten years at most");
    changed = { ...changed, trashMs: trash.ms ?? (id === ROOT_INODE ? DEFAULT_TRASH_MS : undefined) };
  }
  return changed;
}

function newFile(layouts: Layouts, inherited: DirectoryLayout): FileState {
  const layout = layouts.next(inherited);
  return { layout, generation: 0, width: Math.min(layout.stripe, FIRST_WIDTH), writers: 0, contentVersion: 0 };
}

function blank(id: number, now: Time, wanted: Omit<NewInode, keyof Place>): InodeRecord {
  const { type, mode, uid, gid, rdev = 0, target = "" } = wanted;
  const inode: Inode = {
    id,
    type,
    mode: mode & PERMISSION_BITS,
    uid,
    gid,
    nlink: 0,
    length: target.length,
    atime: now,
    mtime: now,
    ctime: now,
    rdev,
    file: undefined,
    directory: undefined,
    xattrBytes: 0,
    allowance: undefined,
  };
  return {
    inode,
    home: { parent: ROOT_INODE, name: "" },
    trashed: 0,
    removal: undefined,
    handles: 0,
    target,
    trimmedAt: 0,
    revokedAt: 0,
    ragged: false,
    fencedPlaces: 0,
    cut: undefined,
  };
}
