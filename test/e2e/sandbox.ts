/**
 * Real clusters for tests. A test reaches a mount only through child processes with a timeout,
 * so a hung mount fails the test and cannot hang the runner.
 */
import { type ChildProcess, spawn } from "node:child_process";
import * as fs from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";

export const REPOSITORY = fileURLToPath(new URL("../..", import.meta.url));
export const COMMAND = join(REPOSITORY, "bin/catena.js");
const TIMEOUT_MS = 60_000;

export type Environment = Record<string, string | undefined>;

export interface RunOptions {
  timeoutMs?: number;
  env?: Environment;
  cwd?: string;
}

export interface Outcome {
  /** Null if a signal ended it. */
  code: number | null;
  stdout: string;
  stderr: string;
}

export interface Running {
  child: ChildProcess;
  /** What it has printed so far. */
  output: Outcome;
  /** Rejects if it runs out of time. */
  ended: Promise<Outcome>;
}

export async function until(claim: string, holds: () => unknown, timeoutMs = TIMEOUT_MS) {
  const deadline = performance.now() + timeoutMs;
  while (!(await holds())) {
    if (performance.now() > deadline) throw new Error(`timed out waiting until ${claim}`);
    await sleep(50);
  }
}

function succeeded(what: string, { code, stdout, stderr }: Outcome) {
  if (code !== 0) throw new Error(`${what} exited with ${code}:\n${stderr}${stdout.slice(-2000)}`);
  return stdout;
}

/** A temporary directory, and every process and mount in it. Commands run in `root` and find the cluster in `dir`. */
export class Sandbox {
  readonly root = fs.realpathSync(fs.mkdtempSync(join(tmpdir(), "catena-test-")));
  /** Where a bare `catena up` puts its cluster. */
  readonly dir = this.path("data/catena");
  readonly clusterFile = join(this.dir, "cluster.toml");
  readonly env: Environment;
  /** A command line that every program is started through. */
  wrapper: string[] = [];

  /** The caller must `close` it. Inside a test, use `sandbox`. */
  constructor(env: Environment = {}) {
    this.env = {
      ...process.env,
      CATENA_CLUSTER: undefined,
      CATENA_TEST_SANDBOX: this.root,
      XDG_DATA_HOME: this.path("data"),
      XDG_STATE_HOME: this.path("state"),
      PATH: `${this.path("bin")}:${process.env.PATH}`,
      ...env,
    };
    fs.mkdirSync(this.path("bin"));
    fs.symlinkSync(COMMAND, this.path("bin/catena"));
  }

  path(name: string) {
    return join(this.root, name);
  }

  start(program: string, args: string[], { timeoutMs = TIMEOUT_MS, env, cwd = this.root }: RunOptions = {}): Running {
    const [first, ...rest] = [...this.wrapper, program, ...args];
    const child = spawn(first, rest, { cwd, env: { ...this.env, ...env }, stdio: ["ignore", "pipe", "pipe"] });
    const output: Outcome = { code: null, stdout: "", stderr: "" };
    for (const name of ["stdout", "stderr"] as const) {
      child[name].setEncoding("utf8").on("data", (text) => {
        output[name] += text;
      });
    }
    const ended = new Promise<Outcome>((resolve, reject) => {
      const timer = setTimeout(() => {
        child.kill("SIGKILL");
        reject(new Error(`${program} ${args.join(" ")} took over ${timeoutMs} ms:\n${output.stderr}`));
      }, timeoutMs);
      child.on("error", reject).on("close", (code) => {
        clearTimeout(timer);
        resolve({ ...output, code });
      });
    });
    return { child, output, ended };
  }

  /** Runs the command, whatever its exit code. */
  attempt(args: string[], options?: RunOptions) {
    return this.start(process.execPath, [COMMAND, ...args], options).ended;
  }

  /** Runs the command, which must succeed, and returns what it printed. */
  async catena(...args: string[]) {
    return succeeded(`catena ${args.join(" ")}`, await this.attempt(args));
  }

  /** Runs a bash script that must succeed, with `catena` on its PATH, and returns what it printed. */
  async sh(script: string, options?: RunOptions) {
    return succeeded(script, await this.start("bash", ["-euo", "pipefail", "-c", script], options).ended);
  }

  up(...flags: string[]) {
    return this.catena("up", "--detach", ...flags);
  }

  /** Returns the mount point's full path. */
  async mount(name = "mnt") {
    fs.mkdirSync(this.path(name), { recursive: true });
    await this.catena("mount", name, "--detach");
    return this.path(name);
  }

  async status() {
    return JSON.parse(await this.catena("status", "--json"));
  }

  healthy(timeoutMs?: number) {
    return until("the cluster is healthy", async () => (await this.status()).healthy, timeoutMs);
  }

  async node(id: string) {
    return (await this.status()).nodes.find((node) => node.id === id);
  }

  /** The live processes that this sandbox started, however indirectly. */
  pids() {
    const mark = `CATENA_TEST_SANDBOX=${this.root}`;
    const isOurs = (pid: number) => {
      try {
        return fs.readFileSync(`/proc/${pid}/environ`, "latin1").split("\0").includes(mark);
      } catch {
        return false;
      }
    };
    return fs.readdirSync("/proc").map(Number).filter(Number.isInteger).filter(isOurs);
  }

  mounts() {
    return fs
      .readFileSync("/proc/self/mounts", "utf8")
      .split("\n")
      .map((line) => (line.split(" ")[1] ?? "").replace(/\\(\d{3})/g, (_, n) => String.fromCharCode(parseInt(n, 8))))
      .filter((path) => path.startsWith(`${this.root}/`));
  }

  /** Sends SIGKILL to all at once, and waits until they have let go of their files. */
  async kill(pids = this.pids()) {
    for (const pid of pids) {
      try {
        process.kill(pid, "SIGKILL");
      } catch {
        // It ended by itself.
      }
    }
    await until("the killed processes are gone", () => !pids.some(isAlive));
  }

  async close() {
    this.wrapper = [];
    await this.kill();
    for (const path of this.mounts().reverse()) {
      const [program, ...flags] = process.getuid?.() === 0 ? ["umount", "-lc"] : ["fusermount3", "-uz"];
      succeeded(`unmounting ${path}`, await this.start(program, [...flags, path]).ended);
    }
    await fs.promises.rm(this.root, { recursive: true, force: true });
  }
}

/** A zombie whose other threads have all ended holds nothing. */
export function isAlive(pid: number) {
  try {
    const status = fs.readFileSync(`/proc/${pid}/status`, "latin1");
    return !(/^State:\tZ/m.test(status) && /^Threads:\t1$/m.test(status));
  } catch {
    return false;
  }
}

/** How often the process with this metrics URL has counted an event. */
export async function countAt(metrics: string, event: string) {
  const text = await (await fetch(metrics)).text();
  return Number(new RegExp(`^catena_${event}_total (.+)$`, "m").exec(text)?.[1] ?? 0);
}
