import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { decode } from "../../src/core/layout.ts";
import { dropRows, END_OF_DATA, lastRow, Row, readRows, startJournal } from "../../src/kv/journal.ts";
import type { Kv, Transaction } from "../../src/kv/kv.ts";
import { openLmdbKv } from "../../src/kv/lmdb-kv.ts";

async function commit<T>(kv: Kv, body: (transaction: Transaction) => T): Promise<Awaited<T>> {
  const attempt = kv.begin();
  const result = await body(attempt);
  await attempt.commit();
  return result;
}

test("the rows that two users of an embedded store add replay to its contents, across folds and a reopening", async () => {
  const dir = mkdtempSync(join(tmpdir(), "catena-journal-"));
  onTestFinished(() => rmSync(dir, { recursive: true }));
  const users = [await openLmdbKv(dir), await openLmdbKv(dir)];
  await commit(users[0], startJournal);
  for (let i = 0; i < 120; i++) {
    await commit(users[i % 2], (transaction) => {
      if (i % 25 === 0) transaction.clearRange("k1", "k3");
      transaction.set(`k${i % 40}`, Buffer.alloc(20_000, i));
      transaction.add("count", 1);
    });
  }
  await Promise.all(users.map((user) => user.close()));

  const kv = await openLmdbKv(dir);
  const replayed = new Map<string, Buffer>();
  for (const row of await commit(kv, (transaction) => readRows(transaction, 1, 1000))) {
    for (const { key, value } of decode(Row, row).changes) value ? replayed.set(key, value) : replayed.delete(key);
  }
  const stored = await commit(kv, (transaction) => transaction.range("", END_OF_DATA, 1000));
  expect(stored.map(({ key }) => key)).toEqual([...replayed.keys()].sort());
  expect(stored.every(({ key, value }) => replayed.get(key).equals(value))).toBe(true);
  expect(replayed.get("count").readBigInt64LE()).toBe(120n);

  await commit(kv, (transaction) => dropRows(transaction, 1, 120));
  expect(await commit(kv, lastRow)).toBe(120);
  expect(await commit(kv, (transaction) => readRows(transaction, 1, 1000))).toEqual([]);
  await kv.close();
});
