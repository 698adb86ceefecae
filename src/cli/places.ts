/** Questions about local paths. */
import { existsSync, readdirSync, realpathSync, statSync } from "node:fs";
import { basename, dirname, join, resolve } from "node:path";
import { Fault } from "../core/errors.ts";

/** In a cluster's directory. */
export const PLAN_NAME = "plan.json";

/** Absolute and free of symbolic links, as far as it exists. */
export function canonical(path: string): string {
  const absolute = resolve(path);
  return existsSync(absolute) ? realpathSync(absolute) : join(canonical(dirname(absolute)), basename(absolute));
}

/** Whether `inner` is `outer` or lies beneath it. Both are absolute. */
export function isWithin(inner: string, outer: string): boolean {
  return `${inner}/`.startsWith(outer === "/" ? outer : `${outer}/`);
}

/** What a directory holds, bar what a new file system starts with. */
export function contents(dir: string): string[] {
  if (!existsSync(dir)) return [];
  if (!statSync(dir).isDirectory()) throw new Fault("NotDirectory", `${dir} is not a directory; name one that is`);
  return readdirSync(dir).filter((name) => name !== "lost+found");
}

/** The device that the absolute `path` is on, or would be made on. */
export function deviceOf(path: string): number {
  return existsSync(path) ? statSync(path).dev : deviceOf(dirname(path));
}
