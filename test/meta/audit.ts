/** What must hold of the metadata at rest, worked out from the stored keys alone. */
import assert from "node:assert/strict";
import { decode } from "../../src/core/layout.ts";
import { type Pair, readCounter } from "../../src/kv/kv.ts";
import * as records from "../../src/meta/records.ts";
import { PARTS, partKey, usageOf } from "../../src/meta/tally.ts";
import { keyOfItem } from "../../src/meta/trash.ts";
import { ROOT_INODE } from "../../src/protocol/meta.ts";

const { EntryRecord, HandleRecord, InodeRecord, TrashRecord, leadingNumber } = records;
const NAME_AT = records.entryKey(0, "").length;

/** Whether the background has nothing left to sum or empty. */
export function isAtRest(pairs: Pair[]): boolean {
  const queues = [records.PENDING, records.RECENT, records.RAZINGS];
  return !pairs.some(({ key }) => queues.some((prefix) => key.startsWith(prefix)));
}

export function auditNamespace(pairs: Pair[]): void {
  const stored = new Map(pairs.map(({ key, value }) => [key, value]));
  const under = (prefix: string) => pairs.filter(({ key }) => key.startsWith(prefix));
  const inodes = new Map(
    under(records.INODES)
      .filter(({ key }) => key.length === NAME_AT)
      .map(({ key, value }) => [leadingNumber(key), decode(InodeRecord, value)]),
  );
  const entries = under("DENT").map(({ key, value }) => ({
    parent: leadingNumber(key),
    name: key.slice(NAME_AT),
    inode: decode(EntryRecord, value).id,
  }));
  const items = under(records.TRASH).map(({ value }) => decode(TrashRecord, value));
  const handles = under("HNDL").map(({ value }) => decode(HandleRecord, value));
  const [names, trashed, held] = [entries, items, handles].map((all) => Map.groupBy(all, ({ inode }) => inode));

  for (const { inode } of [...entries, ...items, ...handles]) assert(inodes.has(inode), `inode ${inode} is missing`);
  for (const { parent } of entries) assert(inodes.get(parent)?.inode.nlink > 0, `${parent} is gone, but has entries`);
  for (const { parent } of items) assert(inodes.has(parent), `an item was in ${parent}, which is gone`);

  const totals = new Map();
  const otherNames = [];
  for (const [id, { inode, home, removal, ...record }] of inodes) {
    const own = names.get(id) ?? [];
    assert.equal(record.trashed, trashed.get(id)?.length ?? 0, `the items of ${id}`);
    assert.equal(record.handles, held.get(id)?.length ?? 0, `the handles of ${id}`);
    if (id === ROOT_INODE) continue;
    assert(own.length + record.trashed + record.handles > 0, `nothing keeps ${id}`);
    assert.equal(inode.nlink, inode.directory ? 2 * own.length : own.length, `the links of ${id}`);
    assert.equal(removal !== undefined, inode.type === "directory" && own.length === 0, `the removal of ${id}`);
    if (own.length === 0) continue;

    const others = own.filter(({ parent, name }) => parent !== home.parent || name !== home.name);
    assert.equal(others.length, own.length - 1, `the home of ${id} is one of its names`);
    otherNames.push(...others.map(({ parent, name }) => records.otherNameKey(id, parent, name)));
    for (let at = home.parent, depth = 0; ; at = inodes.get(at).home.parent) {
      assert(++depth <= inodes.size, `${id} lies in a loop`);
      const sum = totals.getOrInsert(at, { bytes: 0, inodes: 0 });
      sum.bytes += inode.file ? (record.cut ?? inode).length : 0;
      sum.inodes++;
      if (at === ROOT_INODE) break;
    }
  }
  const keysUnder = (prefix: string) => under(prefix).map(({ key }) => key);
  assert.deepEqual(keysUnder("LINK"), otherNames.sort());

  for (const id of new Set([...inodes.keys(), ...keysUnder(records.TOTAL).map(leadingNumber)])) {
    const parts = PARTS.map((part) => [part, readCounter(stored.get(partKey(records.TOTAL, id, part)))]);
    assert.deepEqual(
      usageOf(Object.fromEntries(parts)),
      totals.get(id) ?? { bytes: 0, inodes: 0 },
      `the usage of ${id}`,
    );
  }
  for (const id of [...keysUnder(records.TOTAL), ...keysUnder("XATR")].map(leadingNumber)) {
    assert(inodes.has(id), `keys of ${id} outlive it`);
  }

  const due = new Set(keysUnder(records.DUE));
  for (const item of items) {
    const waits = item.keptUntil === 0 && items.some(({ parent }) => parent === item.inode);
    assert(
      due.delete(records.dueKey(item.keptUntil, keyOfItem(item))) || waits,
      `the item of ${item.inode} never ends`,
    );
  }
  assert.equal(due.size, 0, "something is due that is not in the trash");
}
