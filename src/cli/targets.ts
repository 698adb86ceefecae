/** For the verbs that take both `catena:/path` and a path on a mount. */
import { isUtf8 } from "node:buffer";
import { Fault, isFault } from "../core/errors.ts";
import { isOnMount, Mounted, NOT_ON_MOUNT } from "../fuse/mounted.ts";
import { showName } from "./attributes.ts";
import { bytesOf } from "./operands.ts";
import {
  type ClusterFlags,
  complainOrGiveUp,
  isRemote,
  PREFIX,
  remoteHint,
  remotePath,
  withCluster,
} from "./remote.ts";
import { emit } from "./terminal.ts";

export interface FactFlags extends ClusterFlags {
  readonly json?: boolean;
}

export interface Target {
  /** The library's `Cluster` has the same calls. */
  readonly files: Pick<Mounted, keyof Mounted>;
  readonly path: Buffer;
  /** What turns one of its paths into an operand. */
  readonly prefix: Buffer;
  /** As it was given. */
  readonly operand: Buffer;
}

export function localOrRemotePath(operand: string): Buffer {
  return bytesOf(isRemote(operand) ? remotePath(operand) : operand);
}

/** Reads the cluster's file only if some operand needs it. */
export async function forEachTarget(
  operands: readonly string[],
  flags: ClusterFlags,
  action: (target: Target) => Promise<void>,
): Promise<void> {
  const mounted = new Mounted();
  const visit = async (cluster: Target["files"]): Promise<void> => {
    for (const operand of operands) {
      const [files, prefix] = isRemote(operand) ? [cluster, PREFIX] : [mounted, ""];
      const target = { files, path: localOrRemotePath(operand), prefix: bytesOf(prefix), operand: bytesOf(operand) };
      await action(target).catch((error) => {
        const isLocal = isFault(error) && error.message.endsWith(NOT_ON_MOUNT);
        complainOrGiveUp(isLocal ? new Fault(error.code, `${error.message}; ${remoteHint(operand)}`) : error);
      });
    }
  };
  await (operands.some(isRemote) ? withCluster(flags, visit) : visit(mounted));
}

/** The working directory if that is on a mount, and otherwise the whole cluster. */
export function hereOrRoot(operands: readonly string[]): readonly string[] {
  if (operands.length > 0) return operands;
  return [isOnMount(".") ? "." : `${PREFIX}/`];
}

/** An object on a line. A path that is not UTF-8 is also given exactly. */
export function jsonLine(path: Buffer, facts: object): string {
  const pathBase64 = isUtf8(path) ? undefined : path.toString("base64");
  return `${JSON.stringify({ path: path.toString(), pathBase64, ...facts })}\n`;
}

export interface Row {
  readonly cells: readonly (string | number)[];
  readonly path: Buffer;
}

/** Columns, then each row's path. */
export async function emitTable(header: readonly string[], rows: readonly Row[]): Promise<void> {
  if (rows.length === 0) return;
  const all = [{ cells: header, path: Buffer.from("Path") }, ...rows];
  const widths = header.map((_, i) => all.reduce((most, { cells }) => Math.max(most, String(cells[i]).length), 0));
  const lines = all.flatMap(({ cells, path }) => [
    Buffer.from(cells.map((cell, i) => `${String(cell).padEnd(widths[i] ?? 0)}  `).join("")),
    showName(path),
    Buffer.from("\n"),
  ]);
  await emit(Buffer.concat(lines));
}

/** A row for each operand, or with `--json` a line. */
export async function report(
  operands: readonly string[],
  flags: FactFlags,
  header: readonly string[],
  find: (target: Target) => Promise<{ facts: object; cells: Row["cells"] }>,
): Promise<void> {
  const rows: Row[] = [];
  await forEachTarget(hereOrRoot(operands), flags, async (target) => {
    const { facts, cells } = await find(target);
    if (flags.json) await emit(jsonLine(target.operand, facts));
    else rows.push({ cells, path: target.operand });
  });
  await emitTable(header, rows);
}
