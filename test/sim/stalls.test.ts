import { expect, test } from "vitest";
import { HEARTBEAT_MS } from "../../src/protocol/manager.ts";
import { SimCluster } from "./cluster.ts";
import { World } from "./world.ts";

const SEEDS = 6;
const PROMISED_MS = 3000;
const WATCHED_MS = 4000;
const REST_MS = 200;
const FILE_BYTES = 40_000;

const FATES = {
  "is killed": (node) => node.kill(),
  "is paused": (node) => node.process.pause(),
  "loses power": (node) => node.cutPower(),
};

/** The longest that saving or loading a file takes, when one service meets its fate at a random moment. */
async function longestStall(seed, role, fate) {
  const world = new World(seed);
  const { random } = world;
  const cluster = new SimCluster(world, { nodes: random.pick([3, 4]), metas: 2 });
  // Started together, they would all send their heartbeats together.
  for (const node of cluster.nodes) world.after(random.between(0, HEARTBEAT_MS), () => node.start());
  await cluster.healthy();
  const { files } = await cluster.connect("client");
  const faultMs = random.between(REST_MS, REST_MS + 2 * HEARTBEAT_MS);
  world.after(faultMs, () => FATES[fate](random.pick(cluster[role])));

  const end = world.now + faultMs + WATCHED_MS;
  let longest = 0;
  const timed = async (call) => {
    const began = world.now;
    const result = await call;
    longest = Math.max(longest, world.now - began);
    return result;
  };
  const lane = async (path) => {
    while (world.now < end) {
      const data = random.buffer(FILE_BYTES);
      await timed(files.writeFile(path, data));
      expect((await timed(files.readFile(path))).equals(data)).toBe(true);
      await world.sleep(random.between(0, REST_MS));
    }
  };
  await world.run(Promise.all(["/a", "/b"].map(lane)), 120_000);
  return longest;
}

const cases = ["storage", "metas"].flatMap((role) => Object.keys(FATES).map((fate) => [role, fate]));

test.each(cases)("files stall for under 3 s when one of the %s %s", async (role, fate) => {
  for (let seed = 1; seed <= SEEDS; seed++) {
    expect(await longestStall(seed, role, fate), `seed ${seed}`).toBeLessThan(PROMISED_MS);
  }
});
