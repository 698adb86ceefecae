import type { ByteString } from "../core/bytes.ts";
import { Fault, must } from "../core/errors.ts";
import { retry } from "../core/retry.ts";
import { type ChunkSummary, type Condition, listChunks } from "../protocol/chunks.ts";
import type { Caller } from "../rpc/method.ts";
import type { Host } from "../sys/host.ts";
import type { Chains, Change, ChunkRead, UpdateOptions, UpdateResult } from "./contract.ts";
import { ChainReader, READ_TIMEOUT_MS } from "./reader.ts";
import type { RoutingView } from "./routing-view.ts";
import { ChainWriter } from "./writer.ts";

export class ChainClient implements Chains {
  readonly #host: Host;
  readonly #caller: Caller;
  readonly #routing: RoutingView;
  readonly #patienceMs: number;
  readonly #reader: ChainReader;
  readonly #writer: ChainWriter;
  #turn = 0;

  constructor(host: Host, callers: Record<"reads" | "writes", Caller>, routing: RoutingView, patienceMs: number) {
    this.#host = host;
    this.#caller = callers.reads;
    this.#routing = routing;
    this.#patienceMs = patienceMs;
    this.#reader = new ChainReader(host, callers.reads, routing, patienceMs);
    this.#writer = new ChainWriter(host, callers.writes, routing, patienceMs);
  }

  update(
    chain: number,
    changes: readonly Change[],
    conditions: readonly Condition[] = [],
    options: UpdateOptions = {},
  ): Promise<UpdateResult> {
    return this.#writer.update(chain, changes, conditions, options);
  }

  read(reads: readonly ChunkRead[]): Promise<number[]> {
    return this.#reader.read(reads);
  }

  async list(chain: number, start: ByteString, end: ByteString, limit: number): Promise<readonly ChunkSummary[]> {
    let turn = this.#turn++;
    return retry(this.#host.clock, this.#patienceMs, `chain ${chain}`, () => {
      const nodes = this.#routing.servingNodes(chain);
      if (nodes.length === 0) throw new Fault("NotServing", "none of its targets is serving");
      const { address } = must(nodes[turn++ % nodes.length]);
      return this.#caller.call(address, listChunks, { chain, start, end, limit }, { timeoutMs: READ_TIMEOUT_MS });
    });
  }
}
