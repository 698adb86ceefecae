import { type ByteString, ordered32 } from "../core/bytes.ts";
import { checksum } from "../core/checksum.ts";
import { Fault, isFault } from "../core/errors.ts";
import { retry } from "../core/retry.ts";
import { NO_VERSION, type Version } from "../core/version.ts";
import { type Condition, type Outcome, update, type WireChange } from "../protocol/chunks.ts";
import type { Caller } from "../rpc/method.ts";
import type { Host } from "../sys/host.ts";
import type { Change, UpdateOptions, UpdateResult } from "./contract.ts";
import type { RoutingView } from "./routing-view.ts";

const CLIENT_ID_LENGTH = 12;
/** A slow disk is no reason to send again. A dead head ends the wait sooner, through the routing. */
const UPDATE_TIMEOUT_MS = 15_000;

const REFUSALS: Record<Extract<Outcome, { kind: "refused" }>["code"], string> = {
  ConditionFailed: "the chunk changed meanwhile",
  StaleFile: "the file was truncated or deleted meanwhile",
  FileTooLarge: "the chunk would pass the largest size",
  NoSpace: "a storage disk is full; delete files or add space",
};

/** What this client keeps for each chain that it has written to. */
interface Lane {
  /** Reused last in, first out, so that the chain remembers few of them. */
  readonly freeSlots: ByteString[];
  slotCount: number;
  floor: Version;
}

/** Sends updates to heads. Each keeps its slot and sequence through every retry, so it takes effect once. */
export class ChainWriter {
  readonly #host: Host;
  readonly #caller: Caller;
  readonly #routing: RoutingView;
  readonly #patienceMs: number;
  readonly #client: ByteString;
  readonly #lanes = new Map<number, Lane>();
  #sequence = 0;

  constructor(host: Host, caller: Caller, routing: RoutingView, patienceMs: number) {
    this.#host = host;
    this.#caller = caller;
    this.#routing = routing;
    this.#patienceMs = patienceMs;
    this.#client = host.random.bytes(CLIENT_ID_LENGTH);
  }

  async update(
    chain: number,
    edits: readonly Change[],
    conditions: readonly Condition[],
    { fromReserve }: UpdateOptions,
  ): Promise<UpdateResult> {
    const { clock, metrics } = this.#host;
    const send: Uint8Array[] = [];
    const changes = edits.map((change) => toWire(change, send));
    const options = { timeoutMs: Math.min(UPDATE_TIMEOUT_MS, this.#patienceMs), send };
    const lane = this.#lane(chain);
    const slot = lane.freeSlots.pop() ?? this.#client + ordered32(lane.slotCount++);
    const sequence = ++this.#sequence;
    const began = clock.now();
    let { floor } = lane;

    const blameTheWire = (error: unknown): never => {
      if (!isFault(error, "BadChecksum")) throw error;
      const sums = changes.flatMap((change) => ("checksum" in change ? change.checksum : []));
      if (send.some((data, i) => checksum(data) !== sums[i])) {
        throw new Fault("BadChecksum", "the buffer was changed while it was being written");
      }
      throw new Fault("Corrupt", error.message);
    };

    const attempt = async (): Promise<Outcome> => {
      const [head] = this.#routing.servingNodes(chain);
      const chainVersion = this.#routing.chain(chain)?.version;
      if (head === undefined || chainVersion === undefined) {
        throw new Fault("NotServing", "none of its targets is serving");
      }
      const request = { chain, chainVersion, slot, sequence, floor, conditions, changes, fromReserve };
      const reply = await this.#caller.call(head.address, update, request, options).catch(blameTheWire);
      if (reply.committed > lane.floor) lane.floor = reply.committed;
      if (reply.outcome !== undefined) return reply.outcome;
      // The chain would remember an attempt this recent, so none took effect. Half leaves room for clock drift.
      if (clock.now() - began < reply.memoryMs / 2) {
        metrics.count("update_floor_raised");
        floor = reply.committed;
        return attempt();
      }
      metrics.count("update_outcome_unknown");
      throw new Fault("OutcomeUnknown", `chain ${chain} no longer remembers whether this write took effect`);
    };

    try {
      const outcome = await retry(clock, this.#patienceMs, `chain ${chain}`, attempt);
      if (outcome.kind === "refused") throw new Fault(outcome.code, REFUSALS[outcome.code]);
      return outcome;
    } finally {
      lane.freeSlots.push(slot);
    }
  }

  #lane(chain: number): Lane {
    let lane = this.#lanes.get(chain);
    if (lane === undefined) {
      lane = { freeSlots: [], slotCount: 0, floor: NO_VERSION };
      this.#lanes.set(chain, lane);
    }
    return lane;
  }
}

function toWire(change: Change, send: Uint8Array[]): WireChange {
  if (change.kind !== "write" && change.kind !== "append") return change;
  const { key, data } = change;
  send.push(data);
  if (change.kind === "append") return { kind: "append", key, checksum: checksum(data) };
  return { kind: "write", key, offset: change.offset, checksum: checksum(data) };
}
