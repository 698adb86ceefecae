import { randomBytes } from "node:crypto";
import { mkdirSync, symlinkSync, writeFileSync } from "node:fs";
import { afterAll, beforeAll, expect, test } from "vitest";
import { COMMAND, expectRefusal, needsFuse, needsProgram, Sandbox, until } from "../e2e/harness.ts";

const MiB = 2 ** 20;
const box = new Sandbox();
const refuses = async (line: string, message: RegExp) => expectRefusal(await box.attempt(line.split(" ")), message);
/** Runs a command with a terminal for its output. */
const onTerminal = (command: string) => box.sh(`script -qec ${JSON.stringify(command)} /dev/null`);

beforeAll(async () => {
  await box.up();
  writeFileSync(box.path("big"), randomBytes(21 * MiB + 17));
  writeFileSync(box.path("note"), "hello\n", { mode: 0o640 });
});
afterAll(() => box.close());

test("mkdir, cp, ls, stat, cat, mv and rm", async () => {
  await box.sh("catena mkdir -p catena:/a/b && catena cp note big catena:/a && catena cp note catena:/a/.hidden");
  expect(await box.catena("ls", "catena:/a")).toBe("b\nbig\nnote\n");
  expect(await box.catena("ls", "-a", "catena:/a")).toBe(".hidden\nb\nbig\nnote\n");
  expect(await box.catena("ls", "-l", "catena:/a/note")).toMatch(/^-rw-r----- +1 +\d+ +\d+ +6 \S+Z \/a\/note\n$/);
  expect(await box.catena("stat", "catena:/a/b")).toMatch(/^Type +directory$/m);
  const stats = JSON.parse(await box.catena("stat", "--json", "catena:/a/note"));
  expect(stats).toMatchObject({ path: "/a/note", type: "file", size: 6, mode: 0o640 });
  await box.sh("catena cat catena:/a/big catena:/a/note | cmp - <(cat big note)");

  await box.sh("catena mv catena:/a/note catena:/a/memo && catena mv catena:/a/memo catena:/a/big catena:/a/b");
  expect(await box.catena("ls", "catena:/a", "catena:/a/b")).toBe("/a:\nb\n/a/b:\nbig\nmemo\n");
  await box.sh("catena rm catena:/a/b/memo && catena rm -f catena:/a/b/memo && catena rm -r catena:/a");
  await refuses("ls catena:/a", /"\/a"/);
});

test("cp -r keeps bytes, modes, symbolic links and odd names, in, within and out", async () => {
  mkdirSync(box.path("tree/many"), { recursive: true });
  for (let i = 0; i < 300; i++) writeFileSync(box.path(`tree/many/${i}`), randomBytes(i * 37));
  for (const name of ["two words", "line\nbreak", "-rf", "日本語"]) writeFileSync(box.path(`tree/${name}`), name);
  writeFileSync(Buffer.from([...Buffer.from(box.path("tree/")), 0xff, 0xfe]), "not UTF-8");
  symlinkSync("many/7", box.path("tree/link"));
  symlinkSync("/no/where", box.path("tree/dangling"));
  await box.sh(`cd tree && cp ../big . && mkdir empty sealed && touch sealed/open tool
    chmod 666 sealed/open && chmod 751 tool && chmod 1777 empty && chmod 555 sealed`);

  await box.sh(
    "catena cp -r tree catena:/tree && catena cp -r catena:/tree catena:/twin && catena cp -r catena:/twin back",
  );
  const listing = (dir: string) => box.sh(`cd ${dir} && find . -printf '%p %y %m %l\\n' | sort`);
  expect(await listing("back")).toBe(await listing("tree"));
  await box.sh("diff -r --no-dereference tree back && chmod -R u+w tree back");

  await box.sh("echo new >tree/tool && ln -sfn big tree/link && catena cp -r tree/. catena:/twin");
  await box.sh("catena cp -r catena:/twin/. back && diff -r --no-dereference tree back && chmod -R u+w back");
});

test("cp takes pipes at both ends, and writes through a link that it is given", async () => {
  await box.sh("cat big | catena cp /dev/stdin catena:/piped && catena cp catena:/piped /dev/stdout | cmp - big");
  await box.sh("echo old >real && ln -s real alias && catena cp catena:/piped alias && test -L alias && cmp real big");
});

