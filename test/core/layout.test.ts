import * as fc from "fast-check";
import { expect, test } from "vitest";
import { isFault } from "../../src/core/errors.ts";
import {
  bool,
  byteString,
  bytes,
  decode,
  encode,
  f64,
  list,
  nothing,
  oneOf,
  optional,
  struct,
  text,
  u8,
  u32,
  u53,
  union,
} from "../../src/core/layout.ts";

const Record = struct({
  small: u8,
  medium: u32,
  large: u53,
  real: f64,
  flag: bool,
  name: text,
  blob: bytes,
  colour: oneOf(["red", "green"]),
  keys: list(optional(byteString)),
  shape: union({ dot: {}, line: { length: u32 } }),
});

const buffers = (maxLength) => fc.uint8Array({ maxLength, size: "max" }).map((array) => Buffer.from(array));
const records = fc.record({
  small: fc.nat(255),
  medium: fc.nat(2 ** 32 - 1),
  large: fc.maxSafeNat(),
  real: fc.double(),
  flag: fc.boolean(),
  name: fc.string({ unit: "binary" }),
  blob: buffers(1500),
  colour: fc.constantFrom("red", "green"),
  keys: fc.array(
    fc.option(
      buffers(80).map((key) => key.toString("latin1")),
      { nil: undefined },
    ),
  ),
  shape: fc.oneof(
    fc.constant({ kind: "dot" }),
    fc.nat().map((length) => ({ kind: "line", length })),
  ),
});
const check = (...args) => fc.assert(fc.property(...args), { seed: 1, numRuns: 300 });

function refuses(layout, buffer) {
  try {
    decode(layout, buffer);
    return false;
  } catch (error) {
    if (isFault(error, "Malformed")) return true;
    throw error;
  }
}

test("the bytes are little-endian, in declared order, with no padding", () => {
  const layout = struct({ a: u8, b: u32, c: u53, d: optional(text), e: list(bool), f: nothing });
  const encoded = encode(layout, { a: 1, b: 0x0203, c: 2 ** 32 + 4, d: "é", e: [true] });
  expect(encoded.toString("hex")).toBe("01" + "03020000" + "0400000001000000" + "0102000000c3a9" + "0100000001");
});

test("a value comes back as it was, and shares no memory with its bytes", async () => {
  await check(records, (record) => {
    const padded = Buffer.concat([Buffer.of(9), encode(Record, record), Buffer.of(9)]);
    const decoded = decode(Record, padded, 1, padded.length - 1);
    padded.fill(0xff);
    expect(decoded).toEqual(record);
  });
});

test("a field is whole wherever the writer's buffer grows", () => {
  const layout = list(struct({ pad: bytes, number: u53, key: byteString, name: text }));
  const values = Array.from({ length: 3000 }, (_, i) => ({
    pad: Buffer.alloc(i % 7),
    number: i,
    key: `${i}`,
    name: "é",
  }));
  expect(decode(layout, encode(layout, values))).toEqual(values);
});

test.each([
  ["u8", u8, [0, 255], [-1, 256]],
  ["u32", u32, [0, 2 ** 31, 2 ** 32 - 1], [-1, 2 ** 32]],
  ["u53", u53, [0, 2 ** 31, 2 ** 32 - 1, 2 ** 32, 2 ** 53 - 1], [-1, 2 ** 53, 0.5, Number.NaN]],
  ["oneOf", oneOf(["a", "b"]), ["a", "b"], ["c"]],
])("%s holds its range and nothing outside it", (_, layout, good, bad) => {
  expect(good.map((value) => decode(layout, encode(layout, value)))).toEqual(good);
  for (const value of bad) expect(() => encode(layout, value)).toThrow(RangeError);
});

test("2^53, an unknown tag and an impossible count are refused", () => {
  expect(refuses(u53, Buffer.from("0000000000002000", "hex"))).toBe(true);
  expect(refuses(union({ only: {} }), Buffer.of(1))).toBe(true);
  for (const layout of [list(u8), text, bytes, byteString]) expect(refuses(layout, Buffer.alloc(9, 0xff))).toBe(true);
});

test("a record that is cut short or runs on is refused", async () => {
  await check(records, fc.nat(), (record, cut) => {
    const encoded = encode(Record, record);
    return (
      refuses(Record, encoded.subarray(0, cut % encoded.length)) &&
      refuses(Record, Buffer.concat([encoded, Buffer.of(0)]))
    );
  });
});

test("damage gives a value or a Malformed fault, and no other error", async () => {
  const verdicts = new Set();
  await check(
    records,
    fc.array(fc.tuple(fc.nat(), fc.nat(255)), { minLength: 20, maxLength: 20 }),
    (record, changes) => {
      const encoded = encode(Record, { ...record, blob: Buffer.of(1) });
      for (const [at, value] of changes) {
        encoded[at % encoded.length] = value;
        verdicts.add(refuses(Record, encoded));
      }
    },
  );
  expect(verdicts).toEqual(new Set([true, false]));
});
