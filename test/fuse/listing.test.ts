import * as fc from "fast-check";
import { expect, test } from "vitest";
import { HEAD_NAMES, Listing } from "../../src/fuse/listing.ts";

const ROOT = 1;
const directory = { id: 7, directory: { parent: 5 } };
const numbered = (count: number) => Array.from({ length: count }, (_, i) => `file-${String(i).padStart(6, "0")}`);

/** Serves `state.names`, which are sorted, as the metadata service would. */
const pagesOf = (state, limit: number) => async (after: string) => {
  let [start, end] = [0, state.names.length];
  while (start < end) {
    const middle = (start + end) >> 1;
    if (state.names[middle] > after) end = middle;
    else start = middle + 1;
  }
  const entries = state.names.slice(start, start + limit).map((name) => ({ name, id: 9, type: "file", inode: {} }));
  return { directory, entries, more: start + limit < state.names.length };
};

async function readOn(listing, offset: number, fetch, perReply: number) {
  const seen = [];
  for (;;) {
    const entries = (await listing.read(seen.at(-1)?.next ?? offset, fetch)).slice(0, perReply);
    if (entries.length === 0) return seen;
    seen.push(...entries);
  }
}

test("any offset leads on to the same lasting names, whichever others have come or gone", async () => {
  const size = fc.integer({ min: 20, max: 1024 });
  const counts = fc.integer({ min: 2, max: 9 });
  await fc.assert(
    fc.asyncProperty(size, size, counts, counts, fc.nat(), async (limit, perReply, keptOneIn, addedOneIn, pick) => {
      const names = numbered(2 * HEAD_NAMES);
      const state = { names };
      const listing = new Listing(ROOT);
      const first = await readOn(listing, 0, pagesOf(state, limit), perReply);
      expect(first.map(({ name }) => name).sort()).toEqual([".", "..", ...names]);

      const lasting = new Set(names.filter((_, i) => i % keptOneIn === 0));
      state.names = [...lasting, ...names.filter((_, i) => i % addedOneIn === 0).map((name) => `${name}+`)].sort();
      const at = pick % first.length;
      const again = await readOn(listing, first[at].next, pagesOf(state, perReply), limit);
      const lastingOf = (entries) => entries.map(({ name }) => name).filter((name) => lasting.has(name));
      expect(lastingOf(again)).toEqual(lastingOf(first.slice(at + 1)));
    }),
    { seed: 1, numRuns: 40 },
  );
});

test("names whose hashes collide get offsets of their own", async () => {
  // Both pairs collide in all 32 bits of FNV-1a.
  const names = [...numbered(HEAD_NAMES).map((name) => `!${name}`), "altarage", "costarring", "liquid", "zinke"];
  const seen = await readOn(new Listing(ROOT), 0, pagesOf({ names }, 1024), 1);
  expect(seen.map(({ name }) => name).sort()).toEqual([...names, ".", ".."].sort());
});

test("attributes are given only by the call that fetched them", async () => {
  const [listing, fetch] = [new Listing(ROOT), pagesOf({ names: numbered(HEAD_NAMES + 2000) }, 100)];
  const seen = await readOn(listing, 0, fetch, 50);
  expect(seen.filter(({ inode }) => inode).length).toBe(48 + 50 * (Math.ceil((HEAD_NAMES + 2000) / 100) - 1));
});

test("the mounted directory is its own parent", async () => {
  const parentUnder = async (root) => (await new Listing(root).read(0, pagesOf({ names: [] }, 9)))[1];
  expect([await parentUnder(ROOT), await parentUnder(7)]).toMatchObject([{ id: 5 }, { id: 7 }]);
});
