import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import * as fc from "fast-check";
import { afterEach, beforeEach, expect, test, vi } from "vitest";
import { isFault } from "../../src/core/errors.ts";
import { formatClusterFile, parseClusterFile, readClusterFile } from "../../src/files/cluster-file.ts";

const HEX = "00ff80a1".repeat(8);
const CONFIG = {
  id: "lab",
  secret: Buffer.from(HEX, "hex").toString("latin1"),
  managers: ["127.0.0.1:7400", "[::1]:7401", "manager-2.lab:7402"],
};
const TEXT = formatClusterFile(CONFIG);

let dir: string;
beforeEach(() => {
  dir = mkdtempSync(join(tmpdir(), "catena-cluster-file-"));
  vi.stubEnv("CATENA_CLUSTER", "");
  vi.stubEnv("XDG_DATA_HOME", dir);
});
afterEach(() => {
  vi.unstubAllEnvs();
  rmSync(dir, { recursive: true });
});

function save(folder, content) {
  mkdirSync(join(dir, folder), { recursive: true });
  const path = join(dir, folder, "cluster.toml");
  writeFileSync(path, content);
  return path;
}

test("an explicit path comes first, then CATENA_CLUSTER, then the default cluster", async () => {
  const [usual, named, explicit] = ["catena", "named", "explicit"].map((folder) => save(folder, TEXT));
  expect(await readClusterFile()).toEqual({ ...CONFIG, path: usual });
  vi.stubEnv("CATENA_CLUSTER", named);
  expect((await readClusterFile()).path).toBe(named);
  expect((await readClusterFile(explicit)).path).toBe(explicit);
  expect((await readClusterFile(join(dir, "explicit"))).path).toBe(explicit);
});

test.each([
  ["a byte order mark", `\ufeff${TEXT}`],
  ["Windows line ends", TEXT.replaceAll("\n", "\r\n")],
  ["capital hex digits and stray spaces", TEXT.replace(HEX, ` ${HEX.toUpperCase()} `)],
  ["a key from a later version", `${TEXT}region = "north"\n`],
])("reads a file with %s", async (_, content) => {
  expect(await readClusterFile(save("a", content))).toMatchObject(CONFIG);
});

test.each([
  ["a newer format", TEXT.replace("format = 1", "format = 2"), /format 2, from a newer Catena; upgrade/],
  ["no secret", TEXT.replace(/^secret.*\n/m, ""), /"secret" is missing/],
  ["a short secret", TEXT.replace(HEX, "00ff80a1"), /"secret" must be an even number of hex digits/],
  ["no managers", TEXT.replace(/^managers.*/m, "managers = []"), /"managers" must be a list/],
  ["an address with no port", TEXT.replace(":7400", ""), /"managers" must be a list/],
  ["a port out of range", TEXT.replace(":7400", ":65536"), /"managers" must be a list/],
  ["an unclosed string", TEXT.replace(`${HEX}"`, HEX), /cluster\.toml:4: not TOML/],
  ["UTF-16", Buffer.from(`\ufeff${TEXT}`, "utf16le"), /not TOML in UTF-8/],
  ["nothing in it", "", /"format" is missing/],
  ["far too much in it", Buffer.alloc(1 << 20), /is not a cluster file/],
])("refuses a file with %s in one line that keeps the secret", async (_, content, message) => {
  const fault = await readClusterFile(save("a", content)).catch((error) => error);
  expect(isFault(fault)).toBe(true);
  expect(fault.message).toMatch(message);
  expect(fault.message).not.toMatch(/\n|00ff80a1/);
});

test("says how to get a cluster when there is none", async () => {
  await expect(readClusterFile()).rejects.toThrow(
    /no cluster: .*catena\/cluster\.toml does not exist; run "catena up"/,
  );
  await expect(readClusterFile(dir)).rejects.toMatchObject({ code: "NotFound" });
  await expect(readClusterFile("")).rejects.toMatchObject({ code: "Invalid" });
  await expect(readClusterFile("/dev/zero")).rejects.toThrow(/is not a cluster file/);
});

test("a damaged file parses or gives a one-line fault, and never crashes", async () => {
  const damage = fc.tuple(fc.nat(TEXT.length), fc.nat(8), fc.string({ unit: "binary-ascii", maxLength: 6 }));
  const survives = ([at, cut, inserted]) => {
    try {
      return parseClusterFile(TEXT.slice(0, at) + inserted + TEXT.slice(at + cut), "c.toml").managers.length > 0;
    } catch (error) {
      return isFault(error) && !error.message.includes("\n");
    }
  };
  await fc.assert(fc.property(damage, survives), { seed: 1, numRuns: 3000 });
});
