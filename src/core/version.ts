import { type ByteString, ordered32, ordered64, readOrdered } from "./bytes.ts";

/**
 * Names one update of a chain: (chain version, the head's restart count, its counter).
 * Never reused. Later updates compare greater.
 */
export type Version = ByteString;

/** The version of an absent chunk, and of a chain that was never updated. Sorts first. */
export const NO_VERSION: Version = "";

export function makeVersion(chainVersion: number, restarts: number, counter: number): Version {
  return ordered32(chainVersion) + ordered32(restarts) + ordered64(counter);
}

export function earlier(a: Version, b: Version): Version {
  if (a < b) return a;
  return b;
}

export function formatVersion(version: Version): string {
  if (version === NO_VERSION) return "none";
  return `${readOrdered(version, 0, 4)}.${readOrdered(version, 4, 4)}.${readOrdered(version, 8, 8)}`;
}
