/** Checks what programs pass to the library, which may come from untyped JavaScript. */
import { type ByteString, encodeUtf8, toByteString } from "../core/bytes.ts";
import { Fault } from "../core/errors.ts";
import { MAX_PATH_LENGTH, type Time, timeFromMs } from "../protocol/meta.ts";

/** Text, stored as UTF-8, or the bytes themselves. It starts at the cluster's root, with or without a slash. */
export type Path = string | Uint8Array;

const FLAGS = {
  r: {},
  "r+": { write: true },
  w: { write: true, create: true, truncate: true },
  wx: { write: true, create: true, exclusive: true },
  a: { write: true, create: true, append: true },
  ax: { write: true, create: true, append: true, exclusive: true },
} as const;

/** As in `node:fs`. Every handle may read, so "w+" is "w". */
export type OpenFlags = keyof typeof FLAGS | `${Exclude<keyof typeof FLAGS, "r" | "r+">}+`;

type Opens = Partial<Record<"write" | "create" | "truncate" | "exclusive" | "append", boolean>>;

const PERMISSION_BITS = 0o7777;
/** With the `u` flag, this matches only a surrogate that has no partner. */
const LONE_SURROGATE = /\p{Surrogate}/u;

export function invalid(name: string, wanted: string, value: unknown): Fault {
  return new Fault("Invalid", `${name} must be ${wanted}, not ${describe(value)}`);
}

function describe(value: unknown): string {
  if (typeof value === "string") return JSON.stringify(value.slice(0, 40));
  if (typeof value === "bigint") return `${value}n`;
  if (typeof value === "function") return "a function";
  if (value instanceof Date) return String(value);
  return typeof value === "object" && value !== null ? `an object (${value.constructor?.name})` : String(value);
}

export function pathBytes(path: Path, name = "the path"): ByteString {
  if (typeof path !== "string" && !(path instanceof Uint8Array)) throw invalid(name, "a string or a Uint8Array", path);
  if (typeof path === "string" && LONE_SURROGATE.test(path)) {
    throw new Fault("Invalid", `${name} is not valid Unicode; pass a name that is not UTF-8 as a Uint8Array`);
  }
  const bytes = typeof path === "string" ? encodeUtf8(path) : toByteString(path);
  if (bytes === "") throw new Fault("Invalid", `${name} is empty; the root is "/"`);
  if (bytes.includes("\0")) throw new Fault("Invalid", `${name} holds a NUL byte`);
  if (bytes.length > MAX_PATH_LENGTH) throw new Fault("NameTooLong", `${name} is over ${MAX_PATH_LENGTH} bytes long`);
  return bytes;
}

export function parseFlags(flags: OpenFlags): Opens {
  for (const [name, opens] of Object.entries(FLAGS)) {
    if (flags === name || ("create" in opens && flags === `${name}+`)) return opens;
  }
  throw invalid("the flags", "r, r+, w, w+, wx, wx+, a, a+, ax or ax+", flags);
}

export function checkInteger(name: string, value: number, most = Number.MAX_SAFE_INTEGER): number {
  if (!Number.isInteger(value) || value < 0 || value > most) throw invalid(name, `an integer from 0 to ${most}`, value);
  return value;
}

/** Drops the type bits, so that the mode from a `node:fs` stat may be passed as it is. */
export function checkMode(mode: number): number {
  if (!Number.isInteger(mode) || mode < 0 || mode > 0xffff) throw invalid("the mode", "a number such as 0o644", mode);
  return mode & PERMISSION_BITS;
}

/** A number is seconds since 1970, as in `node:fs`. */
export function checkTime(name: string, time: Date | number): Time {
  const ms = time instanceof Date ? time.getTime() : typeof time === "number" ? time * 1000 : Number.NaN;
  if (Number.isNaN(new Date(ms).getTime())) throw invalid(name, "a Date or a number of seconds", time);
  return timeFromMs(ms);
}

/** `node:fs` takes a bare string or number in some of these places, which must not be ignored in silence. */
export function checkOptions<T extends object>(options: T, ...known: (keyof T & string)[]): T {
  const wanted = `an object with any of: ${known.join(", ")}`;
  if (typeof options !== "object" || options === null) throw invalid("the options", wanted, options);
  const unknown = Object.keys(options).find((key) => !(known as string[]).includes(key));
  if (unknown !== undefined) throw new Fault("Invalid", `"${unknown}" is not an option here; pass ${wanted}`);
  return options;
}

export function dataBytes(data: string | ArrayBufferView): Uint8Array {
  return typeof data === "string" ? Buffer.from(data) : viewBytes("the data", data, "a string or a typed array");
}

export function viewBytes(name: string, view: ArrayBufferView, wanted = "a Buffer or a typed array"): Uint8Array {
  if (view instanceof Uint8Array) return view;
  if (!ArrayBuffer.isView(view)) throw invalid(name, wanted, view);
  return new Uint8Array(view.buffer, view.byteOffset, view.byteLength);
}
