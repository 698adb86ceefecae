import { Fault } from "../../src/core/errors.ts";
import { MAX_BATCH_LENGTH, MAX_RANGE_REMOVALS } from "../../src/protocol/chunks.ts";

/** Chains without replicas, so that a test can hold an update back and see every key. */
export class MemoryChains {
  /** By chain, then key: a chunk's bytes, or a fence's generation. */
  readonly chains = new Map();
  /** Each update that a service has sent. */
  readonly log = [];
  readonly down = new Set();

  keysOf(chain) {
    if (!this.chains.has(chain)) this.chains.set(chain, new Map());
    return this.chains.get(chain);
  }

  get size() {
    return [...this.chains.values()].reduce((sum, keys) => sum + keys.size, 0);
  }

  /** For a service. `travel` resolves when an update arrives. */
  connect(travel) {
    return {
      update: async (chain, changes, conditions) => {
        await travel(changes);
        if (this.down.has(chain)) throw new Fault("Unavailable", `chain ${chain} is down`);
        this.log.push({ chain, changes });
        return this.apply(chain, changes, conditions);
      },
    };
  }

  apply(chain, changes, conditions = []) {
    if (changes.length > MAX_BATCH_LENGTH) throw new Error("the update is too long");
    const keys = this.keysOf(chain);
    if (conditions.some(({ key, generation }) => keys.get(key) > generation)) throw new Fault("StaleFile", "fenced");
    let more = false;
    for (const change of changes) {
      const old = keys.get(change.key);
      if (change.kind === "fence") keys.set(change.key, Math.max(old ?? 0, change.generation));
      if (change.kind === "remove") keys.delete(change.key);
      if (change.kind === "truncate" && old) keys.set(change.key, old.subarray(0, change.length));
      if (change.kind === "write") {
        const chunk = Buffer.alloc(Math.max(old?.length ?? 0, change.offset + change.data.length));
        old?.copy(chunk);
        chunk.set(change.data, change.offset);
        keys.set(change.key, chunk);
      }
      if (change.kind === "removeRange") {
        const within = [...keys.keys()].filter((key) => change.start <= key && key < change.end).sort();
        for (const key of within.slice(0, MAX_RANGE_REMOVALS)) keys.delete(key);
        more ||= within.length >= MAX_RANGE_REMOVALS;
      }
    }
    return { appendedAt: 0, more };
  }
}
