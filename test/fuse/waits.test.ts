/** What becomes of requests that the cluster leaves waiting. */
import { spawn } from "node:child_process";
import { readFileSync } from "node:fs";
import { setImmediate as turn } from "node:timers/promises";
import { expect, onTestFinished, test } from "vitest";
import { Fault } from "../../src/core/errors.ts";
import { Changes } from "../../src/fuse/changes.ts";
import { FailedReads } from "../../src/fuse/failed-reads.ts";
import { Stalls } from "../../src/fuse/stalls.ts";
import { until } from "../e2e/harness.ts";

test("a program that is only stopped is not let out of its write", async () => {
  const program = spawn("sleep", ["60"]);
  onTestFinished(() => void program.kill("SIGKILL"));
  program.kill("SIGSTOP");
  await until("it has stopped", () => /\) T /.test(readFileSync(`/proc/${program.pid}/stat`, "latin1")));

  const [sweeps, letOut] = [[], []];
  const stalls = new Stalls({ after: (_, sweep) => sweeps.push(sweep) }, (request) => letOut.push(request));
  stalls.begin({ op: "write", header: { unique: 2, thread: program.pid } });
  for (let i = 0; i < 10; i++) await sweeps[i]();
  expect(letOut).toEqual([]);
});

test("a change waits for those that were abandoned, and is dropped if it is abandoned meanwhile", async () => {
  const [awaited, begun, fail] = [new Set(), [], {}];
  const changes = new Changes((name) => awaited.has(name));
  const make = (name) => {
    awaited.add(name);
    const change = () => {
      begun.push(name);
      return new Promise((_, reject) => Object.assign(fail, { [name]: reject }));
    };
    changes.make(name, change).catch(() => {});
  };
  make("unlink");
  make("beside");
  awaited.delete("unlink");
  make("killed");
  make("create");
  awaited.delete("killed");
  await turn();
  expect(begun).toEqual(["unlink", "beside"]);
  fail.unlink(new Fault("Unavailable", "too late"));
  await turn();
  expect(begun).toEqual(["unlink", "beside", "create"]);
});

test("only the kernel's second try shares a read's failure", () => {
  let now = 0;
  const reads = new FailedReads({ now: () => now });
  const fail = () => reads.note({ handle: 1, offset: 8192, size: 8192 }, new Fault("Unavailable", "gone"));
  const page = (handle, offset) => () => reads.check({ handle, offset, size: 4096 });
  fail();
  for (const other of [page(2, 8192), page(1, 4096), page(1, 16384)]) expect(other).not.toThrow();
  expect(page(1, 12288)).toThrow("gone");
  expect(page(1, 12288)).not.toThrow();
  fail();
  now += 10_000;
  expect(page(1, 8192)).not.toThrow();
});
