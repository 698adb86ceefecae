/**
 * Keeps what each directory holds, at any depth. A change adds to the pending counters of its own directory, without
 * reading them, and the background adds those to the totals above. So changes share no counter that they could
 * conflict on, and a quota can be set on any directory at once.
 *
 * A directory's total is part of its parent's total or pending counter exactly while the directory has a name.
 */
import { type ByteString, keyAfter, prefixEnd } from "../core/bytes.ts";
import { must } from "../core/errors.ts";
import { readCounter } from "../kv/kv.ts";
import type { Usage } from "../protocol/trees.ts";
import type { Namespace } from "./namespace.ts";
import { checkQuota } from "./quotas.ts";
import { type InodeRecord, leadingNumber, PENDING, RECENT, TOTAL } from "./records.ts";
import type { Store } from "./store.ts";
import { addUsage, amountOf, NO_AMOUNT, PARTS, partKey, readUsage, Tally, usageOf } from "./tally.ts";

const COUNTERS_PER_TRANSACTION = 512;

/** Ends a transaction: books what it did to inodes. Fails if that takes a directory past its quota. */
export async function bookUsage(space: Namespace): Promise<void> {
  const changes = new Tally();
  const carried = new Tally();
  /** What only moves or removes is never refused, whatever counters that lag make of it. */
  let adds = false;
  for (const [id, { before, after }] of space.inodes) {
    if (before === after) continue;
    const [from, to] = [homeOf(before), homeOf(after)];
    adds ||= to !== undefined && (from === undefined || weightOf(must(after)).bytes > weightOf(must(before)).bytes);
    if (from !== to && before?.inode.type === "directory") {
      const total = await readUsage(space.kv, TOTAL, id);
      changes.add(from, total, -1).add(to, total);
      const pending = await readUsage(space.kv.snapshot, PENDING, id);
      carried.add(from, pending, -1).add(to, pending);
    }
    if (before !== undefined) changes.add(from, amountOf(weightOf(before)), -1);
    if (after !== undefined) changes.add(to, amountOf(weightOf(after)));
    else if (before?.inode.type === "directory") {
      for (const part of PARTS) space.kv.clear(partKey(TOTAL, id, part));
    }
  }

  for (const [directory, change] of changes) addUsage(space.kv, PENDING, directory, change);

  // A directory that comes or goes also carries its pending changes into a quota, or out of it.
  const underQuotas = new Tally();
  for (const [directory, change] of [...changes, ...carried]) {
    for (const { inode } of await countedIn(space, directory)) {
      if (inode.directory?.quota !== undefined) underQuotas.add(inode.id, change);
    }
  }
  for (const [directory, change] of underQuotas) {
    if (adds && !space.overdraws) await checkQuota(space, must(await space.find(directory)).inode, usageOf(change));
    addUsage(space.kv, RECENT, directory, change);
  }
}

/** Brings the totals up to the changes made so far. Two at once may add a change twice, but then it is pending again. */
export async function sumUsage(store: Store): Promise<void> {
  for (let from: ByteString | undefined = RECENT; from !== undefined;) {
    const start: ByteString = from;
    from = await store.run((space) => sumSome(space, start));
  }
}

/** What an inode itself adds to its directory. */
export function weightOf({ inode, cut }: InodeRecord): Usage {
  return { bytes: inode.type === "file" ? (cut ?? inode).length : 0, inodes: 1 };
}

async function sumSome(space: Namespace, from: ByteString): Promise<ByteString | undefined> {
  const pairs = await space.kv.snapshot.range(from, prefixEnd(PENDING), COUNTERS_PER_TRANSACTION);
  const totals = new Tally();
  for (const { key, value } of pairs) {
    const amount = readCounter(value);
    if (amount === 0) {
      // Read again, so that a change which comes first is not cleared with it.
      await space.kv.get(key);
      space.kv.clear(key);
      continue;
    }
    space.kv.add(key, -amount);
    if (key.startsWith(RECENT)) continue;
    const directory = leadingNumber(key);
    const change = { ...NO_AMOUNT, [must(PARTS.find((part) => key === partKey(PENDING, directory, part)))]: amount };
    for (const { inode } of await countedIn(space, directory)) totals.add(inode.id, change);
  }
  for (const [directory, change] of totals) addUsage(space.kv, TOTAL, directory, change);
  return pairs.length < COUNTERS_PER_TRANSACTION ? undefined : keyAfter(must(pairs.at(-1)).key);
}

/** The directories whose totals include this one's entries. */
async function countedIn(space: Namespace, directory: number): Promise<InodeRecord[]> {
  const lineage = await space.lineage(directory);
  const removed = lineage.findIndex(({ removal }) => removal !== undefined);
  return removed < 0 ? lineage : lineage.slice(0, removed + 1);
}

/** The directory that an inode counts in, if any. */
function homeOf(record: InodeRecord | undefined): number | undefined {
  return record !== undefined && record.inode.nlink > 0 && record.home.name !== "" ? record.home.parent : undefined;
}
