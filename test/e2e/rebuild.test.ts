import { randomBytes } from "node:crypto";
import * as fs from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { COMMAND, expectRefusal, REPOSITORY, type Sandbox, sandbox, until, untilPrinted } from "./harness.ts";

const lose = (box: Sandbox, ...names: string[]) => {
  for (const name of names) fs.rmSync(join(box.dir, name), { recursive: true });
};

async function clusterWithNote(...flags: string[]) {
  const box = sandbox();
  fs.writeFileSync(box.path("note"), randomBytes(3_000_000));
  await box.up(...flags);
  await box.catena("cp", "note", "catena:/note");
  return box;
}

async function expectWorking(box: Sandbox) {
  await box.up();
  await box.sh(
    "catena cat catena:/note | cmp - note; catena cp note catena:/note; catena cat catena:/note | cmp - note",
  );
}

/** Runs a script with `files` connected. File i holds its number, over and over. */
function library(box: Sandbox, script: string) {
  const prelude = `
    const files = await (await import(${JSON.stringify(join(REPOSITORY, "dist/index.js"))})).connect();
    const content = (i) => Buffer.alloc(1000 + ((i * 7919) % 300_000), String(i));`;
  return box.start(process.execPath, ["--input-type=module", "-e", prelude + script]);
}

test("after SIGKILL under load and the loss of both stores, all up to the printed time is back", async () => {
  const box = sandbox();
  await box.up("--metas", "2");
  const load = library(
    box,
    `let next = 0;
    await Promise.all([0, 1, 2, 3].map(async () => {
      for (;;) {
        const i = next++;
        await files.writeFile("/draft-" + i, content(i));
        await files.rename("/draft-" + i, "/" + i);
        if (i % 5 === 0) await files.rm("/" + i);
        console.log(i, Date.now());
      }
    }));`,
  );
  await untilPrinted(load, "\n801 ");
  const killedAt = Date.now();
  await box.kill();
  lose(box, "meta", "manager");
  expectRefusal(await box.attempt(["up", "--detach"]), /missing.*catena rebuild/);

  const recoveredTo = Date.parse(/up to (\S+Z)/.exec(await box.catena("rebuild"))[1]);
  expect(box.pids()).toEqual([]);
  expect(killedAt - recoveredTo).toBeLessThan(2000);
  await box.up();
  const { stdout, stderr } = await library(
    box,
    `for await (const { name } of files.readdir("/")) {
      const data = await files.readFile("/" + name);
      const whole = data.equals(content(Number(name.replace("draft-", ""))));
      if (!whole && !(name.startsWith("draft-") && data.length === 0)) console.error(name, "is wrong");
      console.log(name);
    }
    await files.close();`,
  ).ended;
  expect(stderr).toBe("");
  const names = new Set(stdout.split("\n"));
  const done = (await load.ended).stdout
    .trim()
    .split("\n")
    .map((line) => line.split(" ").map(Number))
    .filter(([, at]) => at < recoveredTo);
  expect(done.length).toBeGreaterThan(0);
  expect(done.filter(([i]) => names.has(String(i)) === (i % 5 === 0))).toEqual([]);
});

