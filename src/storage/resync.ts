import { type ByteString, keyAfter } from "../core/bytes.ts";
import { expectFault, Fault, must } from "../core/errors.ts";
import { Backoff } from "../core/retry.ts";
import { forEachLimited } from "../core/tasks.ts";
import { NO_VERSION, type Version } from "../core/version.ts";
import type { ChunkChange } from "../engine/contract.ts";
import { END_OF_CHUNK_KEYS } from "../protocol/chunks.ts";
import { type ChunkDigest, digest } from "../protocol/replication.ts";
import type { Chain } from "../protocol/routing.ts";
import { COPY_TIMEOUT_MS, copyChunk, digestChunks } from "./copy.ts";
import { OVERHEAD_BYTES } from "./limits.ts";
import type { Replica } from "./replica.ts";

const FIRST_KEY = "\0";

/** A copy under way, which a live update of its chunk makes needless, and stale. */
interface Copy {
  readonly key: ByteString;
  overtaken: boolean;
}

/**
 * Makes a syncing target whole, by comparing it with its predecessor a page at a time. Meanwhile the target
 * follows the chain's log, so a chunk that is right once stays right. That outlasts a change of the chain
 * for as long as the log has no gap.
 */
export class Resync {
  readonly progress = { checkedChunks: 0, copiedChunks: 0, copiedBytes: 0, obstacle: undefined as string | undefined };
  readonly #replica: Replica;
  readonly #copies = new Set<Copy>();
  #scanned = false;
  #cancelled = false;
  #onIdle: (() => void) | undefined;

