/** Makes each mutation take effect once, by storing its result in its own transaction. */
import { keyAfter, ordered64 } from "../core/bytes.ts";
import { Fault, isFault, isFaultCode, must } from "../core/errors.ts";
import { decode, encode, type Layout, u53 } from "../core/layout.ts";
import type { RequestId } from "../protocol/meta.ts";
import { checkSession } from "./checks.ts";
import type { Namespace } from "./namespace.ts";
import { HORIZON_KEY, leadingNumber, RESULTS, ResultRecord, resultKey } from "./records.ts";
import type { Store } from "./store.ts";

const SWEEP_BATCH = 1024;
/** A result is kept until the clock passes it. This allows for a clock that was set in the wrong time zone. */
const MAX_LEAD_MS = 86_400_000;

export class Results {
  readonly #store: Store;
  readonly #retentionMs: number;

  constructor(store: Store, retentionMs: number) {
    this.#store = store;
    this.#retentionMs = retentionMs;
  }

  async once<T>(id: RequestId, layout: Layout<T>, mutation: (space: Namespace) => Promise<T>): Promise<T> {
    checkSession(id.session);
    const key = resultKey(id);
    const outcome = await this.#store
      .run(async (space) => {
        const earlier = await recall(space, id, layout);
        if (earlier !== undefined) return earlier;
        const response = await mutation(space);
        space.write(ResultRecord, key, { kind: "done", response: encode(layout, response) });
        return { response };
      })
      .catch((error: unknown) => {
        if (!isFault(error) || error.code === "Unavailable") throw error;
        // A refusal is stored too, or a delayed copy of the request could succeed after the client saw it fail.
        return this.#store.run(async (space) => {
          const earlier = await recall(space, id, layout);
          if (earlier !== undefined) return earlier;
          space.write(ResultRecord, key, { kind: "failed", code: error.code, message: error.message });
          return error;
        });
      });
    if (outcome instanceof Fault) throw outcome;
    return outcome.response;
  }

  /** Drops a batch of old results. Resolves with whether there may be more. */
  sweep(): Promise<boolean> {
    const end = RESULTS + ordered64(Math.max(0, Math.floor(this.#store.host.clock.wall() - this.#retentionMs)));
    return this.#store.run(async (space) => {
      const old = await space.kv.snapshot.range(RESULTS, end, SWEEP_BATCH);
      if (old.length === 0) return false;
      const last = must(old.at(-1)).key;
      space.kv.clearRange(RESULTS, keyAfter(last));
      // It follows the results and not the clock, so a clock that leaps ahead and back shuts no one out.
      const horizon = (await space.read(u53, HORIZON_KEY)) ?? 0;
      space.write(u53, HORIZON_KEY, Math.max(horizon, leadingNumber(last) + 1));
      return old.length === SWEEP_BATCH;
    });
  }
}

/** What clients stamp requests with. If the clock is set back, this waits at the horizon, or all would be too old. */
export async function requestClock(space: Namespace): Promise<number> {
  return clockAbove(space, (await space.read(u53, HORIZON_KEY, space.kv.snapshot)) ?? 0);
}

function clockAbove(space: Namespace, horizon: number): number {
  return Math.max(horizon, Math.floor(space.host.clock.wall()));
}

async function recall<T>(
  space: Namespace,
  id: RequestId,
  layout: Layout<T>,
): Promise<{ response: T } | Fault | undefined> {
  const [result, horizon = 0] = await Promise.all([
    space.read(ResultRecord, resultKey(id)),
    space.read(u53, HORIZON_KEY),
  ]);
  if (result !== undefined) {
    space.host.metrics.count("meta_result_replayed");
    if (result.kind === "done") return { response: decode(layout, result.response) };
    return new Fault(isFaultCode(result.code) ? result.code : "Internal", result.message);
  }
  if (id.issuedAt > clockAbove(space, horizon) + MAX_LEAD_MS) {
    return new Fault("Invalid", "the request comes from the future; set the clocks of the cluster's machines");
  }
  if (id.issuedAt >= horizon) return undefined;
  space.host.metrics.count("meta_request_too_old");
  return new Fault("OutcomeUnknown", "the request is too old to tell whether it took effect; check, then try again");
}