test("cp never writes through a link inside the destination", async () => {
  await box.sh(`mkdir -p bait/sub outside trap && echo new | tee bait/file >bait/sub/file && echo old >outside/file
    ln -s ../outside trap/sub && ln -s ../outside/file trap/file && catena cp -r bait catena:/`);
  await refuses("cp -r catena:/bait/. trap", /sub.*exists/);
  expect(await box.sh("cat outside/file trap/file")).toBe("old\nnew\n");
});

test("a file copied onto itself is unharmed, even by way of a mount", async (t) => {
  await box.sh(
    "catena cp big catena:/self && catena cp catena:/self catena:/self && catena cat catena:/self | cmp - big",
  );
  needsFuse(t);
  await box.mount();
  await box.sh("catena cp mnt/self catena:/self && catena umount mnt && catena cat catena:/self | cmp - big");
});

test("an interrupted cp leaves the old file and no other", async () => {
  await box.sh("catena mkdir catena:/run && catena cp note catena:/run/model && mkfifo slow");
  const feeder = box.start("bash", ["-c", "exec 3>slow; while echo more >&3; do sleep 0.05; done"]);
  const copy = box.start(process.execPath, [COMMAND, "cp", "slow", "catena:/run/model"]);
  await until("the draft is there", async () => (await box.catena("ls", "-a", "catena:/run")) !== "model\n");
  copy.child.kill("SIGINT");
  expectRefusal(await copy.ended, /interrupted/);
  await feeder.ended;
  expect(await box.sh("catena ls -a catena:/run && catena cat catena:/run/model")).toBe("model\nhello\n");
});

test("a mistake gets one line, and the other paths are still done", async () => {
  await box.sh(
    "catena mkdir -p catena:/m/dir && catena cp note catena:/m/ && mkdir -p odd && cp note odd && mkfifo odd/pipe",
  );
  await refuses("cat catena:/m/dir", /directory/);
  await refuses("rm catena:/m", /directory/);
  await refuses("rm -r catena:/", /root/);
  await refuses("mkdir catena:/m/dir", /exists/);
  await refuses("cp catena:/m/note", /destination is missing/);
  await refuses("cp nothing catena:/m", /nothing: no such file/);
  await refuses("cp odd catena:/m", /-r/);
  await refuses("cp note big catena:/m/note", /not a directory/);
  await refuses("cp note odd/note catena:/m/dir", /two sources are named note/);
  await refuses("cp note catena:/m/missing/", /does not exist/);
  await refuses("cp -r catena:/m catena:/m/dir/inner", /into itself/);
  await refuses("cp catena:/m/note /dev/full", /no space/);
  await refuses("mv note catena:/m", /catena cp/);
  await refuses("cp -r odd catena:/m", /skipped odd\/pipe/);
  const partly = await box.attempt(["cat", "catena:/m/gone", "catena:/m/odd/note"]);
  expectRefusal(partly, /gone/);
  expect(partly.stdout).toBe("hello\n");
  expect(await box.catena("ls", "-a", "catena:/m", "catena:/m/dir")).toBe("/m:\ndir\nnote\nodd\n/m/dir:\n");
});

test("a reader that leaves early gets no complaint", async () => {
  await box.catena("cp", "big", "catena:/long");
  const outcome = await box.start("bash", ["-c", "catena cat catena:/long | head -c 5 | wc -c"]).ended;
  expect(outcome).toEqual({ code: 0, stdout: "5\n", stderr: "" });
});

test("a terminal gets progress, and names that cannot drive it", async (t) => {
  needsProgram(t, "script");
  const name = "\x1b[2Jwipe\u202e";
  mkdirSync(box.path("hostile"));
  writeFileSync(box.path(`hostile/${name}`), "12345");
  expect(await onTerminal("catena cp -r hostile catena:/")).toMatch(/1 file, 5 B, .*\/s\r\n$/);
  expect(await onTerminal("catena ls catena:/hostile")).toBe("\\x1b[2Jwipe\\xe2\\x80\\xae\r\n");
  expect(await box.catena("ls", "catena:/hostile")).toBe(`${name}\n`);
  expect(await box.attempt(["cp", "-r", "hostile", "catena:/"])).toEqual({ code: 0, stdout: "", stderr: "" });
});

test("every verb's help has examples", async () => {
  const verbs = [...(await box.catena("--help")).matchAll(/^ {2}(?!help|catena)([a-z]+) /gm)].map((match) => match[1]);
  expect(verbs).toEqual(
    "up down rebuild mount umount status chain ls cp cat rm mv mkdir stat du layout quota trash".split(" "),
  );
  for (const verb of verbs) expect(await box.catena(verb, "--help")).toContain(`Examples:\n  catena ${verb}`);
});
