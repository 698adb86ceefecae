import { posix } from "node:path";
import { fromByteString, toByteString } from "../../core/bytes.ts";
import { expectFault, Fault } from "../../core/errors.ts";
import { formatBytes } from "../../dashboard/report.ts";
import { emitTable, type FactFlags, forEachTarget, hereOrRoot, jsonLine, type Row, type Target } from "../targets.ts";
import { emit } from "../terminal.ts";
import type { Limit } from "../values.ts";

const NO_LIMIT = "none";
const ELSEWHERE = Buffer.from("(a directory above)");

interface Flags extends FactFlags {
  readonly bytes?: Limit;
  readonly size?: Limit;
  readonly inodes?: Limit;
  readonly files?: Limit;
}

export function show(operands: string[], flags: Flags): Promise<void> {
  return apply(operands, flags, false);
}

export function set(operands: string[], flags: Flags): Promise<void> {
  return apply(operands, flags, true);
}

export function clear(operands: string[], flags: Flags): Promise<void> {
  return apply(operands, { ...flags, bytes: NO_LIMIT, inodes: NO_LIMIT }, true);
}

async function apply(operands: string[], flags: Flags, mustChange: boolean): Promise<void> {
  const given = [flags.bytes ?? flags.size, flags.inodes ?? flags.files];
  const [bytes, inodes] = given.map((limit) => (limit === NO_LIMIT ? null : limit));
  const changes = bytes !== undefined || inodes !== undefined;
  if (mustChange && !changes) throw new Fault("Invalid", "give --bytes or --inodes, such as --bytes 10G");
  if (changes && operands.length === 0) throw new Fault("Invalid", "name the directory whose quota is to change");

  const rows: Row[] = [];
  await forEachTarget(hereOrRoot(operands), flags, async (target) => {
    const { files, path, operand } = target;
    if (changes) await files.setQuota(path, { bytes, inodes });
    const found = await files.quotas(path);
    const quotas = await Promise.all(found.map(async (quota) => ({ ...quota, at: await placeOf(target, quota.ino) })));
    if (flags.json) {
      const listed = quotas.map(({ at, limit, used }) => ({ directory: at?.toString() ?? null, limit, used }));
      return emit(jsonLine(operand, { quotas: listed }));
    }
    if (quotas.length === 0) rows.push({ cells: ["-", NO_LIMIT, "-", NO_LIMIT], path: operand });
    for (const { at, limit, used } of quotas) {
      const most = limit.bytes === null ? NO_LIMIT : formatBytes(limit.bytes);
      rows.push({
        cells: [formatBytes(used.bytes), most, used.inodes, limit.inodes ?? NO_LIMIT],
        path: at ?? ELSEWHERE,
      });
    }
  });
  await emitTable(["Size", "Limit", "Inodes", "Limit"], rows);
}

/** The operand for the directory at or above the target that has this inode, if its path leads there. */
async function placeOf({ files, path, prefix }: Target, ino: number): Promise<Buffer | undefined> {
  let below: number | undefined;
  for (let at = toByteString(path); ; at = posix.join(at, "..")) {
    const found = await files.stat(fromByteString(at)).catch((error) => void expectFault(error));
    if (found?.ino === ino) return Buffer.concat([prefix, fromByteString(at)]);
    if (found === undefined || found.ino === below) return undefined;
    below = found.ino;
  }
}
