/**
 * A deleted name becomes an item of the trash, which keeps its inode alive as a handle would. A directory stays there
 * while it has entries or any item was in it, so every item has a path.
 */
import { type ByteString, NO_BYTES, ordered32, ordered64 } from "../core/bytes.ts";
import { must } from "../core/errors.ts";
import type { Remover, RequestId } from "../protocol/meta.ts";
import { saveOrRetire } from "./lifecycle.ts";
import { addName, dropName, hasEntries } from "./names.ts";
import type { Namespace, Place } from "./namespace.ts";
import { dueKey, type InodeRecord, razingKey, TrashRecord, trashKey, trashPrefix } from "./records.ts";

/** Enough to tell the sessions that delete in one directory apart. */
const SESSION_MARK_LENGTH = 6;

/** Who deletes, and the mark of all that they delete in one go. */
export interface Sweep {
  readonly remover: number;
  readonly mark: ByteString;
}

export function sweepOfProcess({ session }: RequestId, { uid, process }: Remover = { uid: 0, process: 0 }): Sweep {
  return { remover: uid, mark: session.slice(0, SESSION_MARK_LENGTH) + ordered32(process) };
}

export function sweepOfRequest({ session, sequence }: RequestId, remover: number): Sweep {
  return { remover, mark: session.slice(0, SESSION_MARK_LENGTH) + ordered64(sequence) };
}

export const keyOfItem = ({ parent, name, removedAt }: TrashRecord): ByteString => trashKey(parent, name, removedAt);

/** How long the trash keeps what is deleted in a directory. */
export async function trashTime(space: Namespace, directory: number): Promise<number> {
  const decides = (await space.lineage(directory)).find(({ inode }) => inode.directory?.trashMs !== undefined);
  return decides?.inode.directory?.trashMs ?? 0;
}

/** Takes a name, and keeps it in the trash if its directory has one. The caller saves or retires the record. */
export async function discard(space: Namespace, named: InodeRecord, place: Place, sweep: Sweep): Promise<InodeRecord> {
  const { parent, name } = place;
  const { id, directory } = named.inode;
  const keptMs = await trashTime(space, directory ? id : parent);
  const record = await dropName(space, named, place);
  if (keptMs === 0 && !(directory && (await hasRemains(space, id)))) return record;

  const now = Math.floor(space.host.clock.wall());
  let removedAt = now;
  while ((await space.kv.get(trashKey(parent, name, removedAt))) !== undefined) removedAt++;
  const keptUntil = keptMs === 0 ? 0 : now + keptMs;
  const item = { parent, name, inode: id, removedAt, keptUntil, remover: sweep.remover, sweep: sweep.mark };
  space.write(TrashRecord, keyOfItem(item), item);
  space.kv.set(dueKey(keptUntil, keyOfItem(item)), NO_BYTES);
  return { ...record, trashed: record.trashed + 1, removal: directory && { at: removedAt, sweep: sweep.mark } };
}

/** Gives an item a name again, which must be free. A directory keeps what has not yet been taken out of it. */
export async function reinstate(space: Namespace, item: TrashRecord, place: Place): Promise<void> {
  space.save(addName(space, await withdraw(space, item), place));
}

/** Ends an item, or leaves that to the last thing that was in it. Resolves with how many bytes are to be collected. */
export async function expire(space: Namespace, item: TrashRecord): Promise<number> {
  const { removal } = must(await space.find(item.inode));
  if (removal !== undefined && (await hasRemains(space, item.inode))) {
    space.kv.clear(dueKey(item.keptUntil, keyOfItem(item)));
    space.write(TrashRecord, keyOfItem(item), { ...item, keptUntil: 0 });
    return 0;
  }
  const { id, file, length } = saveOrRetire(space, await withdraw(space, item));
  return file !== undefined && (await space.find(id)) === undefined ? length : 0;
}

/** The item of a directory that is in the trash. */
export async function itemOf(space: Namespace, { home, removal }: InodeRecord): Promise<TrashRecord> {
  return must(await space.read(TrashRecord, trashKey(home.parent, home.name, must(removal).at)));
}

/** Has the collector look again at a directory that may have been waiting for its last remains to go. */
export async function reconsider(space: Namespace, directory: number): Promise<void> {
  const record = await space.find(directory);
  if (record?.removal === undefined) return;
  const item = await itemOf(space, record);
  if (item.keptUntil === 0) space.kv.set(dueKey(0, keyOfItem(item)), NO_BYTES);
}

async function withdraw(space: Namespace, item: TrashRecord): Promise<InodeRecord> {
  space.kv.clear(keyOfItem(item));
  space.kv.clear(dueKey(item.keptUntil, keyOfItem(item)));
  await reconsider(space, item.parent);
  const record = must(await space.find(item.inode));
  if (record.removal !== undefined) space.kv.clear(razingKey(item.inode));
  return { ...record, trashed: record.trashed - 1, removal: undefined };
}

async function hasRemains(space: Namespace, directory: number): Promise<boolean> {
  const items = await space.kv.range(trashPrefix(directory), trashPrefix(directory + 1), 1);
  return items.length > 0 || hasEntries(space, directory);
}
