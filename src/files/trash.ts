/** The trash as one user sees it below one directory. Paths start there, and follow no symlink. */
import type { ByteString } from "../core/bytes.ts";
import { type Clock, sleep } from "../core/clock.ts";
import { Fault, isFault, isFaultCode, must } from "../core/errors.ts";
import { maySearch } from "../protocol/access.ts";
import { getattr, lookup, MAX_NAME_LENGTH } from "../protocol/meta.ts";
import { type Caller, listTrash, MAX_TRASH_BATCH, purge, restore, type TrashItem } from "../protocol/trees.ts";
import type { Place } from "./client.ts";
import type { MetaClient } from "./meta-client.ts";

const FILLING_POLL_MS = 100;
/** For one listing. */
export const MAX_LISTED = 100_000;

/** `holds` counts the name itself, and all that went with it. */
export type Deleted = Pick<TrashItem, "path" | "inode" | "type" | "holds" | "uid" | "removedAt" | "keptUntil">;

export interface RestoreOptions {
  /** Another path to put it at. Its directory must exist. */
  readonly to?: ByteString;
  /** Chooses among several that had the path. By default, the last one deleted. */
  readonly inode?: number;
  /** Brings back all that was deleted in the directory since this time, in milliseconds. It may itself still be there. */
  readonly since?: number;
  /** Hears of each inode that comes back, and of its directory. */
  readonly onChanged?: (inode: number) => void;
}

export interface Restored {
  /** How many names came back. */
  count: number;
  /** How many stay in the trash since they could not, and the first of them. */
  refused: number;
  firstRefusal?: { readonly path: ByteString; readonly message: string };
  /** How many other names were deleted in its directories, earlier or by other programs. They stay in the trash. */
  passedOver: number;
}

interface Tally {
  readonly counts: Restored;
  cameBack(parent: number, inode: number): void;
}

interface Only {
  readonly parent: number;
  readonly name?: ByteString;
}

export class Trash {
  readonly #meta: MetaClient;
  readonly #clock: Clock;
  readonly #sight: { readonly scope: number; readonly caller: Caller };

  constructor(meta: MetaClient, clock: Clock, scope: number, caller: Caller) {
    this.#meta = meta;
    this.#clock = clock;
    this.#sight = { scope, caller };
  }

  /** What was deleted at or below `path`, oldest first. Unless `each`, what went with a directory counts as part of it. */
  async list(path: ByteString, each = false): Promise<Deleted[]> {
    return (await this.latest(path, each)).items;
  }

  /** As `list`, which gives only the last `MAX_LISTED`. It also tells how many older ones there are. */
  async latest(path: ByteString, each: boolean): Promise<{ items: Deleted[]; omitted: number }> {
    const top = namesOf(path).join("/");
    const listed: TrashItem[] = [];
    let omitted = 0;
    const trim = (): void => {
      omitted += listed.sort((a, b) => a.removedAt - b.removedAt).splice(0, listed.length - MAX_LISTED).length;
    };
    const inside = new Map<number, { bytes: number; inodes: number; directories: number[] }>();
    for await (const item of this.#below(top)) {
      if (each || !item.wentWithParent || item.path === top) listed.push(item);
      if (listed.length === 2 * MAX_LISTED) trim();
      if (!item.wentWithParent) continue;
      const sum = inside.getOrInsertComputed(item.parent, () => ({ bytes: 0, inodes: 0, directories: [] }));
      sum.bytes += item.holds.bytes;
      sum.inodes += namesIn(item);
      if (item.type === "directory") sum.directories.push(item.inode);
    }
    const withInside = (item: TrashItem): Deleted => {
      const { path, inode, type, uid, removedAt, keptUntil } = item;
      let [bytes, inodes] = [item.holds.bytes, namesIn(item)];
      const directories = type === "directory" && !each ? [inode] : [];
      for (const directory of directories) {
        const sum = inside.get(directory);
        bytes = Math.min(bytes + (sum?.bytes ?? 0), Number.MAX_SAFE_INTEGER);
        inodes += sum?.inodes ?? 0;
        for (const below of sum?.directories ?? []) directories.push(below);
      }
      return { path, inode, type, holds: { bytes, inodes }, uid, removedAt, keptUntil };
    };
    trim();
    return { items: listed.map(withInside), omitted };
  }

  /** A directory comes back with all that the same program deleted in it. Missing parents come back empty. */
  async restore(path: ByteString, options: RestoreOptions = {}): Promise<Restored> {
    const counts: Restored = { count: 0, refused: 0, passedOver: 0 };
    const cameBack = (parent: number, inode: number): void => {
      counts.count++;
      options.onChanged?.(parent);
      options.onChanged?.(inode);
    };
    await this.#restore(namesOf(path), options, { counts, cameBack });
    return counts;
  }

