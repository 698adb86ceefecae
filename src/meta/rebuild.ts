/**
 * Makes the metadata again from its second copy. The chains have gone on a little further than that copy: they may have
 * bytes that no length covers, and chunks of files that it never heard of. Both are queued for the service to remove.
 */
import type { Chains } from "../chain/contract.ts";
import { chunksIn } from "../chain/listing.ts";
import type { RoutingView } from "../chain/routing-view.ts";
import { PAGE_SIZE } from "../core/checksum.ts";
import { expectFault, type Fault, must } from "../core/errors.ts";
import { u53 } from "../core/layout.ts";
import { forEachLimited } from "../core/tasks.ts";
import type { Kv } from "../kv/kv.ts";
import { chunkKey, MAX_FILE_CHUNKS, parseChunkKey, SHUFFLE_ALGORITHM } from "../placement/stripe.ts";
import type { ChainTable, Doubt } from "../protocol/routing.ts";
import { formatOnce } from "./inodes.ts";
import { revokeWriters, withFile } from "./lifecycle.ts";
import { DEFAULT_SETTINGS } from "./metadata.ts";
import { beginMirror, mirrorTools } from "./mirror.ts";
import { takeCheckpoint } from "./mirror-checkpoint.ts";
import { restore } from "./mirror-restore.ts";
import { Shelf } from "./mirror-shelf.ts";
import type { MetaHost, Namespace } from "./namespace.ts";
import { DELETED, Garbage, garbageKey, NEXT_INODE_KEY } from "./records.ts";
import { SessionWatch } from "./sessions.ts";
import { Store } from "./store.ts";

const FILES_PER_TRANSACTION = 256;
const CHAINS_AT_ONCE = 4;
/** If more than the last moments may be lost, so may reservations of inode ids. This many more are never used. */
const DOUBTFUL_INODES = 2 ** 26;

export interface RebuildOptions {
  readonly cluster: string;
  readonly chains: Chains;
  readonly routing: RoutingView;
  /** Empty. After a failure, it is of no use. */
  readonly kv: Kv;
  readonly doubt: Doubt;
}

export interface Rebuilt {
  /** In milliseconds since 1970. Every change before it was recovered. */
  readonly at: number;
  /** How many files had bytes past their length. */
  readonly trimmed: number;
  /** How many inodes have chunks and no record. */
  readonly orphans: number;
  /** Why the new store has no second copy yet, if it has none. */
  readonly uncopied: Fault | undefined;
}

/** A file's last chunk on one chain, and how many it has there. */
interface Trace {
  readonly inode: number;
  readonly index: number;
  readonly length: number;
  readonly chunks: number;
}

/** No metadata service may be running, and no client of the old store may reach the chains again. */
export async function rebuildMetadata(host: MetaHost, options: RebuildOptions): Promise<Rebuilt> {
  const { cluster, chains, routing, kv } = options;
  const shelf = new Shelf(chains, routing);
  // A head may still be driving updates from before it stopped. This one follows them.
  await forEachLimited(shelf.writable, CHAINS_AT_ONCE, (chain) => chains.update(chain, []));
  let skipped = 0;
  const { at, nextEra } = await restore(host, shelf, kv, (reason) => {
    options.doubt(reason);
    skipped = DOUBTFUL_INODES;
  });

  const store = new Store(host, kv, async () => {});
  await store.run((space) => formatOnce(space, cluster, DEFAULT_SETTINGS));
  await new SessionWatch(store, 0).round();
  const findings = new Findings();
  await forEachLimited(shelf.readable, CHAINS_AT_ONCE, async (chain) => {
    const table = must(routing.current.tables.find(({ chains }) => chains.includes(chain)));
    for await (const traces of tracesOn(chains, chain)) {
      await store.run(async (space) => {
        for (const trace of traces) await findings.reconcile(space, trace, table, chain);
      });
    }
  });
  await store.run(async (space) => {
    const next = Math.max(must(await space.read(u53, NEXT_INODE_KEY)), findings.lastInode + 1);
    space.write(u53, NEXT_INODE_KEY, next + skipped);
  });

  await beginMirror(host, kv, nextEra);
  // If the chains take no writes yet, the service does it, and the old copy stands until then.
  const uncopied = await takeCheckpoint(mirrorTools(host, kv, shelf), at).then(() => undefined, expectFault);
  return { at, trimmed: findings.trimmed.size, orphans: findings.orphans.size, uncopied };
}

class Findings {
  readonly trimmed = new Set<number>();
  readonly orphans = new Set<number>();
  lastInode = 0;

  /** Safe to repeat. */
  async reconcile(space: Namespace, trace: Trace, table: ChainTable, chain: number): Promise<void> {
    this.lastInode = Math.max(this.lastInode, trace.inode);
    const record = await space.find(trace.inode);
    const file = record?.inode.file;
    if (record === undefined || file === undefined) {
      this.orphans.add(trace.inode);
      queueOrphan(space, trace, table, chain);
      return;
    }
    const { chunkSize, stripe } = file.layout;
    // Cuts and the collector reach no further than the width.
    const width = Math.max(file.width, (trace.index % stripe) + 1);
    const overlong = trace.index * chunkSize + trace.length > record.inode.length;
    if (overlong) this.trimmed.add(trace.inode);
    if (overlong || width > file.width) space.save(revokeWriters(space, withFile(record, { width })));
  }
}

/** As a deleted file whose stripe is this one chain. The chain's id stands for the time, so that each has its own key. */
function queueOrphan(space: Namespace, { inode, chunks }: Trace, table: ChainTable, chain: number): void {
  const first = table.chains.indexOf(chain);
  const layout = { table: table.id, chunkSize: PAGE_SIZE, stripe: 1, first, shuffle: SHUFFLE_ALGORITHM, seed: 0 };
  space.write(Garbage, garbageKey(DELETED, chain, inode), { layout, places: 1, chunks, fenced: false });
}

async function* tracesOn(chains: Chains, chain: number): AsyncGenerator<Trace[]> {
  let traces: Trace[] = [];
  const end = chunkKey(Number.MAX_SAFE_INTEGER, MAX_FILE_CHUNKS);
  for await (const { key, length } of chunksIn(chains, chain, chunkKey(0, 0), end)) {
    const { inode, index } = parseChunkKey(key);
    const earlier = traces.at(-1)?.inode === inode ? must(traces.pop()).chunks : 0;
    if (traces.length === FILES_PER_TRANSACTION) {
      yield traces;
      traces = [];
    }
    traces.push({ inode, index, length, chunks: earlier + 1 });
  }
  yield traces;
}
