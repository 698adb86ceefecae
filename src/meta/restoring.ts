/**
 * What users do with the trash. An item is in sight of its owner, its directory's owner, whoever deleted it, and root,
 * if they can pass the directories that lead to it.
 */
import { type ByteString, keyAfter, prefixEnd } from "../core/bytes.ts";
import { expectFault, Fault, isRetryable, must } from "../core/errors.ts";
import { decode } from "../core/layout.ts";
import { mayAddTo, maySearch, owns } from "../protocol/access.ts";
import type { RequestOf, ResponseOf } from "../protocol/meta.ts";
import type * as Trees from "../protocol/trees.ts";
import { type Caller, MAX_TRASH_BATCH, type TrashItem } from "../protocol/trees.ts";
import { checkCaller, checkCount, checkName } from "./checks.ts";
import { checkOtherName } from "./names.ts";
import type { Namespace, Place } from "./namespace.ts";
import { type InodeRecord, PENDING, RAZINGS, TOTAL, TRASH, TrashRecord, trashPrefix } from "./records.ts";
import { readSum } from "./tally.ts";
import { expire, keyOfItem, reinstate } from "./trash.ts";
import { weightOf } from "./usage.ts";

const ITEMS_PER_PAGE = 512;
/** A page ends early once its paths are this long, so that deep trees fit in a message. */
const PATH_BYTES_PER_PAGE = 256 * 1024;

interface Sight {
  readonly scope: number;
  readonly caller: Caller;
}

interface Seen {
  readonly item: TrashRecord;
  readonly record: InodeRecord;
  /** From its directory up to the scope. */
  readonly lineage: readonly InodeRecord[];
}

export async function listTrash(
  space: Namespace,
  request: RequestOf<typeof Trees.listTrash>,
): Promise<ResponseOf<typeof Trees.listTrash>> {
  const { only, from } = request;
  checkCaller(request.caller);
  if (only?.name !== undefined) checkName(only.name);
  const prefix = only === undefined ? TRASH : trashPrefix(only.parent, only.name);
  const pairs = await space.kv.range(from.startsWith(prefix) ? from : prefix, prefixEnd(prefix), ITEMS_PER_PAGE);
  const filling = (await space.kv.range(RAZINGS, prefixEnd(RAZINGS), 1)).length > 0;
  const items: TrashItem[] = [];
  let pathBytes = 0;
  for (const { key, value } of pairs) {
    if (pathBytes >= PATH_BYTES_PER_PAGE) return { items, next: key, filling };
    const seen = await see(space, request, decode(TrashRecord, value));
    if (seen === undefined) continue;
    const item = await describeItem(space, seen);
    pathBytes += item.path.length;
    items.push(item);
  }
  return { items, next: pairs.length < ITEMS_PER_PAGE ? undefined : keyAfter(must(pairs.at(-1)).key), filling };
}

export async function restore(
  space: Namespace,
  request: RequestOf<typeof Trees.restore>,
): Promise<ResponseOf<typeof Trees.restore>> {
  checkCaller(request.caller);
  checkCount(request.items, MAX_TRASH_BATCH, "items");
  const outcomes = [];
  for (const { key, to } of request.items) {
    try {
      const seen = await seeByKey(space, request, key);
      if (seen === undefined) throw new Fault("NotFound", "it is no longer in the trash");
      await checkRestore(space, request, seen, to ?? seen.item);
      await reinstate(space, seen.item, to ?? seen.item);
      outcomes.push({});
    } catch (error) {
      if (isRetryable(error)) throw error;
      const { code, message } = expectFault(error);
      outcomes.push({ refusal: { code, message } });
    }
  }
  return outcomes;
}

export async function purge(
  space: Namespace,
  request: RequestOf<typeof Trees.purge>,
): Promise<ResponseOf<typeof Trees.purge>> {
  checkCaller(request.caller);
  checkCount(request.keys, MAX_TRASH_BATCH, "items");
  let purged = 0;
  for (const key of request.keys) {
    const seen = await seeByKey(space, request, key);
    if (seen === undefined || !owns(request.caller, seen.record.inode)) continue;
    await expire(space, seen.item);
    purged++;
  }
  return { purged };
}

/** Changes nothing. */
async function checkRestore(space: Namespace, sight: Sight, { item, record }: Seen, place: Place): Promise<void> {
  const { caller } = sight;
  const parent = await space.loadParent(place.parent);
  const way = await lineageWithin(space, parent.id, sight.scope);
  const reaches = way?.slice(1).every(({ inode }) => maySearch(caller, inode));
  if (!reaches || !(owns(caller, parent) || mayAddTo(caller, parent))) {
    throw new Fault("AccessDenied", "this user may not add to that directory");
  }
  // To own a directory is no right to carry off what others had in it.
  if (place.parent !== item.parent && !owns(caller, record.inode) && caller.uid !== item.remover) {
    throw new Fault("NotPermitted", "another user's file can only go back where it was");
  }
  // Without the name, or a batch of refusals could outgrow its stored result.
  if ((await space.entry(place)) !== undefined) throw new Fault("Exists", "the name already exists");
  if (record.inode.nlink > 0) await checkOtherName(space, record, parent.id);
}

async function seeByKey(space: Namespace, sight: Sight, key: ByteString): Promise<Seen | undefined> {
  const item = key.startsWith(TRASH) ? await space.read(TrashRecord, key) : undefined;
  return item && see(space, sight, item);
}

async function see(space: Namespace, { scope, caller }: Sight, item: TrashRecord): Promise<Seen | undefined> {
  const lineage = await lineageWithin(space, item.parent, scope);
  // An owner could give itself the right to search.
  if (!lineage?.every(({ inode }) => owns(caller, inode) || maySearch(caller, inode))) return undefined;
  const record = must(await space.find(item.inode));
  const inSight = caller.uid === item.remover || owns(caller, record.inode) || owns(caller, must(lineage[0]).inode);
  return inSight ? { item, record, lineage } : undefined;
}

async function lineageWithin(space: Namespace, directory: number, scope: number): Promise<InodeRecord[] | undefined> {
  const lineage = await space.lineage(directory);
  const top = lineage.findIndex(({ inode }) => inode.id === scope);
  return top < 0 ? undefined : lineage.slice(0, top + 1);
}

async function describeItem(space: Namespace, { item, record, lineage }: Seen): Promise<TrashItem> {
  const { id, type, uid } = record.inode;
  const directories = lineage.slice(0, -1).map(({ home }) => home.name);
  return {
    ...item,
    key: keyOfItem(item),
    path: [...directories.reverse(), item.name].join("/"),
    type,
    holds: type === "directory" ? await readSum(space.kv, id, TOTAL, PENDING) : weightOf(record),
    uid,
    wentWithParent: lineage[0]?.removal?.sweep === item.sweep,
  };
}
