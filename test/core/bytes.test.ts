import * as fc from "fast-check";
import { expect, test } from "vitest";
import {
  asBuffer,
  decodeUtf8,
  encodeUtf8,
  fromByteString,
  keyAfter,
  ordered32,
  ordered64,
  prefixEnd,
  readOrdered,
  toByteString,
} from "../../src/core/bytes.ts";
import { formatVersion, makeVersion, NO_VERSION } from "../../src/core/version.ts";

const check = (...args) => fc.assert(fc.property(...args), { seed: 1, numRuns: 1000 });
/** From few bytes, so that keys often share a prefix. */
const keys = fc.string({ unit: fc.constantFrom("\0", "\x01", "\xfe", "\xff"), maxLength: 4 });

test("byte strings keep every byte, and sort as their bytes do", async () => {
  await check(fc.uint8Array(), fc.uint8Array(), (a, b) => {
    expect(fromByteString(toByteString(a)).equals(a)).toBe(true);
    expect(toByteString(a) < toByteString(b)).toBe(Buffer.compare(a, b) < 0);
  });
});

test("text goes through UTF-8 and back", async () => {
  expect(encodeUtf8("é")).toBe("\xc3\xa9");
  await check(fc.string({ unit: "binary" }), (text) => decodeUtf8(encodeUtf8(text)) === text);
});

test("asBuffer shares the memory of a view", async () => {
  const memory = new Uint8Array(4);
  asBuffer(memory.subarray(1, 3)).fill(7);
  expect([...memory]).toEqual([0, 7, 7, 0]);
});

test.each([
  [4, ordered32, 2 ** 32 - 1],
  [8, ordered64, 2 ** 53 - 1],
])("%i-byte numbers read back, and sort as numbers", async (width, ordered, max) => {
  const edges = [0, 255, 256, 2 ** 31, 2 ** 32 - 1, 2 ** 32, max].filter((edge) => edge <= max);
  const numbers = fc.oneof(fc.constantFrom(...edges), fc.integer({ min: 0, max }));
  await check(
    numbers,
    numbers,
    (a, b) => readOrdered(`x${ordered(a)}`, 1, width) === a && ordered(a) < ordered(b) === a < b,
  );
});

test("keyAfter and prefixEnd bound exactly the keys that they should", async () => {
  await check(keys, keys, (key, other) => other > key === other >= keyAfter(key));
  const prefixes = keys.filter((key) => key.replaceAll("\xff", "") !== "");
  await check(prefixes, keys, (prefix, key) => key.startsWith(prefix) === (key >= prefix && key < prefixEnd(prefix)));
});

test("versions sort by chain version, then restarts, then counter", () => {
  const versions = [
    NO_VERSION,
    makeVersion(1, 0, 255),
    makeVersion(1, 0, 2 ** 40),
    makeVersion(1, 1, 0),
    makeVersion(256, 0, 0),
  ];
  expect(versions.toReversed().sort().map(formatVersion)).toEqual([
    "none",
    "1.0.255",
    `1.0.${2 ** 40}`,
    "1.1.0",
    "256.0.0",
  ]);
});
