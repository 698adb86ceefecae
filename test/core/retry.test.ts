import { expect, test } from "vitest";
import { every, sleep } from "../../src/core/clock.ts";
import { Fault } from "../../src/core/errors.ts";
import { retry } from "../../src/core/retry.ts";
import { World } from "../sim/world.ts";

/** Retries `attempt`, and notes when each try began. */
function trying(patienceMs, attempt) {
  const world = new World(1);
  const { clock } = world.spawn("a").host;
  const times = [];
  const result = world.run(retry(clock, patienceMs, "chain 7", async () => attempt(times.push(world.now), clock)));
  return { times, result };
}

const busy = () => Promise.reject(new Fault("Busy", "too much to do"));

test("pauses double, up to a ceiling", async () => {
  const { times, result } = trying(1000, (tries) => (tries < 9 ? busy() : "done"));
  expect(await result).toBe("done");
  expect(times).toEqual([0, 2, 6, 14, 30, 62, 126, 226, 326]);
});

test.each([new Fault("NotFound", "gone"), new TypeError("a bug")])("%s is not retried", async (error) => {
  const { times, result } = trying(1000, () => Promise.reject(error));
  await expect(result).rejects.toBe(error);
  expect(times).toEqual([0]);
});

test("patience counts from the first failure, and its end names the last cause", async () => {
  const { times, result } = trying(1000, (tries, clock) => sleep(clock, tries === 1 ? 5000 : 0).then(busy));
  await expect(result).rejects.toMatchObject({
    code: "Unavailable",
    message: "chain 7 was unavailable for 1 s: too much to do",
  });
  expect(times.at(-1)).toBe(6026);
});

test("every pauses between runs, and stops when cancelled during one", async () => {
  const world = new World(1);
  const { clock } = world.spawn("a").host;
  const times = [];
  const timer = every(clock, 10, () => {
    times.push(world.now);
    return sleep(clock, 5);
  });
  await world.advance(42);
  timer.cancel();
  await world.advance(100);
  expect(times).toEqual([10, 25, 40]);
});
