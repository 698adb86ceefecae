import { Metrics } from "../../src/core/metrics.ts";
import { type Kv, type Transaction, transact } from "../../src/kv/kv.ts";
import { SeededRandom } from "../sim/random.ts";

/** Real time, since an engine's delays are real. */
export const host = {
  clock: {
    now: () => performance.now(),
    wall: () => Date.now(),
    after(delayMs: number, action: () => void) {
      if (delayMs < 1) {
        const immediate = setImmediate(action);
        return { cancel: () => clearImmediate(immediate) };
      }
      const timer = setTimeout(action, delayMs);
      return { cancel: () => clearTimeout(timer) };
    },
    defer: (action: () => void) => void setImmediate(action),
  },
  random: new SeededRandom(1),
  metrics: new Metrics(),
};

export function run<T>(kv: Kv, body: (transaction: Transaction) => Promise<T> | T): Promise<T> {
  return transact(host, kv, async (transaction) => body(transaction), 60_000);
}

const PADDING = Buffer.alloc(20_000);

/** Moves amounts between accounts by reading and setting, and throws if they ever fail to sum to zero. */
export async function transfer(kv: Kv, seed: number, count: number): Promise<void> {
  const random = new SeededRandom(seed);
  for (let i = 0; i < count; i++) {
    await run(kv, async (t) => {
      const accounts = await t.snapshot.range("account", "accounu", 100);
      const total = accounts.reduce((sum, account) => sum + Number(account.value.toString()), 0);
      if (total !== 0) throw new Error(`the accounts sum to ${total}`);
      for (const amount of [-1 - seed, 1 + seed]) {
        const account = `account${random.below(6)}`;
        t.set(account, Buffer.from(String(Number((await t.get(account))?.toString() ?? 0) + amount)));
      }
      t.add("transfers", 1);
      // Enough that an engine's log wraps round many times.
      t.set(`padding${seed % 50}`, PADDING);
    });
  }
}
