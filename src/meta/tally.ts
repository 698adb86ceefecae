/** Amounts of usage, in memory and in the store's counters. */
import { type Reads, readCounter, type Transaction } from "../kv/kv.ts";
import type { Usage } from "../protocol/trees.ts";
import { type Measure, type UsageCounter, usageKey } from "./records.ts";

export const BOTH_MEASURES: readonly Measure[] = ["bytes", "inodes"];

/** Changes of usage, by directory. */
export class Tally {
  readonly #changes = new Map<number, Usage>();

  add(directory: number | undefined, { bytes, inodes }: Usage, sign = 1): this {
    if (directory === undefined) return this;
    const sum = this.#changes.get(directory) ?? { bytes: 0, inodes: 0 };
    this.#changes.set(directory, { bytes: sum.bytes + sign * bytes, inodes: sum.inodes + sign * inodes });
    return this;
  }

  /** Leaves out those that cancel. */
  [Symbol.iterator](): Iterator<[number, Usage]> {
    return this.#changes.entries().filter(([, { bytes, inodes }]) => bytes !== 0 || inodes !== 0);
  }
}

export async function readUsage(from: Reads, counter: UsageCounter, directory: number): Promise<Usage> {
  const [bytes, inodes] = await Promise.all(BOTH_MEASURES.map((each) => from.get(usageKey(counter, directory, each))));
  return { bytes: readCounter(bytes), inodes: readCounter(inodes) };
}

export function addUsage(kv: Transaction, counter: UsageCounter, directory: number, change: Usage): void {
  for (const measure of BOTH_MEASURES) {
    if (change[measure] !== 0) kv.add(usageKey(counter, directory, measure), change[measure]);
  }
}

/** For a reply. Counters can pass below zero for a moment, and sparse files can add up to more than a message holds. */
export async function readSum(from: Reads, directory: number, ...counters: UsageCounter[]): Promise<Usage> {
  const parts = await Promise.all(counters.map((counter) => readUsage(from, counter, directory)));
  const sum = (measure: Measure): number => {
    const exact = parts.reduce((all, part) => all + part[measure], 0);
    return Math.min(Math.max(0, exact), Number.MAX_SAFE_INTEGER);
  };
  return { bytes: sum("bytes"), inodes: sum("inodes") };
}
