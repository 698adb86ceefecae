import * as fc from "fast-check";
import { expect, test } from "vitest";
import { nextChain } from "../../src/manager/transition.ts";
import { TARGET_STATES } from "../../src/protocol/routing.ts";

const chainOf = (...states) => ({
  id: 1,
  version: 1,
  targets: states.map((state, i) => ({ node: "abcde"[i], disk: 0, incarnation: "disk", state, heir: false })),
});
const gone = (since = 0) => ({ health: "gone", since });
const heard = (health, more = {}) => ({ health, heardAt: 10, incarnation: "disk", cutOff: false, ...more });
const [well, online, unheard] = [heard("up-to-date"), heard("online"), { health: "unheard" }];
const step = (chain, sightings) => nextChain(chain, ({ node }) => sightings["abcde".indexOf(node)]);
const show = ({ targets }) => targets.map(({ node, state, heir }) => `${node} ${state}${heir ? "*" : ""}`).join(", ");

test.each([
  ["serving serving serving", [gone(), well, well], "b serving, c serving, a offline"],
  ["serving serving serving", [gone(11), well, unheard], "a serving, b serving, c serving"],
  ["serving serving serving", [gone(), gone(), well], "c serving, a offline*, b offline*"],
  ["serving serving syncing", [gone(), gone(), online], "a lastsrv*, b lastsrv*, c waiting"],
  ["serving serving syncing", [gone(), gone(), well], "c serving, a offline*, b offline*"],
  ["lastsrv lastsrv offline", [gone(), unheard, online], "a lastsrv*, b lastsrv*, c waiting"],
  ["lastsrv lastsrv lastsrv", [gone(), online, online], "b serving, c serving, a offline"],
  ["serving offline offline", [well, online, online], "a serving, b syncing, c waiting"],
  ["serving syncing waiting", [well, well, online], "a serving, b serving, c syncing"],
  ["serving syncing waiting", [well, unheard, online], "a serving, b syncing, c waiting"],
  ["serving serving offline", [well, well, well], "a serving, b serving, c syncing"],
  ["serving serving offline", [well, well, heard("online", { cutOff: true })], "a serving, b serving, c waiting"],
])("%s, case %#", (states, sightings, expected) => {
  expect(show(step(chainOf(...states.split(" ")), sightings))).toBe(expected);
});

test("a target that joins with a new disk is recorded with it, and inherits nothing", () => {
  const alone = step(chainOf("serving", "serving"), [well, gone()]);
  const joined = step(alone, [well, heard("online", { incarnation: "blank" })]);
  expect(joined.targets[1]).toMatchObject({ state: "syncing", incarnation: "blank", heir: false });
});

test("any history of sightings keeps the chain's invariants, and good news heals it", async () => {
  const sighting = fc.constantFrom(gone(), gone(20), well, online, unheard, heard("online", { cutOff: true }));
  const history = fc.array(fc.array(sighting, { minLength: 5, maxLength: 5 }), { maxLength: 12 });
  const property = fc.property(fc.integer({ min: 1, max: 5 }), history, (size, rounds) => {
    let chain = chainOf(...Array(size).fill("serving"));
    for (const sightings of rounds) {
      const next = step(chain, sightings);
      const named = (of, state) => of.targets.filter((target) => target.state === state).map(({ node }) => node);
      const ranks = next.targets.map(({ state }) => TARGET_STATES.indexOf(state));
      expect(next.targets.map(({ node }) => node).sort()).toEqual([..."abcde".slice(0, size)]);
      expect(ranks).toEqual(ranks.toSorted());
      expect(named(next, "serving").length > 0).toBe(named(next, "lastsrv").length === 0);
      expect(named(next, "syncing").length).toBeLessThanOrEqual(Math.min(1, named(next, "serving").length));
      expect(next.version).toBe(chain.version + (show(next) === show(chain) ? 0 : 1));

      const synced = named(chain, "syncing").filter((node) => sightings["abcde".indexOf(node)] === well);
      const complete = [...named(chain, "serving"), ...named(chain, "lastsrv"), ...synced];
      const relied = [...named(next, "serving"), ...named(next, "lastsrv")];
      expect(relied).toEqual(complete.filter((node) => relied.includes(node)));
      for (const node of named(chain, "serving").filter((node) => !named(next, "serving").includes(node))) {
        expect(sightings["abcde".indexOf(node)].health).toBe("gone");
      }
      chain = next;
    }
    for (let i = 0; i < 2 * size; i++) chain = step(chain, Array(5).fill(well));
    expect(show(chain).match(/serving(,|$)/g)).toHaveLength(size);
  });
  await fc.assert(property, { seed: 1, numRuns: 500 });
});
