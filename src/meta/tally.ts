/** Amounts of usage, in memory and in the store's counters. */
import type { ByteString } from "../core/bytes.ts";
import { type Reads, readCounter, type Transaction } from "../kv/kv.ts";
import type { Usage } from "../protocol/trees.ts";
import { type UsageCounter, usageKey } from "./records.ts";

/** Three sparse files can pass 2^53 bytes, and 2,048 overflow a counter. So whole lumps of a file are summed apart. */
const LUMP_BYTES = 2 ** 26;
export const PARTS = ["lumps", "bytes", "inodes"] as const;
type Part = (typeof PARTS)[number];

/** Usage in a form that adds up exactly. */
export type Amount = Readonly<Record<Part, number>>;
export const NO_AMOUNT: Amount = { lumps: 0, bytes: 0, inodes: 0 };

export function amountOf({ bytes, inodes }: Usage): Amount {
  return { lumps: Math.floor(bytes / LUMP_BYTES), bytes: bytes % LUMP_BYTES, inodes };
}

export function usageOf({ lumps, bytes, inodes }: Amount): Usage {
  return { bytes: lumps * LUMP_BYTES + bytes, inodes };
}

export function partKey(counter: UsageCounter, directory: number, part: Part): ByteString {
  return part === "lumps" ? `${usageKey(counter, directory, "bytes")}+` : usageKey(counter, directory, part);
}

function plus(a: Amount, b: Amount, sign = 1): Amount {
  return { lumps: a.lumps + sign * b.lumps, bytes: a.bytes + sign * b.bytes, inodes: a.inodes + sign * b.inodes };
}

/** Changes of usage, by directory. */
export class Tally {
  readonly #changes = new Map<number, Amount>();

  add(directory: number | undefined, change: Amount, sign = 1): this {
    if (directory === undefined) return this;
    this.#changes.set(directory, plus(this.#changes.get(directory) ?? NO_AMOUNT, change, sign));
    return this;
  }

  /** Leaves out those that cancel. */
  [Symbol.iterator](): Iterator<[number, Amount]> {
    return this.#changes.entries().filter(([, change]) => PARTS.some((part) => change[part] !== 0));
  }
}

export async function readUsage(from: Reads, counter: UsageCounter, directory: number): Promise<Amount> {
  const [lumps, bytes, inodes] = await Promise.all(PARTS.map((part) => from.get(partKey(counter, directory, part))));
  return { lumps: readCounter(lumps), bytes: readCounter(bytes), inodes: readCounter(inodes) };
}

export function addUsage(kv: Transaction, counter: UsageCounter, directory: number, change: Amount): void {
  for (const part of PARTS) if (change[part] !== 0) kv.add(partKey(counter, directory, part), change[part]);
}

/** For a reply. Counters can pass below zero for a moment, and sparse files can add up to more than a message holds. */
export async function readSum(from: Reads, directory: number, ...counters: UsageCounter[]): Promise<Usage> {
  const amounts = await Promise.all(counters.map((counter) => readUsage(from, counter, directory)));
  const { bytes, inodes } = usageOf(amounts.reduce((sum, amount) => plus(sum, amount), NO_AMOUNT));
  return { bytes: Math.min(Math.max(0, bytes), Number.MAX_SAFE_INTEGER), inodes: Math.max(0, inodes) };
}
