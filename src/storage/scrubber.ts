import { type ByteString, keyAfter, MiB } from "../core/bytes.ts";
import type { Timer } from "../core/clock.ts";
import { expectFault, Fault } from "../core/errors.ts";
import { END_OF_CHUNK_KEYS, FIRST_USER_KEY } from "../protocol/chunks.ts";
import type { NodeContext } from "./context.ts";
import { OVERHEAD_BYTES } from "./limits.ts";
import type { Replica } from "./replica.ts";
import { Throttle } from "./throttle.ts";

const STEP_BYTES = MiB;

/** Reads all of one disk, slowly and again and again. The engine reports the damage that it meets. */
export class Scrubber {
  readonly #node: NodeContext;
  readonly #replicas: ReadonlyMap<number, Replica>;
  readonly #throttle: Throttle;
  #timer: Timer;
  #closed = false;

  constructor(node: NodeContext, replicas: ReadonlyMap<number, Replica>) {
    this.#node = node;
    this.#replicas = replicas;
    this.#throttle = new Throttle(node.host.clock, node.limits.scrubBytesPerSecond, 1);
    this.#timer = node.host.clock.after(node.limits.firstScrubMs, () => this.#pass());
  }

  close(): void {
    this.#closed = true;
    this.#timer.cancel();
  }

  async #pass(): Promise<void> {
    const { host, limits } = this.#node;
    const replicas = [...this.#replicas.values()];
    // A node that is restarted often would otherwise never reach its last targets.
    const first = host.random.below(Math.max(1, replicas.length));
    for (const replica of [...replicas.slice(first), ...replicas.slice(0, first)]) {
      await this.#scrub(replica).catch(expectFault);
    }
    if (this.#closed) return;
    host.metrics.count("scrub_finished");
    this.#timer = host.clock.after(limits.scrubPauseMs, () => this.#pass());
  }

  async #scrub(replica: Replica): Promise<void> {
    for (let start = FIRST_USER_KEY; !this.#closed;) {
      const [chunk] = replica.store.list(start, END_OF_CHUNK_KEYS, 1);
      if (chunk === undefined) return;
      let offset = 0;
      do {
        const length = Math.min(STEP_BYTES, chunk.length - offset);
        await this.#throttle.run(length + OVERHEAD_BYTES, () => this.#verify(replica, chunk.key, offset, length));
        offset += length;
      } while (offset < chunk.length && !this.#closed);
      start = keyAfter(chunk.key);
    }
  }

  async #verify({ store }: Replica, key: ByteString, offset: number, length: number): Promise<void> {
    if (this.#closed || length === 0 || store.get(key) === undefined) return;
    await new Promise<void>((resolve) => {
      store.read(key, offset, length, true, (result) => {
        if (result instanceof Fault) this.#node.host.metrics.count("scrub_found_damage");
        else result.release();
        resolve();
      });
    });
  }
}
