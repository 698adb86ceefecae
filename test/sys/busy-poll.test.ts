import { expect, test } from "vitest";
import { BusyPoll } from "../../src/sys/busy-poll.ts";

const turn = () => new Promise(setImmediate);

function setUp() {
  const readings = [];
  let time = 1000;
  const busy = new BusyPoll(() => {
    time += readings.shift() ?? 0;
    return time;
  });
  return {
    busy,
    /** The next readings of the clock are each this much later than the last. */
    pass: (...ms: number[]) => readings.push(...ms),
    events(count: number, gapMs: number) {
      for (let i = 0; i < count; i++) {
        time += gapMs;
        busy.onEvent();
      }
    },
  };
}

test("heartbeats never start it, even in small bursts", () => {
  const { busy, events } = setUp();
  for (let i = 0; i < 100; i++) {
    events(1, 250);
    events(3, 0.05);
  }
  expect(busy.polling).toBe(false);
});

test("a run of close events starts it, and a short silence ends it", async () => {
  const { busy, events, pass } = setUp();
  events(20, 0.05);
  await turn();
  expect(busy.polling).toBe(true);
  pass(1);
  await turn();
  expect(busy.polling).toBe(false);
});

test("it pauses after losing the core to other work", async () => {
  const { busy, events, pass } = setUp();
  events(20, 0.05);
  pass(0, 3);
  await turn();
  await turn();
  await turn();
  events(100, 0.05);
  expect(busy.polling).toBe(false);
  events(2000, 0.05);
  expect(busy.polling).toBe(true);
  pass(1);
  await turn();
  await turn();
});
