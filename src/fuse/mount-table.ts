/** The kernel's list of mounts. Reading it touches no mount, so it cannot hang. */
import { readFileSync } from "node:fs";

export const SUBTYPE = "catena";
export const MOUNT_TYPE = `fuse.${SUBTYPE}`;

export interface MountEntry {
  readonly path: string;
  readonly type: string;
  readonly source: string;
  /** `major:minor`. */
  readonly device: string;
}

/** Where fields sit in a line of mountinfo. Any number of optional ones come next, then "-", type and source. */
const FIELD = { device: 2, path: 4, optional: 6 };

/** Skips lines that are not in the format of proc_pid_mountinfo(5). */
export function parseMountTable(text: string): MountEntry[] {
  return text.split("\n").flatMap((line) => {
    const fields = line.split(" ");
    const separator = fields.indexOf("-", FIELD.optional);
    if (separator < 0) return [];
    const [device, path] = [fields[FIELD.device], fields[FIELD.path]];
    const [type, source] = fields.slice(separator + 1);
    if (device === undefined || path === undefined || type === undefined || source === undefined) return [];
    return [{ path: unescapeField(path), type: unescapeField(type), source: unescapeField(source), device }];
  });
}

function unescapeField(field: string): string {
  return field.replace(/\\([0-7]{3})/g, (_, octal: string) => String.fromCharCode(Number.parseInt(octal, 8)));
}

export function readMountTable(): MountEntry[] {
  return parseMountTable(readFileSync("/proc/self/mountinfo", "utf8"));
}

/** The topmost mount at a path that has no symbolic links in it. */
export function mountAt(path: string): MountEntry | undefined {
  return readMountTable().findLast((entry) => entry.path === path);
}
