/** What a newcomer does, in a copy of the sources. These tests use the npm registry, or npm's cache of it. */
import { cpSync, existsSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { GIT, needsFuse, needsProgram, REPOSITORY, type Sandbox, sandbox, untilPrinted } from "./harness.ts";

const SOURCES = ["bin", "src", "docs", "package.json", "package-lock.json", "tsconfig.json", ".npmrc", ".gitignore"];
const SLOW = { timeoutMs: 300_000 };
const OPTIONS = { timeout: 400_000 };

/** A sandbox with a fresh `checkout`, in which any use of a compiler fails and `catena` is not yet installed. */
async function newcomer() {
  const npm = Object.keys(process.env).filter((name) => /^npm_(package|lifecycle|config_local_prefix)/.test(name));
  const box = sandbox({
    ...Object.fromEntries(npm.map((name) => [name, undefined])),
    npm_config_prefer_offline: "true",
    npm_config_audit: "false",
    npm_config_fund: "false",
    npm_config_update_notifier: "false",
  });
  for (const name of [...SOURCES, "README.md", "LICENSE"]) {
    cpSync(join(REPOSITORY, name), box.path(join("checkout", name)), { recursive: true });
  }
  for (const name of ["cc", "c++", "gcc", "g++", "clang", "make", "cmake", "python3", "cargo"]) {
    writeFileSync(box.path(`bin/${name}`), `#!/bin/sh\ntouch ${box.path("compiled")}\nexit 1\n`, { mode: 0o755 });
  }
  await box.sh("rm bin/catena");
  box.env.npm_config_prefix = box.root;
  return box;
}

/** The fenced blocks of the README in one language. */
function readmeBlocks(language: string) {
  const blocks = readFileSync(join(REPOSITORY, "README.md"), "utf8").matchAll(/^```(\w*)\n(.*?)^```$/gms);
  return [...blocks].filter((block) => block[1] === language).map((block) => block[2]);
}

async function expectWorkingInstall(box: Sandbox, source: string) {
  await box.sh(`mkdir app && cd app && npm init -y && npm install ${source} && rm -r ../checkout`, SLOW);
  writeFileSync(box.path("app/example.mjs"), readmeBlocks("js")[0]);
  const script = `cd app && PATH=$PWD/node_modules/.bin:$PATH
    catena up --detach --mount mnt >/dev/null
    echo written >mnt/note && cat mnt/note && node example.mjs
    catena down >/dev/null`;
  expect(await box.sh(script)).toBe("written\nhello\n");
  expect(existsSync(box.path("compiled"))).toBe(false);
}

test("the package from npm pack mounts, and runs the README's program", OPTIONS, async (t) => {
  needsFuse(t);
  const box = await newcomer();
  await box.sh("cd checkout && npm ci && npm pack --pack-destination ..", SLOW);
  await expectWorkingInstall(box, "../catenafs-*.tgz");
});

test("so does the package from a git URL", OPTIONS, async (t) => {
  needsFuse(t);
  needsProgram(t, "git");
  const box = await newcomer();
  await box.sh(`cd checkout && git init -q && git add . && ${GIT} commit -qm Sources`);
  await expectWorkingInstall(box, `git+file://${box.path("checkout")}`);
});

test("npm start mounts ./mnt in a fresh clone, and the README's commands work", OPTIONS, async (t) => {
  needsFuse(t);
  const box = await newcomer();
  const cwd = box.path("checkout");
  const [start, tour] = readmeBlocks("sh");
  expect(start).toMatch(/^npm start\b/);
  const server = box.start("npm", ["start"], { cwd, ...SLOW });
  await untilPrinted(server, "Ctrl-C", SLOW.timeoutMs);
  expect(box.mounts(), server.output.stderr).toEqual([join(cwd, "mnt")]);

  expect(await box.sh(tour, { cwd, ...SLOW })).toMatch(/^hello$.*^Healthy/ms);
  expect((await server.ended).code).toBe(0);
  expect(box.mounts()).toEqual([]);
  expect(existsSync(box.path("compiled"))).toBe(false);
});
