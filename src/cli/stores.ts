/** The directories of the embedded stores. An empty one is never taken for a new one, since that would lose every file. */
import { existsSync, renameSync, rmSync, statSync } from "node:fs";
import { join } from "node:path";
import { Fault } from "../core/errors.ts";
import type { Kv } from "../kv/kv.ts";
import { makeDirectory, writeDurably } from "./durable.ts";
import { contents } from "./places.ts";

export const STORE_ROLES = ["manager", "meta"] as const;
export type StoreRole = (typeof STORE_ROLES)[number];

const DATA_NAME = "data.mdb";
/** There from when a cluster is made until its store is first opened. */
const UNUSED_NAME = "unused";
/** A rebuild works in this directory, so that its unfinished work is never mistaken for a store, nor a store for it. */
const REBUILDING_NAME = "rebuilding";
/** Says when the store was last rebuilt. */
const REBUILT_NAME = "rebuilt";
const ASIDE_PREFIX = "set-aside-";

export function createStore(path: string): void {
  makeDirectory(path);
  writeDurably(join(path, UNUSED_NAME), "");
}

export function holdsAnything(path: string): boolean {
  return contents(path).some((name) => !name.startsWith(UNUSED_NAME));
}

export function hasData(path: string): boolean {
  return (statSync(join(path, DATA_NAME), { throwIfNoEntry: false })?.size ?? 0) > 0;
}

export function isLost(path: string): boolean {
  return !hasData(path) && !existsSync(join(path, UNUSED_NAME));
}

export async function openStore(path: string): Promise<Kv> {
  const { openLmdbKv } = await import("../kv/lmdb-kv.ts");
  const kv = await openLmdbKv(path);
  rmSync(join(path, UNUSED_NAME), { force: true });
  return kv;
}

/**
 * Opens a lost store, empty. It stays lost until `finishRebuild`. The directory itself stays, as it may be a mount point.
 * `onAside` is told where the remains of the old store went.
 */
export function beginRebuild(path: string, onAside: (path: string) => void): Promise<Kv> {
  const draft = join(path, REBUILDING_NAME);
  rmSync(draft, { recursive: true, force: true });
  const remains = contents(path).filter((name) => !name.startsWith(ASIDE_PREFIX));
  if (remains.length > 0) onAside(setAside(path, remains));
  makeDirectory(draft);
  return openStore(draft);
}

/** The store must be closed. */
export function finishRebuild(path: string): void {
  const draft = join(path, REBUILDING_NAME);
  if (hasData(path)) throw new Fault("Exists", `a store was put in ${path} during the rebuild, and is left as it is`);
  const moveUp = (name: string) => renameSync(join(draft, name), join(path, name));
  for (const name of contents(draft)) if (name !== DATA_NAME) moveUp(name);
  // Each note also makes the moves before it durable. The store is there once its data is.
  const note = () => writeDurably(join(path, REBUILT_NAME), `${new Date().toISOString()}\n`);
  note();
  moveUp(DATA_NAME);
  rmSync(draft, { recursive: true });
  note();
}

function setAside(path: string, names: readonly string[]): string {
  const aside = join(path, ASIDE_PREFIX + Date.now());
  makeDirectory(aside);
  for (const name of names) renameSync(join(path, name), join(aside, name));
  return aside;
}
