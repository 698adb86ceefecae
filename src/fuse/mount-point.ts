/** Checks, lists and removes mounts. Nothing here hangs on a mount that is stuck. */
import { resolve } from "node:path";
import { Fault } from "../core/errors.ts";
import { detach } from "./attach.ts";
import { MOUNT_TYPE, type MountEntry, mountAt, readMountTable } from "./mount-table.ts";
import { type Probed, probe } from "./probe.ts";

export { whyNoFuse } from "./attach.ts";
export type { MountEntry } from "./mount-table.ts";

/** Catena's mounts, dead ones included. */
export function listMounts(): MountEntry[] {
  return readMountTable().filter((entry) => entry.type === MOUNT_TYPE);
}

/**
 * Gives the real path of a directory that can be mounted on, or fails. A Catena mount there whose process has died is
 * detached. One that lives, or any other mount, is `InUse`.
 */
export async function checkMountPoint(given: string): Promise<string> {
  const path = await realPath(given);
  for (let entry = mountAt(path); entry !== undefined; entry = mountAt(path)) {
    if (entry.type !== MOUNT_TYPE) {
      throw new Fault("InUse", `${path} already has a mount (${entry.type}): unmount it, or choose another directory`);
    }
    if (!(await isDead(path))) {
      const fix = `run "catena umount ${path}" first, or choose another directory`;
      throw new Fault("InUse", `${path} is already mounted (${entry.source}): ${fix}`);
    }
    await detach(path, true);
  }
  if (answerOf(await probe("kind", path), path) !== "directory") throw notDirectory(path);
  return path;
}

/**
 * Removes the Catena mount at a path, and gives its real path. Its process then ends by itself. A mount in use is
 * `InUse`, unless `lazy` is set or its process has died. A path with no Catena mount is `NotFound`.
 */
export async function unmountPath(given: string, { lazy = false } = {}): Promise<string> {
  const path = await realPath(given);
  if (mountAt(path)?.type !== MOUNT_TYPE) {
    throw new Fault("NotFound", `${path} is not a Catena mount: "findmnt -t ${MOUNT_TYPE}" lists them`);
  }
  try {
    await detach(path, lazy);
  } catch (error) {
    if (!(await isDead(path))) throw error;
    await detach(path, true);
  }
  return path;
}

async function realPath(given: string): Promise<string> {
  const path = resolve(given);
  return mountAt(path) === undefined ? answerOf(await probe("realPath", path), path) : path;
}

async function isDead(path: string): Promise<boolean> {
  const probed = await probe("kind", path);
  return "error" in probed && (probed.error === "ENOTCONN" || probed.error === "ECONNABORTED");
}

function answerOf(probed: Probed, path: string): string {
  if ("value" in probed) return probed.value;
  switch (probed.error) {
    case "ENOENT":
      throw new Fault("NotFound", `the mount point ${path} does not exist: check the path, or create it with mkdir`);
    case "ENOTDIR":
      throw notDirectory(path);
    case "ETIMEDOUT":
    case "ENOTCONN":
      throw new Fault("Unavailable", `${path} is inside a mount that does not answer: unmount that one first`);
    default:
      throw new Fault("AccessDenied", `cannot reach ${path} (${probed.error}): choose a directory that you can enter`);
  }
}

function notDirectory(path: string): Fault {
  return new Fault("NotDirectory", `the mount point ${path} is not a directory: choose one that is`);
}
