/** Holds directories to their quotas. Usage is read without conflict, so changes made side by side can overshoot. */
import { MiB } from "../core/bytes.ts";
import { Fault, must } from "../core/errors.ts";
import type { Inode } from "../protocol/meta.ts";
import type { QuotaUsage, Usage } from "../protocol/trees.ts";
import { type Namespace, quoted } from "./namespace.ts";
import { type InodeRecord, RECENT, TOTAL } from "./records.ts";
import { readSum } from "./tally.ts";

/** Nothing is set aside for a writer, so each is allowed only a part of what is left, and then has to ask again. */
const SHARES_OF_ROOM = 8;
const LEAST_SHARE_BYTES = 4 * MiB;

/** Those that hold in a directory, nearest first. */
export async function quotasOf(space: Namespace, directory: number): Promise<QuotaUsage[]> {
  const limited = (await space.lineage(directory)).filter(hasQuota);
  return Promise.all(limited.map(({ inode }) => quotaUsage(space, inode)));
}

export async function checkQuota(space: Namespace, directory: Inode, change: Usage): Promise<void> {
  if (change.bytes <= 0 && change.inodes <= 0) return;
  const { limit, used } = await quotaUsage(space, directory);
  for (const measure of ["bytes", "inodes"] as const) {
    const most = limit[measure];
    if (most === undefined || change[measure] <= 0 || used[measure] + change[measure] <= most) continue;
    const name = must(await space.find(directory.id)).home.name || "/";
    throw new Fault("QuotaExceeded", `the directory ${quoted(name)} is limited to ${most} ${measure}`);
  }
}

/** So that a quota holds all the names of each of its files, and a move never has to be weighed against one. */
export async function checkSameQuota(space: Namespace, from: number, to: number): Promise<void> {
  if (from === to) return;
  const nearest = async (directory: number) => (await space.lineage(directory)).find(hasQuota)?.inode.id;
  if ((await nearest(from)) === (await nearest(to))) return;
  throw new Fault("CrossesQuota", "the two places are under different quotas; copy it instead");
}

/** How long a writer may make the file before it asks again. Undefined if there is no limit. */
export async function allowanceOf(space: Namespace, record: InodeRecord, wanted = 0): Promise<number | undefined> {
  const { length } = record.cut ?? record.inode;
  const before = space.inodes.get(record.inode.id)?.before;
  // The counters lack what this transaction does, and any file that has no name.
  const booked = before === undefined || before.inode.nlink === 0 ? 0 : (before.cut ?? before.inode).length;
  let longest: number | undefined;
  for (const { limit, used } of await quotasOf(space, record.home.parent)) {
    if (limit.bytes !== undefined) longest = Math.min(longest ?? limit.bytes, booked + limit.bytes - used.bytes);
  }
  if (longest === undefined) return undefined;
  const share = Math.max(LEAST_SHARE_BYTES, Math.floor((longest - length) / SHARES_OF_ROOM));
  return Math.max(length, Math.min(longest, Math.max(length, wanted) + share));
}

function hasQuota({ inode }: InodeRecord): boolean {
  return inode.directory?.quota !== undefined;
}

async function quotaUsage(space: Namespace, { id, directory }: Inode): Promise<QuotaUsage> {
  return { directory: id, limit: must(directory?.quota), used: await readSum(space.kv.snapshot, id, TOTAL, RECENT) };
}
