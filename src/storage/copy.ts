/** Whole chunks, from one target to another. Resync and the mending of rot both use this. */
import { type ByteString, NO_BYTES } from "../core/bytes.ts";
import { checksum, PAGE_SIZE } from "../core/checksum.ts";
import { Fault } from "../core/errors.ts";
import type { Version } from "../core/version.ts";
import type { ChunkImage } from "../engine/contract.ts";
import { END_OF_CHUNK_KEYS } from "../protocol/chunks.ts";
import {
  type ChunkDigest,
  type DigestReply,
  type DigestRequest,
  type FetchReply,
  type FetchRequest,
  fetchChunk,
} from "../protocol/replication.ts";
import type { Chain } from "../protocol/routing.ts";
import type { Call } from "../rpc/method.ts";
import type { Replica } from "./replica.ts";

export const COPY_TIMEOUT_MS = 20_000;

/** The first `limit` chunks from `start` up to `end`, as of this call. */
export function digestChunks({ store }: Replica, start: ByteString, end: ByteString, limit: number) {
  return Promise.all(
    store.list(start, end, limit).map(async ({ key, version, length }): Promise<ChunkDigest> => {
      return { key, version, length, checksum: await store.checksum(key) };
    }),
  );
}

export async function serveDigest(replica: Replica, request: DigestRequest): Promise<DigestReply> {
  const committed = catchUpWith(replica, request);
  return { committed, chunks: await digestChunks(replica, request.start, END_OF_CHUNK_KEYS, request.limit) };
}

export async function serveFetch(replica: Replica, request: FetchRequest, call: Call): Promise<FetchReply> {
  const committed = catchUpWith(replica, request);
  const length = replica.store.get(request.key)?.length ?? 0;
  if (length > request.room) return { committed, chunk: { kind: "longer", length } };
  const image = await replica.store.exportChunk(request.key);
  if (image === undefined) return { committed, chunk: { kind: "absent" } };
  const { version, attributes, data, lost } = image;
  call.attach([data], () => image.release());
  return { committed, chunk: { kind: "image", version, attributes, length, checksum: checksum(data), lost } };
}

function catchUpWith(replica: Replica, request: DigestRequest | FetchRequest): Version {
  if (!replica.postAt(request.chainVersion).serving) throw new Fault("NotServing", "it has no complete copy");
  replica.log.commitThrough(request.committed);
  return replica.log.committed;
}

export interface CopyOrder {
  readonly chain: Chain;
  readonly source: string;
  readonly key: ByteString;
  /** A guess. A wrong one costs a round trip. */
  readonly length: number;
  /** Asked in the same turn as the install. `committed` is how far the source had got. */
  wanted(image: ChunkImage | undefined, committed: Version): boolean;
}

export interface Copied {
  readonly bytes: number;
  /** No page of it is lost. */
  readonly whole: boolean;
}

/** Makes a chunk what the source has. Undefined if nothing was installed. */
export async function copyChunk(replica: Replica, order: CopyOrder): Promise<Copied | undefined> {
  const { node, log, store } = replica;
  const { chain, source, key, length: room } = order;
  const buffer = room === 0 ? NO_BYTES : node.host.pool.take(room);
  try {
    const request = { chain: chain.id, chainVersion: chain.version, committed: log.committed, key, room };
    const options = { timeoutMs: COPY_TIMEOUT_MS, receive: [buffer] };
    const { committed, chunk } = await node.copying.call(source, fetchChunk, request, options);
    if (chunk.kind === "longer") return await copyChunk(replica, { ...order, length: chunk.length });

    let image: ChunkImage | undefined;
    if (chunk.kind === "image") {
      const data = buffer.subarray(0, chunk.length);
      if (checksum(data) !== chunk.checksum) throw new Fault("Corrupt", `a chunk changed on its way from ${source}`);
      image = await withOwnPages(replica, key, { ...chunk, data });
    }
    if (!(order.wanted(image, committed) && (await store.install(key, image)))) return undefined;
    return { bytes: image?.data.length ?? 0, whole: !image?.lost.length };
  } finally {
    if (room > 0) node.host.pool.give(buffer);
  }
}

/** Two damaged copies of one version make a good one, unless they lack the same page. */
async function withOwnPages({ store, node }: Replica, key: ByteString, image: ChunkImage): Promise<ChunkImage> {
  if (image.lost.length === 0 || store.get(key)?.version !== image.version) return image;
  const own = await store.exportChunk(key);
  if (own === undefined) return image;
  const lostHere = new Set(own.lost);
  for (const page of image.lost.filter((page) => !lostHere.has(page))) {
    node.host.metrics.count("copy_kept_own_page");
    image.data.set(own.data.subarray(page * PAGE_SIZE, (page + 1) * PAGE_SIZE), page * PAGE_SIZE);
  }
  own.release();
  return { ...image, lost: image.lost.filter((page) => lostHere.has(page)) };
}
