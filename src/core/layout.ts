/**
 * Declared binary layouts, for messages and stored records alike. Fields are little-endian,
 * in declared order, without names or padding. One declaration gives the type, the writer
 * and a reader that refuses bad input with a `Malformed` fault.
 */
import { type ByteString, getU32, KiB, MiB, putU32 } from "./bytes.ts";
import { Fault, must } from "./errors.ts";

/** Neither function uses `this`. */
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
  encoded.set(new Uint8Array(scratch.buffer.buffer, scratch.buffer.byteOffset, scratch.at));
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

export const u8: Layout<number> = {
  write(out, value) {
    if ((value & 0xff) !== value) throw new RangeError(`${value} is not an integer below 2^8`);
    const at = out.claim(1);
    out.buffer[at] = value;
  },
  read: (from) => from.buffer[from.take(1)] as number,
};

function writeU32(out: Writer, value: number): void {
  if (value >>> 0 !== value) throw new RangeError(`${value} is not an integer below 2^32`);
  const at = out.claim(4);
  putU32(out.buffer, at, value);
}

function readU32(from: Reader): number {
  return getU32(from.buffer, from.take(4));
}

export const u32: Layout<number> = { write: writeU32, read: readU32 };

const double = new Float64Array(1);
const halves = new Uint32Array(double.buffer);

export const f64: Layout<number> = {
  write(out, value) {
    double[0] = value;
    writeU32(out, halves[0] as number);
    writeU32(out, halves[1] as number);
  },
  read(from) {
    halves[0] = readU32(from);
    halves[1] = readU32(from);
    return double[0] as number;
  },
};

const TWO_TO_32 = 2 ** 32;

/** Eight bytes holding an integer from 0 to 2^53 - 1. */
export const u53: Layout<number> = {
  write(out, value) {
    if (!Number.isSafeInteger(value) || value < 0) throw new RangeError(`${value} is not an integer below 2^53`);
    writeU32(out, value >>> 0);
    writeU32(out, (value / TWO_TO_32) >>> 0);
  },
  read(from) {
    const low = readU32(from);
    const high = readU32(from);
    const value = high === 0 ? low : high * TWO_TO_32 + low;
    if (value > Number.MAX_SAFE_INTEGER) throw malformed("an integer is 2^53 or more");
    return value;
  },
};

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
    writeU32(out, length);
    const at = out.claim(length);
    const { buffer } = out;
    if (length > SHORT_STRING) buffer.write(value, at, "latin1");
    else for (let i = 0; i < length; i++) buffer[at + i] = value.charCodeAt(i);
  },
  read(from) {
    const at = from.take(readU32(from));
    return at === from.at ? "" : from.buffer.toString("latin1", at, from.at);
  },
};

/** A u32 length, then UTF-8. */
export const text: Layout<string> = {
  write(out, value) {
    const length = Buffer.byteLength(value);
    writeU32(out, length);
    const at = out.claim(length);
    out.buffer.write(value, at);
  },
  read(from) {
    const at = from.take(readU32(from));
    return from.buffer.toString("utf8", at, from.at);
  },
};

/** A u32 length, then the bytes, copied both ways. Payloads travel as bulk data instead. */
export const bytes: Layout<Buffer> = {
  write(out, value) {
    writeU32(out, value.length);
    const at = out.claim(value.length);
    out.buffer.set(value, at);
  },
  read(from) {
    const at = from.take(readU32(from));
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
      writeU32(out, values.length);
      for (const value of values) item.write(out, value);
    },
    read(from) {
      const count = readU32(from);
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

/**
 * Its two functions are generated, so that each struct has code of its own. One loop shared by all structs sees
 * every shape of object, and V8 then looks each field up by name. Only names declared in the source reach this text.
 */
export function struct<F extends Fields>(fields: F): Layout<Struct<F>> {
  const names = Object.keys(fields).map((name) => JSON.stringify(name));
  const source = `
    ${names.map((name, i) => `const { write: write${i}, read: read${i} } = fields[${name}];`).join("")}
    return {
      write(out, value) { ${names.map((name, i) => `write${i}(out, value[${name}]);`).join("")} },
      read: (from) => ({ ${names.map((name, i) => `${name}: read${i}(from)`).join(",")} }),
    };`;
  return new Function("fields", source)(fields);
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