test("a store that is there is left alone, and either one is rebuilt without the other", async () => {
  const box = await clusterWithNote();
  expectRefusal(await box.attempt(["rebuild"]), /nothing was done/);
  expect((await box.status()).healthy).toBe(true);

  // From under the running cluster, and with remains.
  const secret = fs.readFileSync(box.clusterFile, "utf8");
  lose(box, "manager/data.mdb");
  expect(await box.catena("rebuild")).toMatch(/Stopped.*Moved .*set-aside.*30 chains, from 3 disks/s);
  expect(fs.readFileSync(box.clusterFile, "utf8")).toBe(secret);
  await expectWorking(box);

  await box.catena("mkdir", "catena:/last");
  expect(await box.attempt(["down"])).toMatchObject({ code: 0, stderr: "" });
  await box.sh(`rm ${box.dir}/meta/*`);
  expectRefusal(await box.attempt(["up", "--detach"]), /catena rebuild/);

  const interrupted = box.start(process.execPath, [COMMAND, "rebuild"]);
  while (interrupted.child.exitCode === null && !fs.existsSync(join(box.dir, "meta/rebuilding/log.0"))) {
    await new Promise((resolve) => setTimeout(resolve, 1));
  }
  await box.kill([interrupted.child.pid]);
  expectRefusal(await box.attempt(["up", "--detach"]), /incomplete.*catena rebuild/);
  await box.catena("rebuild");
  expect(fs.readFileSync(box.clusterFile, "utf8")).not.toBe(secret);
  await expectWorking(box);
  expect(await box.catena("ls")).toBe("last\nnote\n");
});

test("a store that is put back after a rebuild gave up is used, and the next rebuild leaves it alone", async () => {
  const box = await clusterWithNote();
  await box.catena("down");
  await box.sh(`cd ${box.dir}; mkdir ../kept; mv meta/* storage-* ../kept`);
  expectRefusal(await box.attempt(["rebuild"]), /bring back any disk/);
  await box.sh(`cd ${box.dir}; rm -r storage-*; mv ../kept/storage-* .; mv ../kept/* meta`);
  expectRefusal(await box.attempt(["rebuild"]), /nothing was done/);
  await expectWorking(box);
});

test("the disks alone are enough, even moved and with one gone, and too few are refused", async () => {
  const box = await clusterWithNote("--managers", "2", "--disk", "one:200M", "--disk", "two", "--disk", "three");
  await box.catena("down");
  const plan = fs.readFileSync(join(box.dir, "plan.json"), "utf8");
  lose(box, ".");
  await box.sh("mv two moved; mv three away; mkdir other; touch other/file");
  expectRefusal(await box.attempt(["rebuild"]), /has no cluster.*--disk/);
  expectRefusal(await box.attempt(["rebuild", "--disk", "other"]), /other is not a Catena disk/);
  expectRefusal(await box.attempt(["rebuild", "--dir", "other", "--disk", "one"]), /not a cluster, and is not empty/);
  expectRefusal(await box.attempt(["rebuild", "--disk", "one"]), /may lack writes.*storage-2.*--yes/);

  await box.catena("rebuild", "--disk", "moved", "--disk", "one");
  expect(fs.readFileSync(join(box.dir, "plan.json"), "utf8")).toBe(plan.replace('/two"', '/moved"'));
  await expectWorking(box);
  await box.healthy();
});

test("status and down say when the second copy lags", async () => {
  const box = await clusterWithNote("--nodes", "2");
  await box.kill([(await box.node("storage-1")).pid]);
  await box.catena("mv", "catena:/note", "catena:/renamed");
  await until("status says so", async () => /second copy is falling behind/.test(await box.catena("status")));
  expect((await box.attempt(["down"])).stderr).toMatch(/latest changes are in .*meta alone/);
  expect((await box.attempt(["down"])).stderr).toMatch(/meta alone/);
});

test("with consent, chains whose last serving disk is gone go on from their heirs", async () => {
  const box = await clusterWithNote("--nodes", "2");
  await until("all is shipped", async () => Date.now() - fs.statSync(join(box.dir, "meta/head")).mtimeMs > 1500);
  await box.kill([(await box.node("storage-1")).pid]);
  await until("the chains have dropped it", async () =>
    (await box.status()).chains.every(({ targets }) => targets[1].state === "offline"),
  );
  await box.kill();
  lose(box, "meta", "storage-2");
  const verb = JSON.stringify(join(REPOSITORY, "dist/cli/verbs/rebuild.js"));
  const outcome = await box.start(process.execPath, ["-e", `import(${verb}).then(({ run }) => run({ yes: true }))`])
    .ended;
  expect(outcome.code, outcome.stderr).toBe(0);
  await expectWorking(box);
});
