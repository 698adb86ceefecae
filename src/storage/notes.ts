/** What a disk keeps beside its chunks: enough to make the manager's state, and the cluster's set-up, again. */
import { isFault } from "../core/errors.ts";
import { decode, encode, list, oneOf, struct, text, u32, type Value } from "../core/layout.ts";
import type { ChunkEngine } from "../engine/contract.ts";
import { openEngine } from "../engine/engine.ts";
import { readOwner } from "../engine/format.ts";
import type { EngineSizes } from "../engine/sizes.ts";
import type { IndexStore } from "../kv/index-store.ts";
import { Chain, ChainTable, type DiskMemory, type Routing } from "../protocol/routing.ts";
import type { Disk } from "../sys/disk.ts";
import type { Host } from "../sys/host.ts";

/** What a target keeps about itself. */
export const Note = struct({
  /** The newest version that it has acted on. It never acts on an older one. */
  chain: Chain,
  /**
   * `whole`: its chunks are exactly what its log has made them. `mixed`: a resync has brought some up to date.
   * `lacking`: it has lost updates that it once had.
   */
  condition: oneOf(["whole", "mixed", "lacking"]),
});
export type Note = Value<typeof Note>;

/** What every disk keeps about the whole cluster, as the note of a chain id that no chain has. */
const Charter = struct({
  setup: text,
  /** The storage nodes. */
  nodes: list(struct({ id: text, address: text })),
  tables: list(ChainTable),
  places: list(struct({ chain: u32, node: text, disk: u32 })),
});
const CHARTER_CHAIN = 0;

export interface OpenDisk {
  readonly disk: Disk;
  /** In the disk's `index` directory. */
  readonly index: IndexStore;
}

/** Writes only if something has changed. */
export async function saveCharter(engine: ChunkEngine, setup: string, routing: Routing): Promise<void> {
  const { tables, chains } = routing;
  if (tables.length === 0) return;
  const places = chains
    .flatMap(({ id, targets }) => targets.map(({ node, disk }) => ({ chain: id, node, disk })))
    .sort((a, b) => a.chain - b.chain || (a.node < b.node ? -1 : 1));
  const nodes = routing.nodes.filter(({ role }) => role === "storage");
  const charter = encode(Charter, { setup, nodes, tables, places });
  const store = engine.target(CHARTER_CHAIN);
  if (!store.note?.equals(charter)) await store.saveNote(charter);
}

/** Reads a disk that no server is using, and closes it. Undefined if it is blank, or never joined a chain. */
export async function recall(
  host: Host,
  { disk, index }: OpenDisk,
  sizes?: EngineSizes,
): Promise<DiskMemory | undefined> {
  const close = () => index.close().finally(() => disk.close());
  const owner = await readOwner(disk).catch(async (error) => {
    if (isFault(error)) await close();
    throw error;
  });
  if (owner === undefined) return close().then(() => undefined);
  const engine = await openEngine(host, disk, index, { owner, sizes }, { onDamage() {}, onFailure() {} });
  try {
    const charter = engine.target(CHARTER_CHAIN).note;
    const notes = engine.chains().flatMap((id) => (id !== CHARTER_CHAIN && engine.target(id).note) || []);
    const targets = notes
      .map((note) => decode(Note, note))
      .map(({ chain, condition }) => ({ chain, whole: condition === "whole" }));
    return charter && { ...owner, incarnation: engine.incarnation, ...decode(Charter, charter), targets };
  } finally {
    await engine.close();
  }
}
