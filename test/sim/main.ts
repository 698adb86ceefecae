/** `npm run sim -- --seed N` replays one seed. With `--count` it runs many, side by side, and sums them up. */
import { fork } from "node:child_process";
import { availableParallelism } from "node:os";
import { fileURLToPath } from "node:url";
import { Command, InvalidArgumentError } from "commander";
import { RARE_PATHS } from "./rare-paths.ts";
import { simulate } from "./simulate.ts";

interface Verdict {
  readonly seed: number;
  readonly failure?: string;
  readonly run?: { operations: number; faults: number; digest: string; counts: [string, number][] };
}

/** A seed makes much short-lived garbage, and every core already has a worker. */
const WORKER_FLAGS = ["--min-semi-space-size=32", "--max-semi-space-size=32", "--single-threaded-gc"];
const WORKER_POOL_BYTES = 256 * 1024;

function whole(text: string): number {
  if (!/^\d{1,15}$/.test(text)) throw new InvalidArgumentError("It must be a whole number.");
  return Number(text);
}

async function judge(seed: number, log?: (line: string) => void): Promise<Verdict> {
  try {
    const run = await simulate(seed, log);
    return { seed, run: { ...run, counts: [...run.counts] } };
  } catch (error) {
    const { message, stack, cause } = error as Error;
    return { seed, failure: cause instanceof Error && log ? `${message}\n${cause.stack}` : log ? stack : message };
  }
}

/** Hands seeds to child processes as each becomes free. */
async function judgeMany(first: number, count: number, jobs: number, hear: (verdict: Verdict) => boolean) {
  let next = first;
  let wanted = true;
  const work = () =>
    new Promise<void>((resolve, reject) => {
      const child = fork(fileURLToPath(import.meta.url), ["--worker"], { execArgv: WORKER_FLAGS });
      const feed = () => (wanted && next < first + count ? child.send(next++) : child.disconnect());
      child.on("message", (verdict: Verdict | "ready") => {
        if (verdict !== "ready") wanted = hear(verdict) && wanted;
        feed();
      });
      child.on("exit", (code) => (code === 0 ? resolve() : reject(new Error(`a worker died before seed ${next}`))));
    });
  await Promise.all(Array.from({ length: Math.min(jobs, count) }, work));
}

async function main(): Promise<void> {
  const options = new Command("npm run sim --")
    .option("--seed <n>", "the first seed", whole, 1)
    .option("--count <n>", "how many seeds", whole, 1)
    .option("--jobs <n>", "how many processes", whole, availableParallelism())
    .option("--max-failures <n>", "stop after this many", whole, 10)
    .option("--log", "print what happens in a single seed")
    .option("--all-paths", "fail unless every rare path was reached")
    .parse()
    .opts();
  const reached = new Map<string, number>(RARE_PATHS.map((path) => [path, 0]));
  const total = { seeds: 0, failed: 0, operations: 0, faults: 0 };
  const hear = ({ seed, failure, run }: Verdict): boolean => {
    total.seeds++;
    if (run === undefined) console.log(`seed ${seed} FAILED ${failure}`);
    else if (options.count === 1) console.log(`seed ${seed} passed, with history ${run.digest}`);
    if (total.seeds % 1000 === 0) console.log(`${total.seeds} seeds so far`);
    total.failed += run === undefined ? 1 : 0;
    total.operations += run?.operations ?? 0;
    total.faults += run?.faults ?? 0;
    for (const [path] of run?.counts ?? []) if (reached.has(path)) reached.set(path, (reached.get(path) ?? 0) + 1);
    return total.failed < options.maxFailures;
  };
  if (options.count === 1) hear(await judge(options.seed, options.log ? console.log : undefined));
  else {
    await judgeMany(options.seed, options.count, options.jobs, hear);
    console.log("Seeds that reached each rare path:");
    for (const [path, seeds] of reached) console.log(`${String(seeds).padStart(7)}  ${path}`);
  }
  const mean = (sum: number) => (sum / Math.max(1, total.seeds - total.failed)).toFixed(1);
  console.log(`${total.seeds} seeds, ${total.failed} failed`);
  console.log(`A seed averaged ${mean(total.operations)} operations and ${mean(total.faults)} faults`);
  const missed = options.allPaths ? RARE_PATHS.filter((path) => reached.get(path) === 0) : [];
  if (missed.length > 0) console.log(`Never reached: ${missed.join(", ")}`);
  process.exitCode = total.failed > 0 || missed.length > 0 ? 1 : 0;
}

if (process.argv[2] === "--worker") {
  Buffer.poolSize = WORKER_POOL_BYTES;
  process.on("message", async (seed: number) => process.send?.(await judge(seed)));
  process.send?.("ready");
} else await main();
