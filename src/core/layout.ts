/**
 * Declared binary layouts, for messages and stored records alike. Fields are little-endian,
 * in declared order, without names or padding. One declaration gives the type, the writer
 * and a reader that refuses bad input with a `Malformed` fault.
 */
import { type ByteString, KiB, MiB } from "./bytes.ts";
import { Fault, must } from "./errors.ts";

export interface Layout<T> {
  write(out: Writer, value: T): void;
  read(from: Reader): T;
}

export type Value<L> = L extends Layout<infer T> ? T : never;

/** Appends to a buffer that it replaces with a larger one as needed. */
export class Writer {
  buffer: Buffer;
  at = 0;

  constructor(buffer: Buffer = Buffer.allocUnsafe(KiB)) {
    this.buffer = buffer;
  }

  /** Returns where the next `length` bytes go. Read `buffer` only after this call. */
  claim(length: number): number {
    const at = this.at;
    this.at += length;
    if (this.at > this.buffer.length) {
      const larger = Buffer.allocUnsafe(2 * this.at);
      this.buffer.copy(larger, 0, 0, at);
      this.buffer = larger;
    }
    return at;
  }
}

export class Reader {
  readonly buffer: Buffer;
  readonly end: number;
  at: number;

  constructor(buffer: Buffer, start = 0, end = buffer.length) {
    this.buffer = buffer;
    this.at = start;
    this.end = end;
  }

  /** Returns where the next `length` bytes are. */
  take(length: number): number {
    if (length > this.end - this.at) throw malformed("it ends too soon");
    const at = this.at;
    this.at += length;
    return at;
  }
}

const scratch = new Writer();

export function encode<T>(layout: Layout<T>, value: T): Buffer {
  scratch.at = 0;
  layout.write(scratch, value);
  const encoded = Buffer.allocUnsafe(scratch.at);
  scratch.buffer.copy(encoded, 0, 0, scratch.at);
  if (scratch.buffer.length > MiB) scratch.buffer = Buffer.allocUnsafe(KiB);
  return encoded;
}

/** The value shares no memory with `buffer`. */
export function decode<T>(layout: Layout<T>, buffer: Buffer, start = 0, end = buffer.length): T {
  const from = new Reader(buffer, start, end);
  const value = layout.read(from);
  if (from.at !== end) throw malformed("it has bytes left over");
  return value;
}

function malformed(reason: string): Fault {
  return new Fault("Malformed", `cannot decode a record: ${reason}`);
}

function fixed(
  width: number,
  put: (buffer: Buffer, value: number, at: number) => void,
  get: (buffer: Buffer, at: number) => number,
): Layout<number> {
  return {
    write(out, value) {
      const at = out.claim(width);
      put(out.buffer, value, at);
    },
    read: (from) => get(from.buffer, from.take(width)),
  };
}

export const u8 = fixed(
  1,
  (buffer, value, at) => buffer.writeUInt8(value, at),
  (buffer, at) => buffer.readUInt8(at),
);

export const u32 = fixed(
  4,
  (buffer, value, at) => buffer.writeUInt32LE(value, at),
  (buffer, at) => buffer.readUInt32LE(at),
);

export const f64 = fixed(
  8,
  (buffer, value, at) => buffer.writeDoubleLE(value, at),
  (buffer, at) => buffer.readDoubleLE(at),
);

const TWO_TO_32 = 2 ** 32;

/** Eight bytes holding an integer from 0 to 2^53 - 1. */
export const u53 = fixed(
  8,
  (buffer, value, at) => {
    if (!Number.isSafeInteger(value)) throw new RangeError(`${value} is not an integer below 2^53`);
    buffer.writeUInt32LE(value >>> 0, at);
    buffer.writeUInt32LE(Math.floor(value / TWO_TO_32), at + 4);
  },
  (buffer, at) => {
    const value = buffer.readUInt32LE(at + 4) * TWO_TO_32 + buffer.readUInt32LE(at);
    if (value > Number.MAX_SAFE_INTEGER) throw malformed("an integer is 2^53 or more");
    return value;
  },
);

export const bool: Layout<boolean> = {
  write: (out, value) => u8.write(out, value ? 1 : 0),
  read: (from) => u8.read(from) !== 0,
};

/** No bytes at all: the body of a message that says nothing more. */
export const nothing: Layout<undefined> = { write() {}, read: () => undefined };

/** Below this length, a loop beats the call into Node's C++. */
const SHORT_STRING = 40;

