import { copyFileSync, mkdirSync, readdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { REPOSITORY, sandbox } from "../e2e/harness.ts";

const SERVICES = ["meta", "manager", "storage"];
const ROWS = [
  ["cli", "dashboard"],
  ["fuse", "ring", "s3", "geo"],
  ["files", "objects"],
  SERVICES,
  ["chain", "engine", "placement"],
  ["protocol"],
  ["rpc", "kv"],
  ["sys", "core"],
];
const FOLDERS = ROWS.flat();
const rowOf = (folder: string) => ROWS.findIndex((row) => row.includes(folder));

/** Lints made-up sources under the project's rules, and returns the files that break `rule`. */
async function offenders(rule: string, sources: Record<string, string>) {
  const box = sandbox();
  copyFileSync(join(REPOSITORY, "biome.json"), box.path("biome.json"));
  for (const [path, text] of Object.entries(sources)) {
    mkdirSync(box.path(join("src", path, "..")), { recursive: true });
    writeFileSync(box.path(join("src", path)), text);
  }
  const flags = ["--vcs-enabled=false", "--reporter=github", "--max-diagnostics=none"];
  const { stdout } = await box.start(join(REPOSITORY, "node_modules/.bin/biome"), ["lint", ...flags, "src"]).ended;
  const reports = stdout.matchAll(new RegExp(`^::error title=lint/\\w+/${rule},file=\\S*?src/([^,]+),`, "gm"));
  return [...reports].map((report) => report[1]).sort();
}

test("every folder of src has a row", () => {
  const entries = readdirSync(join(REPOSITORY, "src"), { withFileTypes: true });
  expect(entries.filter((entry) => entry.isDirectory() && rowOf(entry.name) < 0)).toEqual([]);
});

test("the linter refuses exactly the imports that go up, or from one service to another", async () => {
  const sources: Record<string, string> = {};
  const forbidden = [];
  for (const from of FOLDERS) {
    for (const to of FOLDERS.filter((folder) => folder !== from)) {
      const files = {
        [`${from}/uses-${to}.ts`]: `export { thing } from "../${to}/thing.ts";\n`,
        [`${from}/deep/types-${to}.ts`]: `import type { Thing } from "../../${to}/thing.ts";\nexport type Own = Thing;\n`,
      };
      Object.assign(sources, files);
      const sideways = SERVICES.includes(from) && SERVICES.includes(to);
      if (sideways || rowOf(to) < rowOf(from)) forbidden.push(...Object.keys(files));
    }
  }
  expect(await offenders("noRestrictedImports", sources)).toEqual(forbidden.sort());
});

test("the linter refuses a cycle within a row", async () => {
  const sources = {
    "rpc/a.ts": 'import { b } from "../kv/b.ts";\nexport const a = () => b;\n',
    "kv/b.ts": 'import { a } from "../rpc/a.ts";\nexport const b = () => a;\n',
  };
  expect(await offenders("noImportCycles", sources)).toEqual(["kv/b.ts", "rpc/a.ts"]);
});
