/**
 * An ordered record of what a store commits, kept in the store itself until someone takes it away.
 * It is off until `startJournal`. An engine with one writer at a time adds a row with each group of commits.
 */
import { type ByteString, ordered64 } from "../core/bytes.ts";
import { byteString, bytes, decode, encode, list, optional, struct, u53, type Value } from "../core/layout.ts";
import type { Reads, Transaction } from "./kv.ts";
import { changesIn, type KeyChange, type Overlay } from "./overlay.ts";

/** The keys from this one on are the journal's and its reader's, and changes to them are not recorded. */
export const END_OF_DATA: ByteString = "\xfe\xff";

/** A u53: the number of the last row. The first is 1. */
const HEAD_KEY = `${END_OF_DATA}head`;
const ROWS = `${END_OF_DATA}row`;
const rowKey = (row: number): ByteString => ROWS + ordered64(row);

/** Without a value, the key is cleared. Sums and cleared ranges are spelt out, so applying it twice does no harm. */
export const Changes = list(struct({ key: byteString, value: optional(bytes) }));

/** `at` is in milliseconds since 1970. */
export const Row = struct({ at: u53, changes: Changes });
export type Row = Value<typeof Row>;

/** For an engine: adds the row of the changes in `draft` to it, so that both are committed or neither. */
export function addRow(draft: Overlay, wallMs: number): void {
  const head = draft.get(HEAD_KEY);
  if (head === undefined) return;
  const changes = [...changesIn(draft.tree, "", END_OF_DATA)];
  if (changes.length === 0) return;
  const row = decode(u53, head) + 1;
  draft.change(rowKey(row), encode(Row, { at: Math.floor(wallMs), changes }));
  draft.change(HEAD_KEY, encode(u53, row));
}

/** For an engine's own log: a group's changes, less those that its row repeats. */
export function condense(changes: readonly KeyChange[]): readonly KeyChange[] {
  return changes.findLast(addsRow) === undefined ? changes : changes.filter(({ key }) => key >= END_OF_DATA);
}

/** Undoes `condense`. */
export function expand(changes: readonly KeyChange[]): readonly KeyChange[] {
  const row = changes.findLast(addsRow)?.value;
  return row === undefined ? changes : [...decode(Row, row).changes, ...changes];
}

function addsRow({ key, value }: KeyChange): boolean {
  return value !== undefined && key.startsWith(ROWS);
}

export function startJournal(transaction: Transaction): void {
  transaction.set(HEAD_KEY, encode(u53, 0));
}

/** Zero if there has been none. */
export async function lastRow(reads: Reads): Promise<number> {
  const head = await reads.get(HEAD_KEY);
  return head === undefined ? 0 : decode(u53, head);
}

/** Up to `count` encoded rows, from `first` on. */
export async function readRows(reads: Reads, first: number, count: number): Promise<Buffer[]> {
  return (await reads.range(rowKey(first), rowKey(first + count), count)).map(({ value }) => value);
}

export function dropRows(transaction: Transaction, first: number, last: number): void {
  transaction.clearRange(rowKey(first), rowKey(last + 1));
}
