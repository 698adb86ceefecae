/**
 * Makes random calls on two mounts and on a local directory, and fails at the first difference.
 *
 *   node model-program.ts patient|hasty SEED STEPS LOCAL MOUNT_A MOUNT_B
 *
 * A patient run waits out the kernel's cache before it changes mounts, and then every answer must agree. A hasty one
 * changes mounts at any step. Opens must agree even so. Another call may be refused on what the cache says, but must
 * not succeed in doing anything else than it would locally.
 */
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { isDeepStrictEqual } from "node:util";
import { CACHE_MS } from "../../src/fuse/context.ts";
import { ERRNO } from "../../src/sys/libc.ts";
import { SeededRandom } from "../sim/random.ts";
import { type Call, describeTree, drawCall } from "./calls.ts";

const PATIENT_STEPS_ON_A_MOUNT = 250;
const waitOutCache = () => sleep(CACHE_MS + 50);

const [pace, seed, steps, local, ...mounts] = process.argv.slice(2);
const random = new SeededRandom(Number(seed));
const hasty = pace === "hasty";

function attempt({ run }: Call, root: string) {
  try {
    return { result: run(root) };
  } catch (error) {
    if (error.errno === -ERRNO.ESTALE) error.code = "ESTALE";
    if (!/^E[A-Z0-9]+$/.test(error.code)) throw error;
    return { errno: error.code };
  }
}

const history = [];
let succeeded = 0;
for (let step = 0, turn = 0; step < Number(steps); step++) {
  if (hasty) turn = random.below(2);
  else if (step % PATIENT_STEPS_ON_A_MOUNT === PATIENT_STEPS_ON_A_MOUNT - 1) {
    turn = 1 - turn;
    await waitOutCache();
  }
  const call = drawCall(random, hasty);
  const wanted = attempt(call, local);
  let got = attempt(call, mounts[turn]);
  if (hasty && !call.opens && got.errno !== undefined && got.errno !== "ESTALE" && !isDeepStrictEqual(got, wanted)) {
    await waitOutCache();
    got = attempt(call, mounts[turn]);
  }
  history.push(`${step} on ${turn}: ${call.label} -> ${JSON.stringify(got)}`);
  assert(isDeepStrictEqual(got, wanted), `${history.slice(-30).join("\n")}\nnot ${JSON.stringify(wanted)}`);
  if (call.changes && got.errno === undefined) succeeded++;
}
await waitOutCache();
for (const mount of mounts) assert.deepEqual(describeTree(mount), describeTree(local));
console.log(succeeded);
