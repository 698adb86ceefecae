import * as fc from "fast-check";
import { expect, test } from "vitest";
import { NODES_KEPT, Nodes } from "../../src/fuse/nodes.ts";

const inode = (id) => ({ id, mode: 0o644, length: 0, ctime: { seconds: 0, nanos: 0 } });
const names = (steps) => steps?.map(({ parent, name, inode }) => `${parent}/${name}=${inode}`).sort();

test("the steps to a node cover each of its names that is still trusted, and their directories", () => {
  const nodes = new Nodes();
  nodes.found(1, "a", inode(2), 100);
  nodes.found(1, "b", inode(3), 10);
  nodes.found(2, "f", inode(4), 100);
  nodes.found(3, "g", inode(4), 100);
  expect(names(nodes.stepsTo(4, 0))).toEqual(["1/a=2", "1/b=3", "2/f=4", "3/g=4"]);
  expect(names(nodes.stepsTo(4, 50))).toEqual(["1/a=2", "2/f=4", "3/g=4"]);
  nodes.rename(1, "a", 1, "b", true);
  expect(names(nodes.stepsTo(2, 0))).toEqual(["1/b=2"]);
});

test("nothing vouches for a node whose directory was replaced", () => {
  const nodes = new Nodes();
  nodes.found(1, "a", inode(2), 100);
  nodes.found(2, "f", inode(3), 100);
  nodes.found(1, "a", inode(4), 100);
  expect(nodes.stepsTo(3, 0)).toBeUndefined();
});

test("names and links agree after any history, and forgetting every lookup leaves only the root", async () => {
  const id = fc.integer({ min: 1, max: 6 });
  const name = fc.constantFrom("a", "b", "c");
  const action = fc.tuple(fc.constantFrom("found", "found", "forget", "unlink", "rename"), id, name, id, name, id);
  await fc.assert(
    fc.property(fc.array(action, { size: "medium" }), (actions) => {
      const nodes = new Nodes();
      const lookups = new Map();
      for (const [verb, parent, from, other, to, choice] of actions) {
        if (verb === "unlink") nodes.unlink(parent, from);
        if (verb === "rename") nodes.rename(parent, from, other, to, choice % 2 === 0);
        if (verb === "found" && other > 1) {
          nodes.found(parent, from, inode(other), 1);
          lookups.set(other, (lookups.get(other) ?? 0) + 1);
        }
        if (verb === "forget" && lookups.get(other) > 0) {
          nodes.forget(other, 1);
          lookups.set(other, lookups.get(other) - 1);
        }
      }
      const live = [1, ...lookups.keys()].flatMap((each) => nodes.get(each) ?? []);
      expect(live.length).toBe(1 + [...lookups.values()].filter(Boolean).length);
      const downwards = live.flatMap((node) => [...(node.children?.values() ?? [])]);
      expect(names(live.flatMap((node) => node.links))).toEqual(names(downwards));
      for (const [each, count] of lookups) nodes.forget(each, count);
      expect([nodes.size, nodes.get(1).children?.size ?? 0]).toEqual([1, 0]);
    }),
    { seed: 1, numRuns: 500 },
  );
});

test("the kernel is asked to drop all but the latest nodes, bar those that may have pages", () => {
  const nodes = new Nodes(1, (ids) => {
    for (const id of ids) nodes.forget(id, 1);
  });
  Object.assign(nodes.found(1, "read", inode(2), 0), { pages: 7, length: 100 });
  for (let id = 3; id < 3 * NODES_KEPT; id++) nodes.found(1, String(id), inode(id), 0);
  expect(nodes.size).toBeLessThan(1.6 * NODES_KEPT);
  expect([2, 3, 3 * NODES_KEPT - 1].map((id) => nodes.get(id) !== undefined)).toEqual([true, false, true]);
});
