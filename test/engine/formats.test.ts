import { expect, test } from "vitest";
import { GiB, MiB } from "../../src/core/bytes.ts";
import { isFault } from "../../src/core/errors.ts";
import { decode, encode, Writer } from "../../src/core/layout.ts";
import { blockClass, blockPlace, classFor, makeBlock, pagePosition } from "../../src/engine/blocks.ts";
import { frameGroup, HEADER_BYTES, parseJournal } from "../../src/engine/groups.ts";
import { Entry } from "../../src/engine/records.ts";
import { SeededRandom } from "../sim/random.ts";

const SALT = 77;
const START = { file: 1, sequence: 2 ** 32 - 2 };

function prepareOf(random: SeededRandom): Entry {
  const runs = [
    { kind: "patch", first: 0, sum: random.u32(), data: random.buffer(random.below(1500)) },
    { kind: "direct", first: 1, sums: Uint32Array.of(random.u32(), random.u32()) },
  ] as const;
  const delta = { length: 9000, kept: 1, block: 2 ** 40, fresh: true, extent: 3, attributes: "x", runs };
  const changes = [{ key: random.bytes(9), outlines: [{ kind: "remove" }] as const, delta }];
  return { kind: "prepare", chain: random.u32(), version: random.bytes(16), changes };
}

function groupOf(body: Buffer, sequence: number, salt = SALT): Buffer {
  const out = new Writer(Buffer.concat([Buffer.alloc(HEADER_BYTES), body]));
  out.at = out.buffer.length;
  return frameGroup(out, sequence, salt, 512);
}

test("a spoiled journal gives a prefix that lacks at most its last group, or is refused", () => {
  const outcomes = new Set<string>();
  for (let seed = 0; seed < 1500; seed++) {
    const random = new SeededRandom(seed);
    const entries = Array.from({ length: 1 + random.below(6) }, () => prepareOf(random));
    const groups = entries.map((entry, at) => groupOf(encode(Entry, entry), START.sequence + at));
    const split = random.below(groups.length + 1);
    const stale = groupOf(encode(Entry, prepareOf(random)), START.sequence - 1);
    const files = [Buffer.concat([...groups.slice(split), stale]), Buffer.concat([...groups.slice(0, split), stale])];
    const file = random.pick(files);
    const at = random.below(file.length);
    if (random.chance(0.5)) file[at] ^= 1 << random.below(8);
    else random.buffer(512).copy(file, at - (at % 512));

    let found: Entry[];
    try {
      const { proven, unproven } = parseJournal(files, START, SALT);
      found = [...proven, ...unproven];
    } catch (error) {
      if (!isFault(error, "Corrupt")) throw error;
      outcomes.add("refused");
      continue;
    }
    expect(found.map((entry) => encode(Entry, entry).toString("hex"))).toEqual(
      entries.slice(0, found.length).map((entry) => encode(Entry, entry).toString("hex")),
    );
    outcomes.add(`lacks ${entries.length - found.length}`);
  }
  expect([...outcomes].sort()).toEqual(["lacks 0", "lacks 1", "refused"]);
});

test("nonsense under a good checksum is a fault, never a crash", () => {
  const random = new SeededRandom(1);
  let refused = 0;
  for (let i = 0; i < 5000; i++) {
    const body = encode(Entry, prepareOf(random));
    for (let flips = 0; flips < 3; flips++) body[random.below(100)] = random.below(256);
    try {
      parseJournal([Buffer.alloc(0), groupOf(body, START.sequence)], START, SALT);
    } catch (error) {
      if (!isFault(error, "Malformed")) throw error;
      refused++;
    }
  }
  expect(refused).toBeGreaterThan(1000);
});

test("data that imitates a group is not taken for one", () => {
  const forged = groupOf(Buffer.alloc(0), START.sequence + 5, SALT + 1);
  expect(parseJournal([forged, forged], START, SALT)).toMatchObject({ proven: [], unproven: [], torn: false });
});

test("block numbers and positions hold beyond 2^32", () => {
  const block = makeBlock(classFor(1), 2 ** 32 + 5);
  expect([blockClass(block), blockPlace(block), pagePosition(block, 0)]).toEqual([0, 2 ** 32 + 5, 5 * 4096]);
  expect(pagePosition(makeBlock(classFor((64 * MiB) / 4096), 80), 1)).toBe(5 * GiB + 4096);
  const entry = prepareOf(new SeededRandom(1));
  expect(decode(Entry, encode(Entry, entry))).toEqual(entry);
});