/** A u32 length, then the bytes. */
export const byteString: Layout<ByteString> = {
  write(out, value) {
    const { length } = value;
    u32.write(out, length);
    const at = out.claim(length);
    const { buffer } = out;
    if (length > SHORT_STRING) buffer.write(value, at, "latin1");
    else for (let i = 0; i < length; i++) buffer[at + i] = value.charCodeAt(i);
  },
  read(from) {
    const at = from.take(u32.read(from));
    return from.buffer.toString("latin1", at, from.at);
  },
};

/** A u32 length, then UTF-8. */
export const text: Layout<string> = {
  write(out, value) {
    const length = Buffer.byteLength(value);
    u32.write(out, length);
    const at = out.claim(length);
    out.buffer.write(value, at);
  },
  read(from) {
    const at = from.take(u32.read(from));
    return from.buffer.toString("utf8", at, from.at);
  },
};

/** A u32 length, then the bytes, copied both ways. Payloads travel as bulk data instead. */
export const bytes: Layout<Buffer> = {
  write(out, value) {
    u32.write(out, value.length);
    const at = out.claim(value.length);
    out.buffer.set(value, at);
  },
  read(from) {
    const at = from.take(u32.read(from));
    return Buffer.from(from.buffer.subarray(at, from.at));
  },
};

/** One byte: the name's place in the list. Add names at the end only. */
export function oneOf<const Names extends readonly string[]>(names: Names): Layout<Names[number]> {
  return {
    write: (out, value) => u8.write(out, names.indexOf(value)),
    read(from) {
      const name = names[u8.read(from)];
      if (name === undefined) throw malformed("it has an unknown tag");
      return name;
    },
  };
}

/** A bool, then the value if true. */
export function optional<T>(layout: Layout<T>): Layout<T | undefined> {
  return {
    write(out, value) {
      bool.write(out, value !== undefined);
      if (value !== undefined) layout.write(out, value);
    },
    read: (from) => (bool.read(from) ? layout.read(from) : undefined),
  };
}

/** A u32 count, then the items, each of which takes at least a byte. */
export function list<T>(item: Layout<T>): Layout<readonly T[]> {
  return {
    write(out, values) {
      u32.write(out, values.length);
      for (const value of values) item.write(out, value);
    },
    read(from) {
      const count = u32.read(from);
      if (count > from.end - from.at) throw malformed("a list is longer than the record");
      const values: T[] = [];
      for (let i = 0; i < count; i++) values.push(item.read(from));
      return values;
    },
  };
}

type Fields = Record<string, Layout<unknown>>;
type OptionalKeys<F extends Fields> = { [K in keyof F]: undefined extends Value<F[K]> ? K : never }[keyof F];
type Flat<T> = { [K in keyof T]: T[K] } & {};
type Struct<F extends Fields> = Flat<
  { readonly [K in Exclude<keyof F, OptionalKeys<F>>]: Value<F[K]> } & {
    readonly [K in OptionalKeys<F>]?: Value<F[K]>;
  }
>;

export function struct<F extends Fields>(fields: F): Layout<Struct<F>> {
  const members = Object.entries(fields).map(([name, layout]) => ({ name, layout }));
  // Copying a blank gives every decoded value the same hidden class from the start.
  const blank = Object.fromEntries(members.map(({ name }): [string, unknown] => [name, undefined]));
  return {
    write(out, value: Record<string, unknown>) {
      for (const { name, layout } of members) layout.write(out, value[name]);
    },
    read(from) {
      const value = { ...blank };
      for (const { name, layout } of members) value[name] = layout.read(from);
      return value as Struct<F>;
    },
  };
}

type Union<V extends Record<string, Fields>> = { [K in keyof V]: Flat<{ readonly kind: K } & Struct<V[K]>> }[keyof V];

/** One byte for `kind`, then that variant's fields. Add variants at the end only. */
export function union<V extends Record<string, Fields>>(variants: V): Layout<Union<V>> {
  const tag = oneOf(Object.keys(variants));
  const bodies = new Map<unknown, Layout<unknown>>();
  for (const [kind, fields] of Object.entries(variants)) {
    bodies.set(kind, struct({ kind: { write() {}, read: () => kind }, ...fields }));
  }
  return {
    write(out, value) {
      tag.write(out, value.kind as string);
      must(bodies.get(value.kind)).write(out, value);
    },
    read: (from) => must(bodies.get(tag.read(from))).read(from) as Union<V>,
  };
}
