import type { ByteString } from "../core/bytes.ts";
import { expectFault } from "../core/errors.ts";
import { Backoff } from "../core/retry.ts";
import type { ChunkImage } from "../engine/contract.ts";
import { copyChunk } from "./copy.ts";
import type { Replica } from "./replica.ts";

/** Past this, damage is left for the next read or scrub to find again. */
const MAX_QUEUED = 10_000;
/** A busy chunk may be at another version on the sibling, or pending here. */
const ATTEMPTS = 6;

/** Replaces a disk's damaged chunks with copies from the chain's other serving targets, one at a time. */
export class Mender {
  readonly #queue = new Map<string, { readonly replica: Replica; readonly key: ByteString }>();

  report(chain: number, replica: Replica, key: ByteString): void {
    const id = `${chain} ${key}`;
    if (this.#queue.has(id) || this.#queue.size >= MAX_QUEUED) return;
    this.#queue.set(id, { replica, key });
    // Damage is reported from inside the engine, which should finish what it is doing first.
    if (this.#queue.size === 1) replica.node.host.clock.defer(() => this.#drain());
  }

  async #drain(): Promise<void> {
    for (const [id, { replica, key }] of this.#queue) {
      await mend(replica, key);
      this.#queue.delete(id);
    }
  }
}

async function mend(replica: Replica, key: ByteString): Promise<void> {
  const { store, node } = replica;
  const { clock, metrics, log } = node.host;
  const backoff = new Backoff(clock);
  for (let attempt = 0; attempt < ATTEMPTS; attempt++) {
    const { post } = replica;
    if (!post?.serving) return;
    let asked = 0;
    for (const source of post.siblings) {
      const length = replica.post === post ? store.get(key)?.length : undefined;
      if (length === undefined) break;
      // Versions are never reused, so the same version is the same bytes.
      const wanted = (image: ChunkImage | undefined): boolean =>
        replica.post === post && image !== undefined && image.version === store.get(key)?.version;
      const copied = await copyChunk(replica, { chain: post.chain, source, key, length, wanted }).catch((error) => {
        expectFault(error);
      });
      if (copied?.image?.lost.length === 0) {
        metrics.count("chunk_mended");
        log.warn({ chain: post.chain.id, source }, "mended a damaged chunk");
        return;
      }
      if (copied !== undefined) asked++;
    }
    if (asked === post.siblings.length) break;
    await backoff.pause();
  }
  metrics.count("chunk_not_mended");
}
