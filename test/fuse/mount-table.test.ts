import * as fc from "fast-check";
import { expect, test } from "vitest";
import { parseMountTable, readMountTable } from "../../src/fuse/mount-table.ts";

const COMMON = { id: 36, parent: 35, device: "0:52", root: "/", readOnly: false };
const escaped = (text) => text.replace(/[ \t\n\\]/g, (c) => `\\${c.charCodeAt(0).toString(8).padStart(3, "0")}`);
const awkward = fc.string({ unit: fc.constantFrom(..." \t\n\\-040é#/a") });

test("any path and source survive the kernel's escapes, after any optional fields", async () => {
  const optional = fc.subarray(["shared:7", "master:1", "propagate_from:2", "unbindable"]);
  await fc.assert(
    fc.property(awkward, awkward, optional, (name, source, fields) => {
      const path = `/${name}`;
      const line = ["36 35 0:52 /", escaped(path), "rw,nosuid", ...fields, "- fuse.catena", escaped(source), "rw"];
      expect(parseMountTable(`${line.join(" ")}\n`)).toEqual([{ ...COMMON, path, source, type: "fuse.catena" }]);
    }),
    { seed: 1, numRuns: 1000 },
  );
});

test("a line that is cut short is skipped, and spoils no other", () => {
  const line = "36 35 0:52 / /mnt rw shared:7 - tmpfs none rw";
  for (let length = 0; length <= line.indexOf(" none"); length++) {
    expect(parseMountTable(`${line.slice(0, length)}\n${line}`)).toEqual([
      { ...COMMON, path: "/mnt", source: "none", type: "tmpfs" },
    ]);
  }
});

test("the kernel's own table has /proc", () => {
  expect(readMountTable()).toContainEqual(expect.objectContaining({ path: "/proc", type: "proc" }));
});
