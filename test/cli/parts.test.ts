import { closeSync, openSync, readdirSync, readFileSync, statSync } from "node:fs";
import { InvalidArgumentError } from "commander";
import * as fc from "fast-check";
import { expect, test } from "vitest";
import { MAX_LOG_SIZE, openLog } from "../../src/cli/log-file.ts";
import { withRole } from "../../src/cli/plan.ts";
import { choosePorts } from "../../src/cli/ports.ts";
import { makePlan } from "../../src/cli/shape.ts";
import { quoted } from "../../src/cli/terminal.ts";
import { addDisk, byteLimit, formatDuration, inodeLimit, MIN_DISK_SIZE, parseDuration } from "../../src/cli/values.ts";
import { sandbox } from "../e2e/harness.ts";

const GiB = 2 ** 30;

test("a disk is a path and perhaps a size", () => {
  expect(addDisk("/data")).toEqual([{ path: "/data" }]);
  expect(addDisk("/by-path/pci-0:1/data")).toEqual([{ path: "/by-path/pci-0:1/data" }]);
  for (const size of ["1.5G", "1536m", "1.5GiB", "1.5GB", "1610612736"]) {
    expect(addDisk(`a:b:${size}`)).toEqual([{ path: "a:b", capacity: 1.5 * GiB }]);
  }
});

test("any text is a usable disk or is refused", async () => {
  const text = fc.string({ unit: fc.constantFrom(..."/:.a019GKPiB-e \n"), maxLength: 12 });
  const holds = (flag: string) => {
    try {
      const [{ path, capacity = MIN_DISK_SIZE }] = addDisk(flag);
      return path !== "" && flag.startsWith(path) && Number.isSafeInteger(capacity) && capacity >= MIN_DISK_SIZE;
    } catch (error) {
      return error instanceof InvalidArgumentError;
    }
  };
  await fc.assert(fc.property(text, holds), { seed: 1, numRuns: 5000 });
});

test("nodes split the disks if there are too few", async () => {
  const box = sandbox();
  const disk = [{ path: box.path("a"), capacity: 2 * GiB }, { path: box.path("b") }];
  expect(withRole(await makePlan(box.dir, { disk }), "storage").map((node) => node.disks)).toEqual([
    [{ path: box.path("a/storage-1"), capacity: GiB }],
    [{ path: box.path("b/storage-2") }],
    [{ path: box.path("a/storage-3"), capacity: GiB }],
  ]);
});

test("ports are distinct, and outside the ephemeral range", async () => {
  const [low, high] = readFileSync("/proc/sys/net/ipv4/ip_local_port_range", "utf8").split("\t").map(Number);
  const ports = await choosePorts("127.0.0.1", 40);
  expect(new Set(ports.filter((port) => port < low || port > high)).size).toBe(40);
});

test("a log stays bounded and keeps its latest lines", () => {
  const box = sandbox();
  const fd = openSync(box.path("x.log"), "a");
  const log = openLog(fd, box.path("x.log"));
  for (let line = 0; line < 1400; line++) log.info({ line }, "x".repeat(10_000));
  closeSync(fd);
  expect(readdirSync(box.root).filter((name) => name.startsWith("x"))).toEqual(["x.log", "x.log.1"]);
  expect(statSync(box.path("x.log.1")).size).toBeLessThan(MAX_LOG_SIZE + 11_000);
  const text = readFileSync(box.path("x.log.1"), "utf8") + readFileSync(box.path("x.log"), "utf8");
  const lines = text.trim().split("\n");
  expect(lines.map((line) => JSON.parse(line).line)).toEqual(lines.map((_, i) => 1400 - lines.length + i));
});

test("a quoted path survives the shell", async () => {
  const path = "/it's $HOME/`a b`";
  expect(await sandbox().sh(`printf %s ${quoted(path)}`)).toBe(path);
});

test("times and limits are read as people write them", () => {
  const times = ["0", "90s", "1.5h", "1d12h", "2 weeks", "7", "", "1M", "-1h", "h"];
  expect(
    times
      .map(parseDuration)
      .map((ms) => (ms === undefined ? "?" : formatDuration(ms)))
      .join(" "),
  ).toBe("0 90s 90m 36h 14d ? ? ? ? ?");
  expect([byteLimit("10G"), byteLimit("none"), inodeLimit("1.5M"), inodeLimit("0")]).toEqual([
    10 * GiB,
    "none",
    1.5e6,
    0,
  ]);
  for (const text of ["1.5", "10GB", "-1", ""]) expect(() => inodeLimit(text)).toThrow(InvalidArgumentError);
});
