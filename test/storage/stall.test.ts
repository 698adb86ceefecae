import { expect, test } from "vitest";
import { scene, track } from "./scene.ts";

const STALLED_MS = 500_000;

test("disks that all stall for a while come back by themselves, with their data", async () => {
  const { run, put, get, world, members, count, cluster } = await scene();
  await run(put("k", "v"));
  const latencies = members.map(({ devices }) => devices[0].latencyMs);
  for (const { devices } of members) devices[0].latencyMs = STALLED_MS;
  track(put("other", "w"));
  await world.advance(40_000);
  expect(count("disk_hung")).toBe(members.length);

  for (const [i, { devices }] of members.entries()) devices[0].latencyMs = latencies[i];
  await world.advance(STALLED_MS);
  await cluster.healthy();
  expect(await run(get("k"))).toBe("v");
});