  async #restore(names: readonly ByteString[], { to, inode, since }: RestoreOptions, tally: Tally): Promise<void> {
    await this.#checkWay(names);
    if (to !== undefined) await this.#checkWay(namesOf(to));
    const there = since === undefined || to !== undefined ? undefined : await this.#liveDirectory(names);
    if (since !== undefined && there !== undefined) return this.#restoreSince(names.join("/"), since, tally);
    const item = await this.#find(names, (each) => inode === undefined || each.inode === inode);
    if (item === undefined) {
      const isThere = (await this.#liveDirectory(names)) !== undefined;
      const fix = isThere ? '; to bring back what was deleted in that directory, say "since" when' : "";
      throw new Fault("NotFound", `the trash has nothing of yours from that path${fix}`);
    }
    const place = to === undefined ? await this.#makeWayTo(names, tally) : await this.#placeOf(namesOf(to));
    await this.#restoreOne(item, place, tally);
    const belongs = (each: TrashItem) => each.sweep === item.sweep || each.removedAt >= (since ?? Infinity);
    if (item.type === "directory") await this.#fill([item.inode], belongs, tally);
  }

  /** Or its faults would tell which names there are in a directory that the user may not search. */
  async #checkWay(names: readonly ByteString[]): Promise<void> {
    let at: number | undefined = this.#sight.scope;
    for (const name of names) {
      if (at === undefined) return;
      const directory = await this.#meta.call(getattr, { inode: at });
      if (!maySearch(this.#sight.caller, directory)) throw new Fault("AccessDenied", "permission denied on the way");
      at = await this.#subdirectory(at, name);
    }
  }

  /** Ends for good what the user owns of all that was deleted at or below `path`. Resolves with how many names. */
  async empty(path: ByteString): Promise<number> {
    const probe = { ...this.#sight, only: { parent: this.#sight.scope, name: "-" }, from: "" };
    while ((await this.#meta.call(listTrash, probe)).filling) await sleep(this.#clock, FILLING_POLL_MS);
    let purged = 0;
    for await (const items of inBatches(this.#below(namesOf(path).join("/")))) {
      purged += (await this.#meta.mutate(purge, { ...this.#sight, keys: items.map(({ key }) => key) })).purged;
    }
    return purged;
  }

  async *#items(only?: Only): AsyncGenerator<TrashItem> {
    for (let from: ByteString | undefined = ""; from !== undefined;) {
      const start: ByteString = from;
      const page = await this.#meta.call(listTrash, { ...this.#sight, only, from: start });
      yield* page.items;
      from = page.next;
    }
  }

  async *#below(top: ByteString): AsyncGenerator<TrashItem> {
    for await (const item of this.#items()) {
      if (top === "" || item.path === top || item.path.startsWith(`${top}/`)) yield item;
    }
  }

  /** Looks in every directory that has or had the path: one may have been deleted and made again. */
  async #find(names: readonly ByteString[], fits: (item: TrashItem) => boolean): Promise<TrashItem | undefined> {
    let parents = [this.#sight.scope];
    let found: TrashItem | undefined;
    for (const [i, name] of names.entries()) {
      const next: number[] = [];
      for (const parent of parents) {
        for await (const item of this.#items({ parent, name })) {
          if (item.type === "directory") next.push(item.inode);
          if (i === names.length - 1 && fits(item) && item.removedAt >= (found?.removedAt ?? 0)) found = item;
        }
        const live = await this.#subdirectory(parent, name);
        if (live !== undefined) next.push(live);
      }
      parents = next;
    }
    return found ?? this.#findOutOfSight(names.join("/"), fits);
  }

  /** A user's file may have been in a deleted directory that is not theirs. */
  async #findOutOfSight(path: ByteString, fits: (item: TrashItem) => boolean): Promise<TrashItem | undefined> {
    let found: TrashItem | undefined;
    for await (const item of this.#below(path)) {
      if (item.path === path && fits(item) && item.removedAt >= (found?.removedAt ?? 0)) found = item;
    }
    return found;
  }

  async #subdirectory(parent: number, name: ByteString): Promise<number | undefined> {
    try {
      const { id, type } = await this.#meta.call(lookup, { parent, name });
      return type === "directory" ? id : undefined;
    } catch (error) {
      if (isFault(error, "NotFound") || isFault(error, "StaleFile")) return undefined;
      throw error;
    }
  }

  async #liveDirectory(names: readonly ByteString[]): Promise<number | undefined> {
    let at: number | undefined = this.#sight.scope;
    for (const name of names) if (at !== undefined) at = await this.#subdirectory(at, name);
    return at;
  }

  async #placeOf(names: readonly ByteString[]): Promise<Place> {
    const name = names.at(-1);
    if (name === undefined) throw new Fault("Exists", "the destination already exists");
    const parent = await this.#liveDirectory(names.slice(0, -1));
    if (parent === undefined) throw new Fault("NotFound", "the destination's directory does not exist");
    return { parent, name };
  }

