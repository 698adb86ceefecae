/** The built package, in programs of its own, against real processes. */
import * as fs from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { REPOSITORY, sandbox } from "../e2e/harness.ts";

/** Far below the patience of a connected client, and far above what a loaded machine needs. */
const SOON_MS = 30_000;
const TRY_TO_CONNECT = `import { connect } from "catenafs";
  await connect({ cluster: process.argv[2] }).catch((error) => console.log(error.code, error.message));`;
/** More than the client holds dirty, or reads at a time. */
const COPY_A_LARGE_FILE = `import { randomBytes } from "node:crypto";
  import { connect } from "catenafs";
  const cluster = await connect();
  const data = randomBytes(80_000_001);
  await cluster.writeFile("/large", data);
  console.log(data.equals(await cluster.readFile("/large")));
  await cluster.close();`;

/** The program must end by itself. */
async function run(box, program, ...args) {
  fs.writeFileSync(box.path("program.mjs"), program);
  const { code, stdout, stderr } = await box.start(process.execPath, ["program.mjs", ...args], { timeoutMs: SOON_MS })
    .ended;
  expect({ code, stderr }).toEqual({ code: 0, stderr: "" });
  return stdout;
}

test("the manual's example and a large copy work, and a wrong secret or a stopped cluster is named soon", async () => {
  const box = sandbox();
  fs.mkdirSync(box.path("node_modules"));
  fs.symlinkSync(REPOSITORY, box.path("node_modules/catenafs"));
  expect(await run(box, TRY_TO_CONNECT)).toMatch(/^NotFound no cluster: .* run "catena up"/);
  await box.up();

  const [, example] = /```js\n(.*?)```/s.exec(fs.readFileSync(join(REPOSITORY, "docs/library.md"), "utf8"));
  const promised = Array.from(example.matchAll(/console\.log.*\/\/ (.*\n)/g), ([, line]) => line);
  expect(promised).not.toEqual([]);
  expect(await run(box, example)).toBe(promised.join(""));
  expect(await run(box, COPY_A_LARGE_FILE)).toBe("true\n");

  const wrong = fs.readFileSync(box.clusterFile, "utf8").replace(/secret = ".*"/, `secret = "${"ab".repeat(32)}"`);
  fs.writeFileSync(box.path("wrong.toml"), wrong);
  expect(await run(box, TRY_TO_CONNECT, "wrong.toml")).toMatch(/^Unauthorized .*secret/);

  await box.catena("down");
  expect(await run(box, TRY_TO_CONNECT)).toMatch(/^Unavailable no manager answers .* "catena up"/);
}, 180_000);
