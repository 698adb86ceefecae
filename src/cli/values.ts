/** Parsers for the values of flags. Commander names the flag, and adds the message. */
import { isIP } from "node:net";
import { InvalidArgumentError } from "commander";
import { GiB, KiB, MiB } from "../core/bytes.ts";
import type { DiskPlan } from "./plan.ts";

export const MIN_DISK_SIZE = 64 * MiB;

const SIZE = /^(\d+(?:\.\d+)?)(?:([kmgtp])i?)?b?$/i;
const SIZE_UNITS = "kmgtp";
const THOUSAND = 1000;
const NO_LIMIT = /^(none|unlimited|off)$/i;
const DURATION_PART = /(\d+(?:\.\d+)?) ?([a-z]+) ?/gi;
const TIME_UNITS = [
  { symbol: "ms", words: /^ms$/, ms: 1 },
  { symbol: "s", words: /^(s|secs?|seconds?)$/i, ms: 1000 },
  // A capital M could be taken for months.
  { symbol: "m", words: /^(m|mins?|minutes?)$/, ms: 60_000 },
  { symbol: "h", words: /^(h|hrs?|hours?)$/i, ms: 3_600_000 },
  { symbol: "d", words: /^(d|days?)$/i, ms: 86_400_000 },
  { symbol: "w", words: /^(w|weeks?)$/i, ms: 604_800_000 },
];

export function countUpTo(most: number): (text: string) => number {
  return (text) => {
    if (/^[1-9]\d*$/.test(text) && Number(text) <= most) return Number(text);
    throw new InvalidArgumentError(`Give a whole number from 1 to ${most}.`);
  };
}

/** An unset shell variable must not stand for the current directory. */
export function somePath(text: string): string {
  if (text === "") throw new InvalidArgumentError("Give a path.");
  return text;
}

export function ipAddress(text: string): string {
  const address = text.replace(/^\[(.*)\]$/, "$1");
  // Clients are told this very address, so a wildcard will not do.
  if (isIP(address) !== 0 && /[^0:.]/.test(address)) return address;
  throw new InvalidArgumentError("Give one IP address of this machine, without a port, such as 10.0.0.5.");
}

/** PATH[:SIZE]. What follows the last colon is a size unless it holds a slash. */
export function addDisk(text: string, earlier: readonly DiskPlan[] = []): DiskPlan[] {
  const [, path, size] = /^(.*):([^:/]*)$/s.exec(text) ?? [];
  const disk = size === undefined ? { path: somePath(text) } : { path: somePath(path ?? ""), capacity: diskSize(size) };
  return [...earlier, disk];
}

function diskSize(text: string): number {
  const size = parseSize(text);
  if (size !== undefined && size >= MIN_DISK_SIZE) return size;
  throw new InvalidArgumentError(`Give a size of ${MIN_DISK_SIZE / MiB}M or more, such as /data:500G.`);
}

/** The metadata service says which sizes a chunk may have. */
export function chunkSize(text: string): number {
  const size = parseSize(text);
  if (size !== undefined && size <= GiB) return size;
  throw new InvalidArgumentError("Give a size such as 512K or 4M.");
}

export type Limit = number | "none";

export function byteLimit(text: string): Limit {
  const limit = NO_LIMIT.test(text) ? "none" : parseSize(text);
  if (limit !== undefined) return limit;
  throw new InvalidArgumentError('Give a size such as 500M or 10G, or "none".');
}

export function inodeLimit(text: string): Limit {
  if (NO_LIMIT.test(text)) return "none";
  const limit = /^\d+$|^[\d.]+[kmg]$/i.test(text) ? parseSize(text, THOUSAND) : undefined;
  if (limit !== undefined) return limit;
  throw new InvalidArgumentError('Give a count such as 5000 or 2M, or "none".');
}

function parseSize(text: string, base = KiB): number | undefined {
  const [, digits, unit] = SIZE.exec(text) ?? [];
  const power = unit === undefined ? 0 : SIZE_UNITS.indexOf(unit.toLowerCase()) + 1;
  const size = Math.round(Number(digits) * base ** power);
  return Number.isSafeInteger(size) ? size : undefined;
}

/** Milliseconds, from such as 90s, 1.5h or 1d12h. Only zero needs no unit. */
export function parseDuration(text: string): number | undefined {
  if (text === "0") return 0;
  if (text === "" || text.replace(DURATION_PART, "") !== "") return undefined;
  let ms = 0;
  for (const [, digits, word = ""] of text.matchAll(DURATION_PART)) {
    ms += Number(digits) * (TIME_UNITS.find(({ words }) => words.test(word))?.ms ?? Number.NaN);
  }
  return Number.isSafeInteger(Math.round(ms)) ? Math.round(ms) : undefined;
}

/** In the largest unit up to a day that shows it exactly. */
export function formatDuration(ms: number): string {
  const unit = TIME_UNITS.findLast((each) => each.symbol !== "w" && ms % each.ms === 0);
  return ms === 0 || unit === undefined ? String(ms) : `${ms / unit.ms}${unit.symbol}`;
}

/** A time ago, or a date as `trash list` shows it. */
export function moment(text: string): Date {
  const ago = parseDuration(text.replace(/ ago$/, ""));
  const date = new Date(ago === undefined ? (/^\d{4}-\d\d-\d\d/.test(text) ? text : Number.NaN) : Date.now() - ago);
  if (!Number.isNaN(date.getTime())) return date;
  throw new InvalidArgumentError("Give a time ago such as 30m, or a date such as 2030-05-17T09:30:00Z.");
}
