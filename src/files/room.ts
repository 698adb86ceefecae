import { sleep } from "../core/clock.ts";
import { expectFault, isFault } from "../core/errors.ts";
import { makeRoom } from "../protocol/trees.ts";
import type { Host } from "../sys/host.ts";
import type { MetaClient } from "./meta-client.ts";

/** A removed chunk's block can be used again once the removal's commit mark is durable. */
const REUSE_MS = 250;

/** Makes the trash give way to writes that meet a full disk. */
export class Room {
  readonly #host: Host;
  readonly #meta: MetaClient;
  /** Shared, so that many refused updates do not each take their own part of the trash. */
  #making: Promise<boolean> | undefined;

  constructor(host: Host, meta: MetaClient) {
    this.#host = host;
    this.#meta = meta;
  }

  /** Repeats `update` after its `refusal` while that frees anything, and once more: another client may just have. */
  async retry<T>(refusal: unknown, update: () => Promise<T>): Promise<T> {
    for (let error = refusal, freed = true; ;) {
      if (!freed || !isFault(error, "NoSpace")) throw error;
      this.#making ??= this.#make();
      freed = await this.#making;
      try {
        return await update();
      } catch (again) {
        error = again;
      }
    }
  }

  async #make(): Promise<boolean> {
    this.#host.metrics.count("write_made_room");
    const reply = await this.#meta.call(makeRoom, undefined).catch((error) => void expectFault(error));
    await sleep(this.#host.clock, REUSE_MS);
    this.#making = undefined;
    return reply?.freed === true;
  }
}
