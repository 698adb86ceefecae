/** `npm run faults`: measures, on a cluster of its own, what faults cost. The figures need a quiet machine. */
import { randomBytes } from "node:crypto";
import { writeFileSync } from "node:fs";
import { availableParallelism } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";
import { Command, InvalidArgumentError, Option } from "commander";
import { Load } from "./load.ts";
import { countAt, Sandbox, until } from "./sandbox.ts";

const MiB = 2 ** 20;
const LONG_MS = 3_600_000;
/** A fault lasts until the load moves on, within these bounds. */
const SHORTEST_FAULT_MS = 3000;
const LONGEST_FAULT_MS = 15_000;

function whole(text: string) {
  if (!/^[1-9]\d{0,5}$/.test(text)) throw new InvalidArgumentError("It must be a whole number above 0.");
  return Number(text);
}

const seconds = (ms: number) => `${(ms / 1000).toFixed(2)} s`;
const speed = (mebibytes: number, ms: number) => `${Math.round((1000 * mebibytes) / ms)} MiB/s`;

async function stalls(box: Sandbox) {
  const load = await Load.start(box, LONG_MS);
  await sleep(SHORTEST_FAULT_MS);
  console.log(`Longest stall with no fault: ${seconds(load.longestStallMs())}`);
  const services = (await box.status()).nodes.filter(({ role }) => role === "storage" || role === "meta");
  for (const signal of ["SIGKILL", "SIGSTOP"]) {
    for (const victim of [...services.map(({ id }) => id).sort(), "the primary manager"]) {
      const { nodes, primary } = await box.status();
      const { pid } = nodes.find(({ id }) => id === victim) ?? nodes.find(({ id }) => id === primary);
      const [mark, began] = [load.rounds().length, performance.now()];
      process.kill(pid, signal);
      await sleep(SHORTEST_FAULT_MS);
      const later = load.rounds().length;
      const isOver = () => load.hasMovedSince(later) || performance.now() - began > LONGEST_FAULT_MS;
      await until("the fault has lasted long enough", isOver);
      const note = load.hasMovedSince(later) ? "" : " (the load waited for the fault to end)";
      if (signal === "SIGSTOP") process.kill(pid, "SIGCONT");
      else await box.up();
      await box.healthy();
      await load.progress();
      console.log(`Longest stall after ${signal} of ${victim}: ${seconds(load.longestStallMs(mark))}${note}`);
    }
  }
  await load.stop();
}

async function busy(box: Sandbox, durationMs: number) {
  const versions = async () => (await box.status()).chains.map(({ version }) => version);
  const load = await Load.start(box, LONG_MS + durationMs);
  const before = await versions();
  const spin = `for (const end = Date.now() + ${durationMs}; Date.now() < end; );`;
  const spinners = Array.from({ length: availableParallelism() }, () =>
    box.start(process.execPath, ["-e", spin], { timeoutMs: 2 * durationMs + 60_000 }),
  );
  await Promise.all(spinners.map(({ ended }) => ended));
  const changed = (await versions()).filter((version, i) => version !== before[i]).length;
  await load.stop();
  console.log(
    `With ${spinners.length} cores saturated for ${seconds(durationMs)}: ${changed} of ${before.length} chains changed`,
    `version; ${load.rounds().length} rounds of load; longest stall ${seconds(load.longestStallMs())}`,
  );
}

async function catchUp(box: Sandbox, mebibytes: number) {
  await box.mount();
  writeFileSync(box.path("block"), randomBytes(MiB));
  const writer = `const fs = require("node:fs"), block = fs.readFileSync("block"), began = performance.now();
    const fd = fs.openSync(process.argv[1], "w");
    for (let i = 0; i < ${mebibytes}; i++) fs.writeFileSync(fd, block);
    fs.fsyncSync(fd);
    console.log(performance.now() - began);`;
  const write = async (name: string) =>
    Number(await box.sh(`"${process.execPath}" -e '${writer}' mnt/${name}`, { timeoutMs: LONG_MS }));

  const writeMs = await write("held");
  console.log(`Sequential write of ${mebibytes} MiB to three replicas: ${speed(mebibytes, writeMs)}`);
  const { pid, metrics } = await box.node("storage-3");
  await box.kill([pid]);
  await write("missed");

  const began = performance.now();
  const [copyMs] = await Promise.all([watchCopy(metrics, mebibytes * MiB), box.up()]);
  await box.healthy(LONG_MS);
  const wholeMs = performance.now() - began;
  const copied = await countAt(metrics, "resync_copied_bytes");
  console.log(
    `Catching up on ${mebibytes} MiB: ${speed(mebibytes, copyMs)} from the first resync to the last byte,`,
    `${speed(mebibytes, wholeMs)} from "catena up" to healthy (${seconds(wholeMs)})`,
  );
  console.log(`It copied ${(copied / MiB).toFixed(1)} MiB, and held ${mebibytes} MiB more that had not changed`);
}

/** How long a node takes to copy `bytes`, from the start of its first resync. Polling `status` would take a core. */
async function watchCopy(metrics: string, bytes: number) {
  const reaches = (event: string, least: number) =>
    until(`${event} reaches ${least}`, async () => (await countAt(metrics, event).catch(() => 0)) >= least, LONG_MS);
  await reaches("resync_started", 1);
  const began = performance.now();
  await reaches("resync_copied_bytes", bytes);
  return performance.now() - began;
}

const options = new Command("npm run faults --")
  .addOption(new Option("--only <part>", "run one part").choices(["stalls", "catch-up", "busy"]))
  .option("--missed <MiB>", "what the node misses, and what it holds already", whole, 1024)
  .option("--busy <seconds>", "also saturate every core for this long, under load", whole)
  .parse()
  .opts();
const parts = {
  stalls,
  "catch-up": (box: Sandbox) => catchUp(box, options.missed),
  busy: (box: Sandbox) => busy(box, 1000 * (options.busy ?? 300)),
};

for (const name of options.only ? [options.only] : ["stalls", "catch-up", ...(options.busy ? ["busy"] : [])]) {
  const box = new Sandbox();
  const interrupt = () => box.close().finally(() => process.exit(130));
  process.once("SIGINT", interrupt).once("SIGTERM", interrupt);
  try {
    await box.up("--managers", "2", "--metas", "2");
    await box.healthy();
    await parts[name](box);
  } finally {
    await box.close();
    process.off("SIGINT", interrupt).off("SIGTERM", interrupt);
  }
}
