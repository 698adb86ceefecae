/**
 * A mount's process holds a lock on the directory that its mount covers. Whoever uncovers that
 * directory can wait for the lock, and so for the process, with no record of either kept anywhere.
 */
import { createHash } from "node:crypto";
import {
  closeSync,
  constants,
  existsSync,
  openSync,
  readdirSync,
  readFileSync,
  rmSync,
  statSync,
  writeFileSync,
} from "node:fs";
import { homedir } from "node:os";
import { dirname, isAbsolute, join, resolve } from "node:path";
import { Fault } from "../core/errors.ts";
import type { ClusterFile } from "../files/cluster-file.ts";
import { checkMountPoint, listMounts, unmountPath } from "../fuse/mount-point.ts";
import { probe } from "../fuse/probe.ts";
import { ERRNO, flock, LOCK_EX, LOCK_NB } from "../sys/libc.ts";
import { makeDirectory } from "./durable.ts";
import type { MountView } from "./job.ts";
import { type Lock, poll } from "./lock.ts";
import { LOGS_NAME, spawnJob } from "./spawn.ts";

/** Longer than a client's patience, which bounds its last flush. */
const EXIT_TIMEOUT_MS = 90_000;

/** How the cluster's mounts appear in the kernel's list. */
export function sourceOf(clusterId: string, subdirectory = ""): string {
  return `catena:${clusterId}${subdirectory}`;
}

export function mountsOf(clusterId: string): string[] {
  return listMounts()
    .filter(({ source }) => `${source}/`.startsWith(sourceOf(clusterId, "/")))
    .map(({ path }) => path);
}

/** Whether the cluster has a mount at `given` that answers, and shows all of it to read and write. */
export async function servesAt(clusterId: string, given: string): Promise<boolean> {
  const mounts = listMounts()
    .filter(({ source, root, readOnly }) => source === sourceOf(clusterId) && root === "/" && !readOnly)
    .map(({ path }) => path);
  if (mounts.length === 0) return false;
  const real = await probe("realPath", resolve(given));
  return "value" in real && mounts.includes(real.value) && "value" in (await probe("kind", real.value));
}

/** The real path of a directory to mount on. It must be empty: a mount would hide its files, the cluster's own too. */
export async function checkFreeMountPoint(given: string): Promise<string> {
  const path = await checkMountPoint(given);
  if (readdirSync(path).length === 0) return path;
  throw new Fault("NotEmpty", `the mount point ${path} is not empty; move its files away, or choose another directory`);
}

/** Waits for any earlier holder, such as the process of a mount that has just been removed. */
export async function lockMountPoint(path: string): Promise<Lock> {
  const fd = openSync(path, constants.O_RDONLY | constants.O_DIRECTORY);
  const isMounted = () => listMounts().some((mount) => mount.path === path);
  // If it has been mounted on meanwhile, the holder is there to stay and there is nobody to wait for.
  if (await poll(EXIT_TIMEOUT_MS, () => flock(fd, LOCK_EX | LOCK_NB) !== -ERRNO.EWOULDBLOCK || isMounted())) {
    return { release: () => closeSync(fd) };
  }
  closeSync(fd);
  throw new Fault("InUse", `the process that served ${path} has not ended; see its log, and whether the cluster is up`);
}

/**
 * Returns once the mount's process has flushed and gone, unless a bind mount keeps it serving. Fails with `WritesLost`
 * if it could not flush.
 */
export async function unmount(given: string): Promise<void> {
  const before = listMounts();
  const path = await unmountPath(given);
  const device = before.findLast((mount) => mount.path === path)?.device;
  if (listMounts().some((mount) => mount.device === device)) return;
  (await lockMountPoint(path)).release();
  const note = lastWordsOf(path);
  if (!existsSync(note)) return;
  const message = readFileSync(note, "utf8");
  rmSync(note);
  throw new Fault("WritesLost", message);
}

/** Leaves word for whoever is unmounting `path`, since a detached process has nobody else to tell. */
export function leaveLastWords(path: string, message: string): void {
  makeDirectory(stateDir());
  writeFileSync(lastWordsOf(path), message);
}

function lastWordsOf(path: string): string {
  return join(stateDir(), `${nameOf(path)}.failure`);
}

function nameOf(path: string): string {
  return `mount-${createHash("sha256").update(path).digest("hex").slice(0, 8)}`;
}

function stateDir(): string {
  const state = process.env.XDG_STATE_HOME ?? "";
  return join(isAbsolute(state) ? state : join(homedir(), ".local", "state"), "catena");
}

/** Starts a mount's process, and returns once it serves. It logs beside the services, if they are this user's. */
export async function spawnMount(cluster: ClusterFile, path: string, view: MountView = {}): Promise<void> {
  let logs = join(dirname(resolve(cluster.path)), LOGS_NAME);
  if (statSync(logs, { throwIfNoEntry: false })?.uid !== process.geteuid?.()) {
    logs = stateDir();
    makeDirectory(logs);
  }
  rmSync(lastWordsOf(path), { force: true });
  await spawnJob({ role: "mount", cluster, path, ...view }, join(logs, `${nameOf(path)}.log`));
}
