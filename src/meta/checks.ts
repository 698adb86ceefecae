/** What a request's fields must satisfy beyond their layout. */
import type { ByteString } from "../core/bytes.ts";
import { Fault } from "../core/errors.ts";
import { MAX_NAME_LENGTH, MAX_PATH_LENGTH, SESSION_ID_LENGTH, type Time } from "../protocol/meta.ts";
import type { Caller } from "../protocol/trees.ts";

/** A caller is stored with each directory that is being emptied for it. */
const MAX_GROUPS = 4096;

export function checkName(name: ByteString): void {
  if (name.length > MAX_NAME_LENGTH) throw new Fault("NameTooLong", `a name is limited to ${MAX_NAME_LENGTH} bytes`);
  if (name === "" || name === "." || name === ".." || name.includes("/") || name.includes("\0")) {
    throw new Fault("Invalid", 'a name cannot be empty, "." or "..", or hold a slash or a zero byte');
  }
}

export function checkPath(path: ByteString): void {
  if (path.length > MAX_PATH_LENGTH) throw new Fault("NameTooLong", `a path is limited to ${MAX_PATH_LENGTH} bytes`);
  if (path.includes("\0")) throw new Fault("Invalid", "a path cannot hold a zero byte");
}

export function checkSession(session: ByteString): void {
  if (session.length !== SESSION_ID_LENGTH) throw new Fault("Invalid", `a session id has ${SESSION_ID_LENGTH} bytes`);
}

export function checkTime(time: Time | undefined): void {
  if (time !== undefined && !(Number.isInteger(time.seconds) && time.nanos < 1e9)) {
    throw new Fault("Invalid", "a time is whole seconds and less than a second of nanoseconds");
  }
}

export function checkCaller({ groups }: Caller): void {
  checkCount(groups, MAX_GROUPS, "groups");
}

export function checkCount(items: readonly unknown[], limit: number, what: string): void {
  if (items.length > limit) throw new Fault("TooLarge", `a request is limited to ${limit} ${what}`);
}
