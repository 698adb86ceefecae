import { execFileSync, spawnSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { expect, test } from "vitest";
import { sleep } from "../../src/core/clock.ts";
import { Loop } from "../../src/sys/loop.ts";
import { needs } from "../e2e/harness.ts";

test("now is the time since boot", () => {
  const uptimeMs = () => 1000 * Number.parseFloat(readFileSync("/proc/uptime", "utf8"));
  const [before, now, after] = [uptimeMs(), new Loop().now(), uptimeMs()];
  expect(now).toBeGreaterThanOrEqual(before - 10);
  expect(now).toBeLessThanOrEqual(after + 20);
});

test("now counts the time that the machine slept", (t) => {
  const sleptSeconds = 1_000_000;
  // A time namespace moves the boot clock alone, as a suspend does.
  const asIfSlept = ["--time", "--fork", `--boottime=${sleptSeconds}`];
  needs(t, "time namespaces", spawnSync("unshare", [...asIfSlept, "true"]).status === 0);
  const script = `import { Loop } from "${new URL("../../src/sys/loop.ts", import.meta.url)}"; console.log(String(new Loop().now()))`;
  const node = [process.execPath, "--input-type=module", "--eval", script];
  const before = new Loop().now();
  expect(Number(execFileSync("unshare", [...asIfSlept, ...node]))).toBeGreaterThan(before + 1000 * sleptSeconds);
});

test("timers are never early, and can be cancelled", async () => {
  const loop = new Loop();
  const fired = [];
  loop.after(1, () => fired.push("cancelled")).cancel();
  const distant = loop.after(2 ** 40, () => fired.push("distant"));
  for (let i = 0; i < 50; i++) {
    const due = loop.now() + 1.9;
    await sleep(loop, 1.9);
    expect(loop.now()).toBeGreaterThanOrEqual(due);
  }
  distant.cancel();
  expect(fired).toEqual([]);
});

test("a round runs completions, their promises, deferred actions, then submissions", async () => {
  const loop = new Loop();
  const order = [];
  const settle = async (name: string) => {
    for (let i = 0; i < 50; i++) await null;
    order.push(name);
  };
  loop.defer(() => {
    order.push("deferred");
    loop.defer(() => order.push("deferred again"));
    loop.submit(() => order.push("submitted"));
    void settle("promise of the deferred");
  });
  loop.complete(() => settle("promise of the completion"));
  expect(order).toEqual([]);
  await sleep(loop, 1);
  expect(order).toEqual([
    "promise of the completion",
    "deferred",
    "submitted",
    "promise of the deferred",
    "deferred again",
  ]);
});

test.for(["defer", "complete"])("an endless run of %s lets timers fire", async (method) => {
  const loop = new Loop();
  let fired = false;
  loop.after(1, () => {
    fired = true;
  });
  const giveUp = loop.now() + 4000;
  while (!fired && loop.now() < giveUp) await new Promise((resolve) => loop[method](resolve));
  expect(fired).toBe(true);
});
