/**
 * A process is known by a lock that it holds. The kernel names the holder and frees the lock when it dies,
 * so a pid that was reused, or that was written before a reboot, is never taken for ours.
 */
import { closeSync, openSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { Fault } from "../core/errors.ts";
import { checked, declare, describeErrno, ERRNO } from "../sys/libc.ts";
import { isErrno } from "./terminal.ts";

/** The pid of a process in a namespace that this one cannot see. */
export const HIDDEN_PID = 0;

const POLL_MS = 20;

const F_GETLK = 5;
const F_SETLK = 6;
const F_WRLCK = 1;
const F_UNLCK = 2;
/** `struct flock`, in bytes. A range of zeros means the whole file. */
const FLOCK = { type: 0, pid: 24, size: 32 } as const;

const fcntl = declare("int fcntl(int fd, int command, void *lock)");

export interface Lock {
  release(): void;
}

function wholeFile(): Buffer {
  const lock = Buffer.alloc(FLOCK.size);
  lock.writeInt16LE(F_WRLCK, FLOCK.type);
  return lock;
}

function unlockable(path: string, errno: number): Fault {
  return new Fault("Unsupported", `cannot lock ${path}: ${describeErrno(errno)}; use a local file system`);
}

/** Undefined if another process has it. The holder must not call `lockHolder` on it: any close frees the lock. */
export function tryLock(path: string): Lock | undefined {
  const fd = openSync(path, "a", 0o600);
  const result = checked(fcntl(fd, F_SETLK, wholeFile()));
  if (result === 0) return { release: () => closeSync(fd) };
  closeSync(fd);
  if (result === -ERRNO.EAGAIN || result === -ERRNO.EACCES) return undefined;
  throw unlockable(path, result);
}

/** The holder's pid, or `HIDDEN_PID`. */
export function lockHolder(path: string): number | undefined {
  let fd: number;
  try {
    fd = openSync(path, "r");
  } catch (error) {
    if (isErrno(error, "ENOENT")) return undefined;
    throw error;
  }
  const lock = wholeFile();
  const result = checked(fcntl(fd, F_GETLK, lock));
  closeSync(fd);
  if (result < 0) throw unlockable(path, result);
  return lock.readInt16LE(FLOCK.type) === F_UNLCK ? undefined : Math.max(lock.readInt32LE(FLOCK.pid), HIDDEN_PID);
}

/** Asks until the answer is truthy or time is up, and returns the last answer. */
export async function poll<T>(timeoutMs: number, ask: () => T | Promise<T>): Promise<T> {
  const deadline = performance.now() + timeoutMs;
  for (;;) {
    const answer = await ask();
    if (answer || performance.now() >= deadline) return answer;
    await sleep(POLL_MS);
  }
}
