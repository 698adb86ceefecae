/** The directories of the embedded stores. An empty one is never taken for a new one, since that would lose every file. */
import { existsSync, renameSync, rmSync, statSync } from "node:fs";
import { join } from "node:path";
import type { Kv } from "../kv/kv.ts";
import { DRAFT_SUFFIX, makeDirectory, writeDurably } from "./durable.ts";
import { contents } from "./places.ts";

export const STORE_ROLES = ["manager", "meta"] as const;
export type StoreRole = (typeof STORE_ROLES)[number];

const DATA_NAME = "data.mdb";
/** There from when a cluster is made until its store is first opened. */
const UNUSED_NAME = "unused";
/** While it is there, the store's files are a rebuild's unfinished work. */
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
  const size = statSync(join(path, DATA_NAME), { throwIfNoEntry: false })?.size ?? 0;
  return size > 0 && !existsSync(join(path, REBUILDING_NAME));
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
  makeDirectory(path);
  const marker = join(path, REBUILDING_NAME);
  const isOurs = (name: string) => name.startsWith(ASIDE_PREFIX) || name.replace(DRAFT_SUFFIX, "") === REBUILDING_NAME;
  const files = contents(path).filter((name) => !isOurs(name));
  if (existsSync(marker)) for (const name of files.filter(isStoreFile)) rmSync(join(path, name));
  else {
    if (files.length > 0) onAside(setAside(path, files));
    writeDurably(marker, "");
  }
  return openStore(path);
}

export function finishRebuild(path: string): void {
  rmSync(join(path, REBUILDING_NAME));
  // It also makes the removal durable, without which the next rebuild would take a store in use for unfinished work.
  writeDurably(join(path, REBUILT_NAME), `${new Date().toISOString()}\n`);
}

function isStoreFile(name: string): boolean {
  return /^(data\.mdb|lock\.mdb|log\.\d|head)$/.test(name);
}

function setAside(path: string, names: readonly string[]): string {
  const aside = join(path, ASIDE_PREFIX + Date.now());
  makeDirectory(aside);
  for (const name of names) renameSync(join(path, name), join(aside, name));
  return aside;
}
