/** A second process on a store: `worker.ts DIR SEED COUNT`. It prints a dot for each transfer that has committed. */
import { writeSync } from "node:fs";
import { openLmdbKv } from "../../src/kv/lmdb-kv.ts";
import { transfer } from "./workload.ts";

const [dir, seed, count] = process.argv.slice(2);
const kv = await openLmdbKv(dir);
for (let i = 0; i < Number(count); i++) {
  await transfer(kv, Number(seed) + i, 1);
  writeSync(1, ".");
}
await kv.close();
