import { Fault } from "../../core/errors.ts";
import { formatBytes, plural } from "../../dashboard/report.ts";
import { formatTime } from "../attributes.ts";
import { isRemote } from "../remote.ts";
import {
  emitTable,
  type FactFlags,
  forEachTarget,
  hereOrRoot,
  jsonLine,
  localOrRemotePath,
  type Row,
  report,
} from "../targets.ts";
import { complain, emit, quoted, say, warn } from "../terminal.ts";
import { formatDuration, parseDuration } from "../values.ts";

const INHERIT = ["inherit", "default"];
const OFF = ["off", "none"];

export async function list(operands: string[], flags: FactFlags & { all?: boolean }): Promise<void> {
  const rows: Row[] = [];
  await forEachTarget(hereOrRoot(operands), flags, async ({ files, path, prefix }) => {
    const { entries, omitted } = await files.listTrash(path, { each: flags.all });
    for (const { path: _, pathBytes, ...facts } of entries) {
      const operand = Buffer.concat([prefix, pathBytes]);
      const { deleted, expires, type, bytes, inodes, uid, ino } = facts;
      const times = [formatTime(deleted), expires === null ? "-" : formatTime(expires)];
      if (flags.json) await emit(jsonLine(operand, facts));
      else rows.push({ cells: [...times, type, formatBytes(bytes), inodes, uid, ino], path: operand });
    }
    if (omitted > 0) warn(`${plural(omitted, "older name")} did not fit; list a directory further down`);
  });
  await emitTable(["Deleted", "Kept until", "Type", "Size", "Names", "Owner", "Inode"], rows);
}

interface RestoreFlags extends FactFlags {
  readonly to?: string;
  readonly inode?: number;
  readonly since?: Date;
  readonly all?: boolean;
}

export function restore(operands: string[], flags: RestoreFlags): Promise<void> {
  const { to, inode: ino, since = flags.all ? new Date(0) : undefined } = flags;
  if ((to ?? ino) !== undefined && operands.length > 1) throw new Fault("Invalid", "--to and --inode take one path");
  if (to !== undefined && isRemote(to) !== operands.some(isRemote)) {
    throw new Fault("Invalid", 'write both paths as "catena:/path", or both on a mount');
  }
  return forEachTarget(operands, flags, async ({ files, path, operand }) => {
    const facts = await files.restore(path, { to: to === undefined ? undefined : localOrRemotePath(to), ino, since });
    const { restored, refused, firstRefusal, passedOver } = facts;
    if (flags.json) await emit(jsonLine(operand, facts));
    else say(`Restored ${plural(restored, "name")} at ${quoted(to ?? operand.toString())}.`);
    if (!flags.json && passedOver > 0 && since === undefined) {
      say(`The trash still has ${plural(passedOver, "name")} deleted there at other times; see --since and --all.`);
    }
    if (firstRefusal === undefined) return;
    const first = `${quoted(firstRefusal.path)}: ${firstRefusal.message}`;
    complain(new Fault("Exists", `${plural(refused, "name")} could not come back, such as ${first}`));
  });
}

export async function empty(operands: string[], flags: FactFlags): Promise<void> {
  return forEachTarget(operands, flags, async ({ files, path, operand }) => {
    const removed = await files.emptyTrash(path);
    if (flags.json) await emit(jsonLine(operand, { removed }));
    else say(`Removed ${plural(removed, "name")} for good from the trash of ${quoted(operand.toString())}.`);
  });
}

export function time(operand: string | undefined, value: string | undefined, flags: FactFlags): Promise<void> {
  const wanted = value === undefined ? undefined : trashTime(value);
  return report(operand === undefined ? [] : [operand], flags, ["Kept for", "Set"], async ({ files, path }) => {
    if (wanted !== undefined) await files.setTrashTime(path, wanted);
    const facts = await files.trashTime(path);
    return { facts, cells: [formatDuration(facts.ms), facts.inherited ? "above" : "here"] };
  });
}

function trashTime(text: string): number | null {
  if (INHERIT.includes(text)) return null;
  const ms = OFF.includes(text) ? 0 : parseDuration(text);
  if (ms !== undefined) return ms;
  throw new Fault("Invalid", `${quoted(text)} is not a time; after the path, give one such as 0, 2h, 7d or inherit`);
}
