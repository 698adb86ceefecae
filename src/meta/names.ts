/** Gives an inode a name and takes one away, keeping its link count, its home and its list of other names in step. */
import { NO_BYTES, prefixEnd } from "../core/bytes.ts";
import { Fault, must } from "../core/errors.ts";
import { MAX_LINKS } from "../protocol/meta.ts";
import { type Namespace, type Place, withInode } from "./namespace.ts";
import { checkSameQuota } from "./quotas.ts";
import { entryKey, type InodeRecord, otherNameKey, otherNamesPrefix, parseOtherNameKey } from "./records.ts";

/** Its name in its parent, and ".". Its subdirectories are counted beside its record. */
export const DIRECTORY_LINKS = 2;

/** Fails, with nothing changed, unless an inode that has names may have one more in this directory. */
export async function checkOtherName(space: Namespace, { inode, home }: InodeRecord, parent: number): Promise<void> {
  if (inode.nlink >= MAX_LINKS) throw new Fault("TooManyLinks", `a file is limited to ${MAX_LINKS} links`);
  await checkSameQuota(space, home.parent, parent);
}

/** The name must be free. The caller saves the record. */
export function addName(space: Namespace, record: InodeRecord, { parent, name }: Place): InodeRecord {
  const { id, nlink, directory } = record.inode;
  space.addEntry({ parent, name }, record.inode);
  const changes = directory ? { nlink: DIRECTORY_LINKS, directory: { ...directory, parent } } : { nlink: nlink + 1 };
  const named = withInode(record, { ...changes, ctime: space.now });
  if (nlink === 0) return { ...named, home: { parent, name } };
  space.kv.set(otherNameKey(id, parent, name), NO_BYTES);
  return named;
}

/** The caller saves the record. */
export async function dropName(space: Namespace, record: InodeRecord, place: Place): Promise<InodeRecord> {
  const { id, nlink, directory } = record.inode;
  space.removeEntry(place, record.inode);
  const left = withInode(record, { nlink: directory ? 0 : nlink - 1, ctime: space.now });
  if (left.inode.nlink === 0) return left;
  if (!isHome(record, place)) {
    space.kv.clear(otherNameKey(id, place.parent, place.name));
    return left;
  }
  const prefix = otherNamesPrefix(id);
  const { key } = must((await space.kv.range(prefix, prefixEnd(prefix), 1))[0], "each other name is listed");
  space.kv.clear(key);
  return { ...left, home: parseOtherNameKey(key) };
}

/** The second half of a move. The first is `removeEntry`, so that two inodes can change places. */
export function moveName(space: Namespace, record: InodeRecord, from: Place, to: Place): InodeRecord {
  const { id } = record.inode;
  const { parent, name } = to;
  space.addEntry(to, record.inode);
  const directory = record.inode.directory && { ...record.inode.directory, parent };
  const moved = withInode(record, { ctime: space.now, directory });
  if (isHome(record, from)) return space.save({ ...moved, home: { parent, name } });
  space.kv.clear(otherNameKey(id, from.parent, from.name));
  space.kv.set(otherNameKey(id, parent, name), NO_BYTES);
  return space.save(moved);
}

export async function hasEntries(space: Namespace, directory: number): Promise<boolean> {
  return (await space.kv.range(entryKey(directory, ""), entryKey(directory + 1, ""), 1)).length > 0;
}

function isHome({ home }: InodeRecord, { parent, name }: Place): boolean {
  return home.parent === parent && home.name === name;
}
