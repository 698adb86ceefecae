/** Puts a mount into the tree and takes it out: by system call as root, and through fusermount3 for other users. */
import { spawn } from "node:child_process";
import { once } from "node:events";
import { accessSync, constants, existsSync, openSync, readFileSync, writeFileSync } from "node:fs";
import { delimiter, join } from "node:path";
import { text } from "node:stream/consumers";
import { KiB } from "../core/bytes.ts";
import { Fault, must } from "../core/errors.ts";
import * as libc from "../sys/libc.ts";
import { MOUNT_TYPE, SUBTYPE } from "./mount-table.ts";

const DEVICE = "/dev/fuse";
const HELPER = "fusermount3";
/** The descriptor on which the helper sends back the open device. */
const HELPER_SOCKET = 3;
const CAP_SYS_ADMIN = 1n << 21n;

const isRoot = (): boolean => process.geteuid?.() === 0;

function permits(path: string, mode: number): boolean {
  try {
    accessSync(path, mode);
    return true;
  } catch {
    return false;
  }
}

/** Why this process cannot mount, with the fix, or undefined if it can. */
export function whyNoFuse(): string | undefined {
  if (!existsSync(DEVICE)) {
    return `${DEVICE} is missing: run "modprobe fuse", or start the container with "--device ${DEVICE}"`;
  }
  if (!permits(DEVICE, constants.R_OK | constants.W_OK)) {
    return `this user may not open ${DEVICE}: run as root, or have root run "chmod 666 ${DEVICE}"`;
  }
  if (isRoot()) {
    const capabilities = /^CapEff:\s*(\w+)/m.exec(readFileSync("/proc/self/status", "latin1"))?.[1];
    if (BigInt(`0x${capabilities}`) & CAP_SYS_ADMIN) return undefined;
    return 'mounting needs the CAP_SYS_ADMIN capability: start the container with "--cap-add SYS_ADMIN"';
  }
  const directories = (process.env.PATH ?? "").split(delimiter);
  if (directories.some((directory) => permits(join(directory, HELPER), constants.X_OK))) return undefined;
  return `${HELPER} is not installed: install the fuse3 package, or run as root`;
}

/** Mounts at `path`, and gives the descriptor on which the kernel then sends its requests. */
export async function attach(path: string, source: string, readOnly: boolean): Promise<number> {
  return (isRoot() ? attachAsRoot : attachAsUser)(path, source, readOnly);
}

function attachAsRoot(path: string, source: string, readOnly: boolean): number {
  let device: number;
  try {
    device = openSync(DEVICE, "r+");
  } catch (error) {
    throw new Fault("Unsupported", `cannot use FUSE (${(error as Error).message}): allow this process that device`);
  }
  const owner = `user_id=0,group_id=${process.getegid?.()}`;
  const options = `fd=${device},rootmode=${constants.S_IFDIR.toString(8)},${owner},default_permissions,allow_other`;
  const flags = libc.MS_NOSUID | libc.MS_NODEV | libc.MS_NOATIME | (readOnly ? libc.MS_RDONLY : 0);
  const result = libc.mount(source, path, MOUNT_TYPE, flags, options);
  if (result === 0) return device;
  libc.close(device);
  const fix = "check that no security policy, such as AppArmor or seccomp, forbids it";
  throw new Fault("NotPermitted", `cannot mount at ${path}: ${libc.describeErrno(result)}; ${fix}`);
}

async function attachAsUser(path: string, source: string, readOnly: boolean): Promise<number> {
  const pair = libc.socketpair();
  if (typeof pair === "number") throw new Fault("Internal", `cannot run ${HELPER}: ${libc.describeErrno(pair)}`);
  const [ours, theirs] = pair;
  const name = source.replace(/[\\,]/g, "\\$&");
  const options = [`fsname=${name}`, `subtype=${SUBTYPE}`, "nosuid", "nodev", "noatime", "default_permissions"];
  if (readOnly) options.push("ro");
  if (usersMayShare()) options.push("allow_other");
  try {
    const complaint = await runHelper(["-o", options.join(), "--", path], theirs);
    const device = libc.receiveDescriptor(ours);
    if (device >= 0) return device;
    const cause = complaint ?? libc.describeErrno(device);
    throw new Fault("NotPermitted", `cannot mount at ${path}: ${cause}; use a directory that you own, or run as root`);
  } finally {
    libc.close(ours);
    libc.close(theirs);
  }
}

function usersMayShare(): boolean {
  const settings = "/etc/fuse.conf";
  return permits(settings, constants.R_OK) && /^\s*user_allow_other\s*$/m.test(readFileSync(settings, "latin1"));
}

/** Gives the helper's complaint if it fails. */
async function runHelper(args: readonly string[], socket?: number): Promise<string | undefined> {
  const child = spawn(HELPER, args, {
    cwd: "/",
    env: { ...process.env, LC_ALL: "C", _FUSE_COMMFD: String(HELPER_SOCKET) },
    stdio: ["ignore", "ignore", "pipe", socket ?? "ignore"],
  });
  try {
    const [[status], complaint] = await Promise.all([once(child, "close"), text(must(child.stderr ?? undefined))]);
    return status === 0 ? undefined : complaint.trim().replaceAll("\n", "; ");
  } catch (error) {
    return `cannot run ${HELPER} (${(error as Error).message})`;
  }
}

/** A lazy one leaves the tree at once, and ends when the last program lets go of it. Neither asks the mount anything. */
export async function detach(path: string, lazy: boolean): Promise<void> {
  let complaint: string | undefined;
  if (isRoot()) {
    const result = libc.umount2(path, libc.UMOUNT_NOFOLLOW | (lazy ? libc.MNT_DETACH : 0));
    if (result < 0) complaint = libc.describeErrno(result);
  } else {
    complaint = await runHelper([lazy ? "-uz" : "-u", "--", path]);
  }
  if (complaint === undefined) return;
  if (/resource busy/i.test(complaint)) {
    const fix = `close its files and leave its directories ("fuser -vm ${path}" lists the programs), then try again`;
    throw new Fault("InUse", `cannot unmount ${path} because it is in use: ${fix}`);
  }
  throw new Fault("NotPermitted", `cannot unmount ${path}: ${complaint}; run this as the user who mounted it`);
}

/**
 * INIT can only lower the kernel's read-ahead, so this goes before it is answered. Only root may raise it, and only
 * where /sys is writable; other mounts keep the kernel's 128 KiB.
 */
export function raiseReadAhead(device: string | undefined, bytes: number): void {
  const setting = `/sys/class/bdi/${device}/read_ahead_kb`;
  if (permits(setting, constants.W_OK)) writeFileSync(setting, String(bytes / KiB));
}
