import { setTimeout as sleep } from "node:timers/promises";
import { expect, test } from "vitest";
import { needsFuse, needsProgram, needsRoot, sandbox, until } from "./harness.ts";
import { Load } from "./load.ts";
import { Partitions } from "./partitions.ts";

const STORAGE = ["storage-1", "storage-2", "storage-3"];
const METAS = ["meta-1", "meta-2"];
const MANAGERS = ["manager-1", "manager-2"];
const EVERYONE = [...STORAGE, ...METAS, ...MANAGERS, "mount"];
const TIMEOUT_MS = 600_000;
/** Longer than a lease. */
const HOLD_MS = 3000;

const others = (ids: string[], id: string) => ids.filter((each) => each !== id);

test("a load on two mounts meets no error and no wrong byte while nodes are killed, paused and cut off", {
  timeout: TIMEOUT_MS,
}, async (t) => {
  needsFuse(t);
  needsRoot(t);
  for (const program of ["ip", "nft", "nsenter", "unshare"]) needsProgram(t, program);
  const box = sandbox();
  const network = await Partitions.enter(box, EVERYONE, TIMEOUT_MS);
  await box.up("--managers", "2", "--metas", "2");
  await box.healthy();
  const load = await Load.start(box, TIMEOUT_MS);

  const primary = async () => (await box.status()).primary;
  const targetsOf = async (id: string) =>
    (await box.status()).chains.flatMap(({ targets }) => targets.filter(({ node }) => node === id));

  // Each of these puts a fault in place, and returns what ends it.
  const kill = async (id: string) => {
    await box.kill([(await box.node(id)).pid]);
    return () => box.up();
  };
  const pause = async (id: string) => {
    const { pid } = await box.node(id);
    process.kill(pid, "SIGSTOP");
    return () => process.kill(pid, "SIGCONT");
  };
  const partition = async (cutting: Promise<void>) => {
    await cutting;
    await until("packets are dropped", () => network.hasDropped());
    return () => network.heal();
  };

  // Each of these says how long a fault lasts.
  const untilDropped = (id: string) => async () => {
    await load.progress();
    await until(`${id} is dropped`, async () => (await targetsOf(id)).some(({ state }) => state !== "serving"));
    await load.progress();
  };
  const untilProgress = () => load.progress();
  const aWhile = () => sleep(HOLD_MS);

  const faults = {
    "kill storage-1": [() => kill("storage-1"), untilDropped("storage-1")],
    "pause storage-2": [() => pause("storage-2"), untilDropped("storage-2")],
    "cut storage-3 from its siblings": [
      () => partition(network.separate(["storage-3"], others(STORAGE, "storage-3"))),
      untilDropped("storage-3"),
    ],
    "cut storage-1 from the managers": [
      () => partition(network.separate(["storage-1"], MANAGERS)),
      untilDropped("storage-1"),
    ],
    "cut its siblings' calls to storage-2": [
      () => partition(network.cut(others(STORAGE, "storage-2"), ["storage-2"])),
      untilDropped("storage-2"),
    ],
    "cut storage-3's calls to one sibling": [() => partition(network.cut(["storage-3"], ["storage-1"])), aWhile],
    "kill meta-1": [() => kill("meta-1"), untilProgress],
    "cut meta-2 from everyone": [
      () => partition(network.separate(["meta-2"], others(EVERYONE, "meta-2"))),
      untilProgress,
    ],
    // A process that is paused in a commit holds the lock of the embedded KV, so its peer may have to wait.
    "pause meta-1": [() => pause("meta-1"), aWhile],
    "pause the primary manager": [async () => pause(await primary()), aWhile],
    "cut everyone's calls to the primary manager": [
      async () => partition(network.cut(EVERYONE, [await primary()])),
      () => aWhile().then(untilProgress),
    ],
    "kill the primary manager and storage-2 together": [
      async () => {
        const victims = await Promise.all([await primary(), "storage-2"].map((id) => box.node(id)));
        await box.kill(victims.map(({ pid }) => pid));
        return () => box.up();
      },
      untilDropped("storage-2"),
    ],
  };

  for (const [name, [inflict, endure]] of Object.entries(faults)) {
    try {
      const lift = await inflict();
      await endure();
      await lift();
      await box.healthy();
      await load.progress();
    } catch (error) {
      throw new Error(`${name}: ${error.message}`, { cause: error });
    }
  }

  await load.stop();
  await until("every service is up again", async () => {
    const { healthy, nodes } = await box.status();
    return healthy && nodes.every(({ state }) => state === "up");
  });
  expect(box.mounts()).toHaveLength(2);
  await box.catena("down");
});
