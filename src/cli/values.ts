/** Parsers for the values of flags. Commander names the flag, and adds the message. */
import { isIP } from "node:net";
import { InvalidArgumentError } from "commander";
import { KiB, MiB } from "../core/bytes.ts";
import type { DiskPlan } from "./plan.ts";

export const MIN_DISK_SIZE = 64 * MiB;

const SIZE = /^(\d+(?:\.\d+)?)(?:([kmgtp])i?)?b?$/i;
const SIZE_UNITS = "kmgtp";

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
  const [, digits, unit] = SIZE.exec(text) ?? [];
  const power = unit === undefined ? 0 : SIZE_UNITS.indexOf(unit.toLowerCase()) + 1;
  const size = Math.floor(Number(digits) * KiB ** power);
  if (Number.isSafeInteger(size) && size >= MIN_DISK_SIZE) return size;
  throw new InvalidArgumentError(`Give a size of ${MIN_DISK_SIZE / MiB}M or more, such as /data:500G.`);
}
