import { type ByteString, NO_BYTES } from "../core/bytes.ts";
import { expectFault, Fault, must } from "../core/errors.ts";
import type { ChunkBytes } from "../engine/contract.ts";
import { type ChunkSummary, type ReadResult, read, type WireRead } from "../protocol/chunks.ts";
import type { Call } from "../rpc/method.ts";
import type { Post } from "./post.ts";
import type { Replica } from "./replica.ts";

const UPSTREAM_TIMEOUT_MS = 2000;

const ABSENT: ReadResult = { status: "absent", length: 0, checksum: 0 };
const NOT_SERVING: ReadResult = { status: "NotServing", length: 0, checksum: 0 };
const CORRUPT: ReadResult = { status: "Corrupt", length: 0, checksum: 0 };

/** One request's reads. Clean chunks in memory are answered within the call, with no promise. */
export class ReadBatch {
  readonly #call: Call;
  readonly #results: ReadResult[];
  readonly #segments: Uint8Array[];
  readonly #held: Pick<ChunkBytes, "release">[] = [];
  #unfinished: number;
  #resolve: ((results: readonly ReadResult[]) => void) | undefined;

  constructor(reads: readonly WireRead[], call: Call, replicaOf: (chain: number) => Replica | undefined) {
    this.#call = call;
    this.#results = reads.map(() => NOT_SERVING);
    this.#segments = reads.map(() => NO_BYTES);
    this.#unfinished = reads.length;
    for (let i = 0; i < reads.length; i++) {
      const wanted = must(reads[i]);
      this.#start(i, wanted, replicaOf(wanted.chain));
    }
  }

  reply(): readonly ReadResult[] | Promise<readonly ReadResult[]> {
    if (this.#unfinished === 0) return this.#seal();
    return new Promise((resolve) => {
      this.#resolve = resolve;
    });
  }

  #start(index: number, wanted: WireRead, replica: Replica | undefined): void {
    const post = replica && readablePost(replica);
    if (replica === undefined || post === undefined) this.#finish(index, NOT_SERVING);
    else if (!post.serving) void this.#passUpstream(index, wanted, replica, post);
    else if (wanted.mode === "relaxed" || !replica.log.isPending(wanted.key)) this.#fetch(index, wanted, replica, post);
    else this.#after(post.catchUp(), index, () => this.#fetch(index, wanted, replica, post));
  }

  #fetch(index: number, wanted: WireRead, replica: Replica, post: Post): void {
    const { key, offset, length, mode } = wanted;
    const found = replica.post === post ? exists(replica, key) : undefined;
    if (found === undefined) this.#finish(index, NOT_SERVING);
    else if (!found) this.#vouch(index, wanted, post, ABSENT, NO_BYTES);
    else {
      replica.store.read(key, offset, length, mode === "verify", (bytes) => {
        if (bytes instanceof Fault) return this.#finish(index, bytes.code === "Corrupt" ? CORRUPT : NOT_SERVING);
        this.#held.push(bytes);
        const { data, checksum } = bytes;
        this.#vouch(index, wanted, post, { status: "found", length: data.length, checksum }, data);
      });
    }
  }

  /** The lease is checked after the fetch, because the process may have stood still for any time. */
  #vouch(index: number, { mode }: WireRead, post: Post, result: ReadResult, data: Uint8Array): void {
    if (mode === "relaxed" || post.isCurrent) this.#finish(index, result, data);
    else this.#after(post.confirm(), index, () => this.#finish(index, result, data));
  }

  async #passUpstream(index: number, wanted: WireRead, { node }: Replica, post: Post): Promise<void> {
    // Two nodes with different routings must not pass a read back and forth.
    if (this.#call.peer.role === "storage") return this.#finish(index, NOT_SERVING);
    const { pool, metrics } = node.host;
    metrics.count("read_passed_upstream");
    const buffer = pool.take(wanted.length);
    this.#held.push({ release: () => pool.give(buffer) });
    const options = { timeoutMs: UPSTREAM_TIMEOUT_MS, receive: [buffer] };
    const [result = NOT_SERVING] = await node.copying.call(must(post.predecessor), read, [wanted], options).catch(none);
    this.#finish(index, result, buffer.subarray(0, result.length));
  }

  #after(step: Promise<void>, index: number, next: () => void): void {
    step.then(next, (error) => {
      expectFault(error);
      this.#finish(index, NOT_SERVING);
    });
  }

  #finish(index: number, result: ReadResult, data: Uint8Array = NO_BYTES): void {
    this.#results[index] = result;
    this.#segments[index] = data;
    if (--this.#unfinished === 0) this.#resolve?.(this.#seal());
  }

  #seal(): readonly ReadResult[] {
    this.#call.attach(this.#segments, () => {
      for (const bytes of this.#held) bytes.release();
    });
    return this.#results;
  }
}

/** Until its losses are marked, an abandoned chain would show them as holes or as old data. */
function readablePost({ post }: Replica): Post | undefined {
  return post?.chain.abandonedAt === undefined ? post : undefined;
}

/** Undefined if the disk fails. The batch's reads of other disks go on. */
function exists({ store }: Replica, key: ByteString): boolean | undefined {
  try {
    return store.get(key) !== undefined;
  } catch (error) {
    expectFault(error);
    return undefined;
  }
}

function none(error: unknown): readonly ReadResult[] {
  expectFault(error);
  return [];
}

/** As strong as a read of every chunk in the range. */
export async function listRange(
  replica: Replica,
  start: ByteString,
  end: ByteString,
  limit: number,
): Promise<readonly ChunkSummary[]> {
  const { log, store, node } = replica;
  const post = readablePost(replica);
  if (!post?.serving) throw new Fault("NotServing", `${node.id} is not serving it`);
  if (log.anyPendingIn(start, end)) await post.catchUp();
  const chunks = store.list(start, end, limit);
  if (!post.isCurrent) await post.confirm();
  return chunks;
}
