import type { ByteString } from "../core/bytes.ts";
import { expectFault } from "../core/errors.ts";
import { Backoff } from "../core/retry.ts";
import type { ChunkImage } from "../engine/contract.ts";
import { copyChunk } from "./copy.ts";
import type { Post } from "./post.ts";
import type { Replica } from "./replica.ts";

/** Past this, damage is left for the next read or scrub to find again. */
const MAX_QUEUED = 10_000;
/** A busy chunk may be at another version on the sibling, or pending here. */
const ATTEMPTS = 6;
/** A fetch makes the source find its own damage, so targets that all lack a page would ask each other for ever. */
const GIVE_UP_MS = 10_000;

interface Damage {
  readonly replica: Replica;
  readonly post: Post;
  readonly key: ByteString;
}

/** Replaces a disk's damaged chunks with copies from the chain's other serving targets, one at a time. */
export class Mender {
  readonly #queue = new Map<string, Damage>();
  /** Oldest first. */
  readonly #givenUpAt = new Map<string, number>();

  report(replica: Replica, key: ByteString): void {
    const { post } = replica;
    if (!post?.serving) return;
    const { clock } = replica.node.host;
    for (const [id, at] of this.#givenUpAt) {
      if (clock.now() - at < GIVE_UP_MS) break;
      this.#givenUpAt.delete(id);
    }
    const id = `${post.chain.id} ${post.chain.version} ${key}`;
    if (this.#queue.has(id) || this.#givenUpAt.has(id) || this.#queue.size >= MAX_QUEUED) return;
    this.#queue.set(id, { replica, post, key });
    // Damage is reported from inside the engine, which should finish what it is doing first.
    if (this.#queue.size === 1) clock.defer(() => this.#drain());
  }

  async #drain(): Promise<void> {
    for (const [id, damage] of this.#queue) {
      const { clock, metrics, log } = damage.replica.node.host;
      const backoff = new Backoff(clock);
      let outcome = await mend(damage);
      for (let attempt = 1; attempt < ATTEMPTS && outcome === "unsure"; attempt++) {
        await backoff.pause();
        outcome = await mend(damage);
      }
      if (outcome === "mended") {
        metrics.count("chunk_mended");
        log.warn({ chain: damage.post.chain.id }, "mended a damaged chunk");
      } else if (outcome === "hopeless") {
        metrics.count("chunk_beyond_mending");
        this.#givenUpAt.set(id, clock.now());
      }
      this.#queue.delete(id);
    }
  }
}

async function mend({ replica, post, key }: Damage): Promise<"mended" | "hopeless" | "unsure" | "moot"> {
  const { store } = replica;
  // Versions are never reused, so the same version is the same bytes.
  const wanted = (image: ChunkImage | undefined): boolean =>
    replica.post === post && image !== undefined && image.version === store.get(key)?.version;
  let allAnswered = true;
  for (const source of post.siblings) {
    try {
      const length = replica.post === post ? store.get(key)?.length : undefined;
      if (length === undefined) return "moot";
      const copied = await copyChunk(replica, { chain: post.chain, source, key, length, wanted });
      if (copied?.whole) return "mended";
      allAnswered &&= copied !== undefined;
    } catch (error) {
      expectFault(error);
      allAnswered = false;
    }
  }
  return allAnswered ? "hopeless" : "unsure";
}