  async #makeWayTo(names: readonly ByteString[], tally: Tally): Promise<Place> {
    let parent = this.#sight.scope;
    for (const [i, name] of names.slice(0, -1).entries()) {
      let next = await this.#subdirectory(parent, name);
      if (next === undefined) {
        const item = await this.#find(names.slice(0, i + 1), ({ type }) => type === "directory");
        if (item === undefined) throw new Fault("NotFound", "its directory is gone; restore it to another path");
        await this.#restoreOne(item, { parent, name }, tally);
        next = item.inode;
      }
      parent = next;
    }
    return { parent, name: must(names.at(-1)) };
  }

  async #restoreOne({ key, inode }: TrashItem, to: Place, tally: Tally): Promise<void> {
    const { refusal } = must((await this.#meta.mutate(restore, { ...this.#sight, items: [{ key, to }] }))[0]);
    if (refusal === undefined) return tally.cameBack(to.parent, inode);
    const fix = refusal.code === "Exists" ? "; move that away, or restore to another path" : "";
    throw new Fault(isFaultCode(refusal.code) ? refusal.code : "Internal", refusal.message + fix);
  }

  /** Starts from the directories that are still there. The rest come back with them, or not at all. */
  async #restoreSince(top: ByteString, since: number, tally: Tally): Promise<void> {
    const parents = new Set<number>();
    const removed = new Set<number>();
    for await (const { path, parent, inode, type, removedAt } of this.#below(top)) {
      if (type === "directory") removed.add(inode);
      if (removedAt >= since && path !== top) parents.add(parent);
    }
    await this.#fill([...parents.difference(removed)], ({ removedAt }) => removedAt >= since, tally);
  }

  async #fill(directories: number[], belongs: (item: TrashItem) => boolean, tally: Tally): Promise<void> {
    for (const parent of directories) {
      for await (const batch of inBatches(lastOfEachName(this.#items({ parent }), belongs, tally.counts))) {
        const outcomes = await this.#meta.mutate(restore, { ...this.#sight, items: batch.map(({ key }) => ({ key })) });
        for (const [i, { path, inode, type }] of batch.entries()) {
          const { refusal } = must(outcomes[i]);
          if (refusal === undefined) {
            tally.cameBack(parent, inode);
            if (type === "directory") directories.push(inode);
          } else {
            tally.counts.refused++;
            tally.counts.firstRefusal ??= { path, message: refusal.message };
          }
        }
      }
    }
  }
}

async function* lastOfEachName(
  items: AsyncIterable<TrashItem>,
  belongs: (item: TrashItem) => boolean,
  tally: Restored,
): AsyncGenerator<TrashItem> {
  let last: TrashItem | undefined;
  for await (const item of items) {
    if (!belongs(item) || item.name === last?.name) tally.passedOver++;
    if (!belongs(item)) continue;
    if (last !== undefined && last.name !== item.name) yield last;
    last = item;
  }
  if (last !== undefined) yield last;
}

async function* inBatches(items: AsyncIterable<TrashItem>): AsyncGenerator<TrashItem[]> {
  const batch: TrashItem[] = [];
  for await (const item of items) if (batch.push(item) === MAX_TRASH_BATCH) yield batch.splice(0);
  if (batch.length > 0) yield batch;
}

/** What a directory holds leaves out the directory itself. */
function namesIn({ type, holds }: TrashItem): number {
  return holds.inodes + (type === "directory" ? 1 : 0);
}

function namesOf(path: ByteString): ByteString[] {
  const names = path.split("/").filter((name) => name !== "" && name !== ".");
  if (names.includes("..")) throw new Fault("Invalid", 'a path in the trash cannot hold ".."');
  if (names.some((name) => name.length > MAX_NAME_LENGTH)) {
    throw new Fault("NameTooLong", `a name is limited to ${MAX_NAME_LENGTH} bytes`);
  }
  return names;
}