  /** It compares nothing until `after` resolves. */
  constructor(replica: Replica, after: Promise<void>, onDone: () => void) {
    this.#replica = replica;
    void after.then(() => this.#run(onDone));
  }

  /** Resolves when its last copy has ended. */
  async cancel(): Promise<void> {
    this.#cancelled = true;
    if (this.#copies.size === 0) return;
    await new Promise<void>((resolve) => {
      this.#onIdle = resolve;
    });
  }

  /** Replaces the chunks that a live update builds on. Their source cannot commit that update before this target. */
  async pullBases(changes: readonly ChunkChange[]): Promise<void> {
    const { store, node } = this.#replica;
    node.host.metrics.count("resync_pulled_base");
    await forEachLimited(changes, node.limits.resyncCopies, ({ key }) => this.#copy(key, store.get(key)?.length ?? 0));
    if (changes.some(({ key, base }) => (store.get(key)?.version ?? NO_VERSION) !== base)) {
      throw new Fault("StaleChain", "the source no longer has the base of an update");
    }
  }

  /** Live updates are about to change these chunks. */
  overtake(changes: readonly ChunkChange[]): void {
    for (const copy of this.#copies) copy.overtaken ||= changes.some(({ key }) => key === copy.key);
  }

  /** Pending updates were dropped. A chunk that was passed over because one of them removed it may be wrong. */
  rescan(): void {
    this.#scanned = false;
  }

  async #run(onDone: () => void): Promise<void> {
    const { log, node } = this.#replica;
    while (!(this.#scanned || this.#cancelled)) {
      this.#scanned = true;
      await this.#scan();
      const { last } = log;
      const backoff = new Backoff(node.host.clock);
      while (log.committed < last && this.#scanned && !this.#cancelled) await backoff.pause();
    }
    if (!this.#cancelled) onDone();
  }

  async #scan(): Promise<void> {
    const { clock, metrics } = this.#replica.node.host;
    let backoff: Backoff | undefined;
    for (let start = FIRST_KEY; start !== END_OF_CHUNK_KEYS && !this.#cancelled;) {
      try {
        start = await this.#syncPage(start);
        backoff = this.progress.obstacle = undefined;
      } catch (error) {
        this.progress.obstacle = expectFault(error).message;
        metrics.count("resync_page_retried");
        backoff ??= new Backoff(clock);
        if (!this.#cancelled) await backoff.pause();
      }
    }
  }

  /** Returns where the next page starts. */
  async #syncPage(start: ByteString): Promise<ByteString> {
    const replica = this.#replica;
    const { node, log } = replica;
    const limit = node.limits.pageChunks;
    const { chain, sources } = this.#sources();
    const request = { chain: chain.id, chainVersion: chain.version, committed: log.committed, start, limit };
    const { committed, chunks: theirs } = await node.copying.call(must(sources[0]), digest, request, {
      timeoutMs: COPY_TIMEOUT_MS,
    });
    this.#checkSource(request.committed, committed);

    const endOf = (page: readonly ChunkDigest[], end: ByteString): ByteString =>
      page.length < limit ? end : keyAfter(must(page.at(-1)).key);
    const ours = await digestChunks(replica, start, endOf(theirs, END_OF_CHUNK_KEYS), limit);
    const end = endOf(ours, endOf(theirs, END_OF_CHUNK_KEYS));
    const listed = theirs.filter(({ key }) => key < end);

    const strays = new Map(ours.map((chunk) => [chunk.key, chunk]));
    const wanted = listed.filter((chunk) => {
      const own = strays.get(chunk.key);
      strays.delete(chunk.key);
      return own === undefined || differs(own, chunk);
    });
    // Removals go first, because they make room.
    await forEachLimited([...strays.keys()], node.limits.resyncCopies, (key) => this.#throttledCopy(key, 0));
    await forEachLimited(wanted, node.limits.resyncCopies, ({ key, length }) => this.#throttledCopy(key, length));
    this.progress.checkedChunks += listed.length;
    return end;
  }

  #throttledCopy(key: ByteString, length: number): Promise<void> {
    return this.#replica.node.resyncThrottle.run(length + OVERHEAD_BYTES, async () => {
      if (length > this.#replica.room) throw new Fault("NoSpace", "the disk is too full to take a copy");
      await this.#copy(key, length);
    });
  }

  /** Resolves once the chunk is right. */
  async #copy(key: ByteString, length: number): Promise<void> {
    const { log, node } = this.#replica;
    const { chain, sources } = this.#sources();
    // A live update has been applied to the right base, or removes the chunk.
    if (log.isPending(key)) return;
    const copy: Copy = { key, overtaken: false };
    const asked = log.committed;
    const wanted = (_: unknown, committed: Version): boolean => {
      this.#checkSource(asked, committed);
      return !copy.overtaken;
    };
    this.#copies.add(copy);
    try {
      for (const source of sources) {
        const copied = await copyChunk(this.#replica, { chain, source, key, length, wanted });
        if (copied === undefined && !copy.overtaken) throw new Fault("Busy", "the chunk changed while it was copied");
        if (copied === undefined) return node.host.metrics.count("resync_copy_overtaken");
        this.progress.obstacle = undefined;
        this.progress.copiedChunks++;
        this.progress.copiedBytes += copied.bytes;
        node.host.metrics.count("resync_copied_bytes", copied.bytes);
        if (copied.whole) return;
      }
    } finally {
      this.#copies.delete(copy);
      if (this.#copies.size === 0) this.#onIdle?.();
    }
  }

  /** The predecessor comes first. The others are asked only for pages that it has lost. */
  #sources(): { chain: Chain; sources: string[] } {
    const { post } = this.#replica;
    if (this.#cancelled || post === undefined) throw new Fault("NotServing", "it is not syncing now");
    return { chain: post.chain, sources: post.siblings.toReversed() };
  }

  /** What the source said must hold at some point that this target's log passed since it asked. */
  #checkSource(asked: Version, committed: Version): void {
    if (this.#cancelled || committed < asked || committed > this.#replica.log.committed) {
      throw new Fault("StaleChain", "the source is at another point of the log");
    }
  }
}

/** Damage at the source is no reason to give up a good copy of the same version. */
function differs(own: ChunkDigest, theirs: ChunkDigest): boolean {
  if (own.version !== theirs.version || own.checksum === undefined) return true;
  return theirs.checksum !== undefined && own.checksum !== theirs.checksum;
}
