/**
 * Removes a tree. Its top goes to the trash at once, which closes all of it to changes. The background then moves each
 * entry there too, from the top down, so that it ends up as if a program had removed the names one by one.
 */
import { type ByteString, keyAfter, prefixEnd } from "../core/bytes.ts";
import { Fault, must } from "../core/errors.ts";
import { decode } from "../core/layout.ts";
import { isRoot, mayList, mayRemove } from "../protocol/access.ts";
import { type Changed, type Inode, MAX_NAME_LENGTH, MAX_PATH_LENGTH, type RequestOf } from "../protocol/meta.ts";
import type * as Trees from "../protocol/trees.ts";
import type { Caller } from "../protocol/trees.ts";
import { checkCaller } from "./checks.ts";
import { saveOrRetire } from "./lifecycle.ts";
import { hasEntries } from "./names.ts";
import { type Namespace, notDirectory, type Place, quoted } from "./namespace.ts";
import { EntryRecord, entryKey, type InodeRecord, RAZINGS, Razing, razingKey, trailingNumber } from "./records.ts";
import type { Store } from "./store.ts";
import { discard, itemOf, reconsider, reinstate, type Sweep, sweepOfRequest } from "./trash.ts";

/** A tree of up to this many entries is removed whole or not at all. */
const ENTRIES_CHECKED_FIRST = 1024;
const ENTRIES_PER_TRANSACTION = 128;

export async function removeTree(space: Namespace, request: RequestOf<typeof Trees.removeTree>): Promise<Changed> {
  const { id, caller } = request;
  checkCaller(caller);
  const [parent, record] = await Promise.all([space.loadParent(request.parent), space.loadNamed(request)]);
  if (record.inode.type !== "directory") throw notDirectory();
  if (!mayRemove(caller, parent, record.inode)) throw denied(request.name);
  if (!isRoot(caller)) await checkFirstEntries(space, record.inode, request.name, caller);
  const inode = await raze(space, record, request, caller, sweepOfRequest(id, caller.uid));
  return { inode, parent: await space.describe(parent) };
}

/** Resolves once no tree is left to empty. */
export async function finishRazings(store: Store): Promise<void> {
  while (await store.run(razeSome));
}

/** Reads without conflict, or a tree in which programs are busy could never be removed. */
async function checkFirstEntries(space: Namespace, top: Inode, name: ByteString, caller: Caller): Promise<void> {
  const directories = [{ directory: top, path: name }];
  let left = ENTRIES_CHECKED_FIRST;
  for (const { directory, path } of directories) {
    const prefix = entryKey(directory.id, "");
    for (const { key, value } of await space.kv.snapshot.range(prefix, prefixEnd(prefix), left)) {
      const { inode } = await space.peek(decode(EntryRecord, value).id);
      const entryPath = `${path}/${key.slice(prefix.length)}`;
      if (!mayEmpty(caller, directory, inode)) throw denied(mayList(caller, directory) ? entryPath : path);
      if (inode.type === "directory") directories.push({ directory: inode, path: entryPath });
      if (--left === 0) return;
    }
  }
}

async function raze(space: Namespace, record: InodeRecord, place: Place, caller: Caller, sweep: Sweep): Promise<Inode> {
  const { id, type } = record.inode;
  if (type === "directory" && (await hasEntries(space, id))) {
    space.write(Razing, razingKey(id), { caller, sweep: sweep.mark, after: "" });
  }
  return saveOrRetire(space, await discard(space, record, place, sweep));
}

/** Resolves with whether there was anything to do. */
async function razeSome(space: Namespace): Promise<boolean> {
  let left = ENTRIES_PER_TRANSACTION;
  while (left > 0) {
    const [next] = await space.kv.snapshot.range(RAZINGS, prefixEnd(RAZINGS), 1);
    if (next === undefined) break;
    left -= 1 + (await razeEntries(space, trailingNumber(next.key), left));
  }
  return left < ENTRIES_PER_TRANSACTION;
}

async function razeEntries(space: Namespace, directory: number, limit: number): Promise<number> {
  const razing = must(await space.read(Razing, razingKey(directory)));
  const { caller } = razing;
  const prefix = entryKey(directory, "");
  const pairs = await space.kv.range(keyAfter(prefix + razing.after), prefixEnd(prefix), limit);
  const { inode: parent } = must(await space.find(directory));
  let { after } = razing;
  for (const { key, value } of pairs) {
    after = key.slice(prefix.length);
    const record = await space.load(decode(EntryRecord, value).id);
    if (!mayEmpty(caller, parent, record.inode)) continue;
    await raze(space, record, { parent: directory, name: after }, caller, { remover: caller.uid, mark: razing.sweep });
  }
  const putsBack = pairs.length < limit && (await hasEntries(space, directory));
  // To put a directory back would end the emptying of any above it, so those go first.
  const above = putsBack ? await razingAbove(space, directory) : undefined;
  if (pairs.length === limit || above !== undefined) {
    space.write(Razing, razingKey(directory), { ...razing, after });
  } else {
    space.kv.clear(razingKey(directory));
    await (putsBack ? putBack : reconsider)(space, directory);
  }
  return pairs.length + (above === undefined ? 0 : await razeEntries(space, above, limit - pairs.length));
}

async function razingAbove(space: Namespace, directory: number): Promise<number | undefined> {
  for (const { inode, removal } of (await space.lineage(directory)).slice(1)) {
    if (removal !== undefined && (await space.kv.get(razingKey(inode.id))) !== undefined) return inode.id;
  }
  return undefined;
}

/** For a directory that holds what the caller may not remove. Where a name has been taken, it gets one beside that. */
async function putBack(space: Namespace, directory: number): Promise<void> {
  space.host.metrics.count("meta_tree_put_back");
  space.overdraws = true;
  for (const record of (await space.lineage(directory)).reverse()) {
    if (record.removal === undefined) continue;
    const { parent } = record.home;
    let { name } = record.home;
    for (let attempt = 1; await space.entry({ parent, name }); attempt++) {
      const suffix = `.not-removed-${attempt}`;
      name = record.home.name.slice(0, MAX_NAME_LENGTH - suffix.length) + suffix;
    }
    await reinstate(space, await itemOf(space, record), { parent, name });
  }
}

function mayEmpty(caller: Caller, directory: Inode, entry: Inode): boolean {
  return mayList(caller, directory) && mayRemove(caller, directory, entry);
}

function denied(path: ByteString): Fault {
  // The refusal is stored, and a tree can be deeper than any path.
  const shown = path.length > MAX_PATH_LENGTH ? `...${path.slice(-MAX_PATH_LENGTH)}` : path;
  return new Fault("AccessDenied", `this user may not remove ${quoted(shown)}; nothing was removed`);
}
