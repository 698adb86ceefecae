import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readdirSync, readFileSync, readlinkSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { describe, onTestFinished } from "vitest";
import type { Stream } from "../../src/sys/network.ts";
import { createHost, type DriverName, type SystemHost } from "../../src/sys/system.ts";
import { Ring } from "../../src/sys/uring.ts";

function uringAllowed() {
  const ring = Ring.open();
  if (ring instanceof Ring) ring.close();
  return ring instanceof Ring;
}

export function describeDrivers(title: string, suite: (driver: DriverName) => void) {
  describe(`${title}, plain`, () => suite("plain"));
  if (process.env.CI === "true" || uringAllowed()) describe(`${title}, uring`, () => suite("uring"));
  else describe.skip(`${title}, uring (this machine forbids io_uring)`, () => suite("uring"));
}

export function testHost(driver?: DriverName) {
  const host = createHost({ driver });
  onTestFinished(() => host.close());
  return host;
}

export function scratchDirectory() {
  const path = mkdtempSync(join(tmpdir(), "catena-sys-"));
  onTestFinished(() => rmSync(path, { recursive: true, force: true }));
  return path;
}

/** Bytes that differ from those at any nearby offset. */
export function pattern(length: number) {
  const words = Uint32Array.from({ length: Math.ceil(length / 4) }, (_, i) => Math.imul(i + 1, 0x9e3779b1));
  return Buffer.from(words.buffer, 0, length);
}

export async function connectedPair(host: SystemHost, address = "127.0.0.1:0") {
  let accept: (stream: Stream) => void;
  const accepted = new Promise<Stream>((resolve) => {
    accept = resolve;
  });
  const listener = await host.network.listen(address, (stream) => accept(stream));
  const pair = await Promise.all([host.network.connect(listener.address, 10_000), accepted]);
  listener.close();
  return pair;
}

export const send = (stream: Stream, parts: Uint8Array[]) => new Promise<boolean>((done) => stream.send(parts, done));
export const receive = (stream: Stream, into: Uint8Array[]) =>
  new Promise<number>((done) => stream.receive(into, done));

export async function receiveAll(stream: Stream, length: number) {
  const bytes = Buffer.alloc(length);
  let at = 0;
  while (at < length) {
    const count = await receive(stream, [bytes.subarray(at)]);
    if (count === 0) break;
    at += count;
  }
  return bytes.subarray(0, at);
}

/** This process's descriptors whose target matches. */
export function descriptors(target: RegExp) {
  return readdirSync("/proc/self/fd").filter((fd) => {
    try {
      return target.test(readlinkSync(`/proc/self/fd/${fd}`));
    } catch {
      return false; // The descriptor of the listing itself.
    }
  });
}

export function isCloseOnExec(fd: string | number) {
  const [, flags] = /flags:\s+(\d+)/.exec(readFileSync(`/proc/self/fdinfo/${fd}`, "utf8"));
  return (Number.parseInt(flags, 8) & 0o2000000) !== 0;
}

/** Runs `body` in a process of its own, with `host` in scope. */
export function startScript(driver: string, body: string, { prelude = "", ulimit = "-c 0" } = {}) {
  const source = (name: string) => JSON.stringify(new URL(`../../src/sys/${name}`, import.meta.url).href);
  const script = `import { createHost } from ${source("system.ts")}; import * as libc from ${source("libc.ts")};
    ${prelude}; const host = createHost(); ${body}`;
  const node = [process.execPath, "--input-type=module", "--eval", script];
  const child = spawn("sh", ["-c", `ulimit ${ulimit}; exec "$@"`, "sh", ...node], {
    env: { ...process.env, CATENA_DRIVER: driver },
  });
  onTestFinished(() => {
    child.kill("SIGKILL");
  });
  const output = { stdout: "", stderr: "" };
  for (const name of ["stdout", "stderr"]) {
    child[name].on("data", (text) => {
      output[name] += text;
    });
  }
  return { child, output, ended: once(child, "close").then(([code]) => ({ code, ...output })) };
}
