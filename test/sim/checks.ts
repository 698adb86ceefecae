/** What must hold of a cluster at rest. These look inside the targets, past the protocol. */
import assert from "node:assert/strict";
import { checksum } from "../../src/core/checksum.ts";
import { formatVersion } from "../../src/core/version.ts";
import type { AuditedEngine } from "../../src/engine/contract.ts";
import { END_OF_DATA } from "../../src/kv/journal.ts";
import { END_OF_PIECES, PIECES } from "../../src/meta/mirror-format.ts";
import { restore } from "../../src/meta/mirror-restore.ts";
import { Shelf } from "../../src/meta/mirror-shelf.ts";
import { END_OF_CHUNK_KEYS } from "../../src/protocol/chunks.ts";
import type { Replica } from "../../src/storage/replica.ts";
import type { SimCluster, SimNode } from "./cluster.ts";
import { FakeKv } from "./kv.ts";

const replicasOf = (cluster: SimCluster, chain: number) => cluster.members(chain).map((node) => node.replica(chain));

/** Every target serves, by its own account too. The manager's may be a lease out of date. */
export function isSettled(cluster: SimCluster): boolean {
  const serves = (chain: number) => (node: SimNode) =>
    node.replicas.some(({ post }) => post?.chain.id === chain && post.serving && post.isCurrent);
  return (
    cluster.storage.every(({ bays }) => bays.length > 0 && bays.every(({ failure }) => failure === undefined)) &&
    cluster.routing.chains.every(
      ({ id, targets }) => targets.every(({ state }) => state === "serving") && cluster.members(id).every(serves(id)),
    )
  );
}

export function isQuiet(cluster: SimCluster): boolean {
  return cluster.storage.every(({ replicas }) => replicas.every(({ log }) => log.entries.length === 0));
}

/** Every chunk with the checksum of its verified bytes, as of this call. */
export function contents({ store }: Replica): Promise<string[]> {
  const describe = async ({ key }: { key: string }) => {
    const image = await store.exportChunk(key);
    assert(image, "a listed chunk exists");
    const { version, attributes, data, lost } = image;
    const line = JSON.stringify([key, formatVersion(version), attributes, data.length, checksum(data), { lost }]);
    image.release();
    return line;
  };
  return Promise.all(store.list("\0", END_OF_CHUNK_KEYS, 1e6).map(describe));
}

/** The world must be running. */
export async function checkReplicasAgree(cluster: SimCluster): Promise<void> {
  while (!isQuiet(cluster)) await cluster.world.sleep(5);
  const chains = cluster.routing.chains.map(async ({ id }) => {
    const [first, ...others] = await Promise.all(replicasOf(cluster, id).map(contents));
    for (const other of others) assert.deepEqual(other, first, `the replicas of chain ${id} differ`);
  });
  await Promise.all(chains);
}

/** Once the metadata services have stopped cleanly, their second copy alone gives the same store. */
export async function checkMirror(cluster: SimCluster): Promise<void> {
  await Promise.all(cluster.metas.map((node) => node.stop()));
  const { host, chains, routing } = cluster.observer;
  const fresh = new FakeKv();
  await restore(host, new Shelf(chains, routing), fresh.connect(host), assert.fail);
  const data = (store: FakeKv) => store.dump().filter(({ key }) => key < END_OF_DATA);
  assert.deepEqual(data(fresh), data(cluster.metaKv), "the second copy differs from the metadata");
}

function countChunks(cluster: SimCluster, start: string, end: string): number {
  const chunks = cluster.storage.flatMap(({ replicas }) =>
    replicas.flatMap(({ store }) => store.list(start, end, 1e6)),
  );
  return chunks.filter(({ length }) => length > 0).length;
}

/** Of the metadata's second copy, on any target. Each has one block. */
export function mirrorPieces(cluster: SimCluster): number {
  return countChunks(cluster, PIECES, END_OF_PIECES);
}

/** The chunks that hold users' data, on any target. */
export function chunksWithData(cluster: SimCluster): number {
  return countChunks(cluster, "\0", END_OF_CHUNK_KEYS) - mirrorPieces(cluster);
}

/** The blocks in use on all disks, bar the second copy's. Fails if one has no owner, or two. */
export function auditBlocks(cluster: SimCluster): number {
  const audits = cluster.storage.flatMap(({ bays }) => bays.map(({ engine }) => (engine as AuditedEngine).audit()));
  return audits.reduce((sum, { blocks, blocksInTransit }) => sum + blocks + blocksInTransit, 0) - mirrorPieces(cluster);
}
