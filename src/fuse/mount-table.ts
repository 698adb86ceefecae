/** The kernel's list of mounts. Reading it touches no mount, so it cannot hang. */
import { readFileSync } from "node:fs";
import { posix } from "node:path";

export const SUBTYPE = "catena";
export const MOUNT_TYPE = `fuse.${SUBTYPE}`;

export interface MountEntry {
  readonly id: number;
  /** The id of the mount that it lies on. */
  readonly parent: number;
  /** The directory of its file system that it shows. Only a bind mount has another than "/". */
  readonly root: string;
  readonly path: string;
  readonly readOnly: boolean;
  readonly type: string;
  readonly source: string;
  /** `major:minor`. */
  readonly device: string;
}

/** Where fields sit in a line of mountinfo. Any number of optional ones come next, then "-", type and source. */
const FIELD = { id: 0, parent: 1, device: 2, root: 3, path: 4, options: 5, optional: 6 };

/** Skips lines that are not in the format of proc_pid_mountinfo(5). */
export function parseMountTable(text: string): MountEntry[] {
  return text.split("\n").flatMap((line) => {
    const fields = line.split(" ");
    const separator = fields.indexOf("-", FIELD.optional);
    if (separator < 0) return [];
    const [type, source] = fields.slice(separator + 1);
    if (type === undefined || source === undefined) return [];
    const field = (name: keyof typeof FIELD): string => unescapeField(fields[FIELD[name]] ?? "");
    return {
      id: Number(field("id")),
      parent: Number(field("parent")),
      root: field("root"),
      path: field("path"),
      readOnly: field("options").split(",").includes("ro"),
      type: unescapeField(type),
      source: unescapeField(source),
      device: field("device"),
    };
  });
}

function unescapeField(field: string): string {
  return field.replace(/\\([0-7]{3})/g, (_, octal: string) => String.fromCharCode(Number.parseInt(octal, 8)));
}

/** With "latin1", paths are bytes. */
export function readMountTable(encoding: "utf8" | "latin1" = "utf8"): MountEntry[] {
  return parseMountTable(readFileSync("/proc/self/mountinfo", encoding));
}

/** The places of a device's file system that have something mounted on them, as paths from its root. */
export function coveredPaths(table: readonly MountEntry[], device: string | undefined): string[] {
  const views = new Map(table.filter((entry) => entry.device === device).map((entry) => [entry.id, entry]));
  return table.flatMap(({ parent, path }) => {
    const view = views.get(parent);
    return view === undefined || view.path === path ? [] : [posix.join(view.root, posix.relative(view.path, path))];
  });
}

/** The topmost mount at a path that has no symbolic links in it. */
export function mountAt(path: string): MountEntry | undefined {
  return readMountTable().findLast((entry) => entry.path === path);
}
