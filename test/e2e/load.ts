import { join } from "node:path";
import { type Running, type Sandbox, until } from "./sandbox.ts";

const PROGRAM = join(import.meta.dirname, "load-program.ts");
const LANES = ["publish", "overwrite"];
/** The first may have been all but over. */
const PROOF_ROUNDS = 3;

/** The verifying load of load-program.ts, on two mounts of its own. */
export class Load {
  readonly #running: Running;

  private constructor(running: Running) {
    this.#running = running;
  }

  static async start(box: Sandbox, timeoutMs: number) {
    const mounts = await Promise.all([box.mount("a"), box.mount("b")]);
    const load = new Load(box.start(process.execPath, [PROGRAM, ...mounts], { timeoutMs }));
    await load.progress();
    return load;
  }

  /** The rounds so far. Throws if the load has met an error. */
  rounds() {
    const { child, output } = this.#running;
    if (child.stderr.closed && child.exitCode !== 0) throw new Error(`the load failed:\n${output.stderr}`);
    return Array.from(output.stdout.matchAll(/^(\w+) (\d+)\n/gm), ([, lane, ms]) => ({ lane, ms: Number(ms) }));
  }

  /** Whether every lane has begun and ended a round since there were `mark` rounds. */
  hasMovedSince(mark: number) {
    const rounds = this.rounds().slice(mark);
    return LANES.every((name) => rounds.filter(({ lane }) => lane === name).length >= PROOF_ROUNDS);
  }

  progress() {
    const mark = this.rounds().length;
    return until("the load moves on", () => this.hasMovedSince(mark));
  }

  longestStallMs(mark = 0) {
    return this.rounds()
      .slice(mark)
      .reduce((longest, { ms }) => Math.max(longest, ms), 0);
  }

  /** Resolves if the last check of every file passes. */
  async stop() {
    this.#running.child.kill("SIGTERM");
    const { code, stderr } = await this.#running.ended;
    if (code !== 0) throw new Error(`the load failed:\n${stderr}`);
  }
}
