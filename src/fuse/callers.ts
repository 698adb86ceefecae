/** What /proc tells of the thread behind a request. Its `status`, unlike its `stat`, never waits for an exec. */
import { readFileSync, readlinkSync } from "node:fs";
import type { Clock } from "../core/clock.ts";
import { Fault } from "../core/errors.ts";
import type { Remover } from "../protocol/meta.ts";
import type { Caller } from "../protocol/trees.ts";
import type { Header } from "./request.ts";

/** Too short for a thread's id to be used again. */
const REMEMBERED_MS = 1000;
/** The place of the id that file systems go by, in the lines "Uid" and "Gid". */
const FILE_SYSTEM_ID = 3;
/** CAP_DAC_OVERRIDE and CAP_FOWNER: what lets root pass the permission bits. */
const ROOT_POWERS = (1n << 1n) | (1n << 3n);

export class Callers {
  readonly #clock: Clock;
  readonly #processes = new Map<number, number>();
  #forgetAt = 0;

  constructor(clock: Clock) {
    this.#clock = clock;
  }

  remover({ uid, thread }: Header): Remover {
    const now = this.#clock.now();
    if (now >= this.#forgetAt) {
      this.#processes.clear();
      this.#forgetAt = now + REMEMBERED_MS;
    }
    return { uid, process: this.#processes.getOrInsertComputed(thread, processOf) };
  }
}

/** For a request whose permissions the kernel has not checked. Fails unless the caller's rights are known for sure. */
export function callerOf({ uid, gid, thread }: Header): Caller {
  const status = statusOf(thread);
  if (status === "") {
    throw new Fault("NotPermitted", "the mount cannot see this process in /proc; run it in the mount's PID namespace");
  }
  // A file system stacked on ours, such as an overlay, sends requests in the name of whoever mounted it.
  if (Number(field(status, "Uid")[FILE_SYSTEM_ID]) !== uid) {
    throw new Fault("NotPermitted", "the request came through another file system; use a path on the mount itself");
  }
  if (uid === 0 && !hasRootPowers(thread, status)) {
    throw new Fault("NotPermitted", "root needs CAP_DAC_OVERRIDE and CAP_FOWNER for this; or run it as another user");
  }
  return { uid, groups: [gid, ...field(status, "Groups").map(Number)] };
}

/** Capabilities in another user namespace count for nothing here. */
function hasRootPowers(thread: number, status: string): boolean {
  const [theirs, ours] = [thread, "self"].map((each) => orBlank(() => readlinkSync(`/proc/${each}/ns/user`)));
  return theirs === ours && (BigInt(`0x${field(status, "CapEff")[0] ?? 0}`) & ROOT_POWERS) === ROOT_POWERS;
}

function processOf(thread: number): number {
  return Number(field(statusOf(thread), "Tgid")[0] ?? thread);
}

function statusOf(thread: number): string {
  return orBlank(() => readFileSync(`/proc/${thread}/status`, "utf8"));
}

/** The thread may be outside our PID namespace, or hidden from this user. */
function orBlank(read: () => string): string {
  try {
    return read();
  } catch {
    return "";
  }
}

/** The kernel escapes a line feed in a program's name, so that cannot pose as a field. */
function field(status: string, name: string): string[] {
  const start = status.indexOf(`\n${name}:`);
  if (start < 0) return [];
  return status.slice(start + name.length + 2, status.indexOf("\n", start + 1)).match(/\w+/g) ?? [];
}
