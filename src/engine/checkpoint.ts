import { finishAll } from "../core/tasks.ts";
import type { IndexStore } from "../kv/index-store.ts";
import type { FileWrite } from "./blocks.ts";
import type { Changed } from "./chunk-index.ts";
import type { Context } from "./context.ts";
import type { Ledger } from "./ledger.ts";
import { CHECKPOINT_KEY, Checkpoint, ChunkRecord, encodeValue, type JournalStart } from "./records.ts";

/** Few enough that the journal's own writes do not queue for long behind them. */
const FOLD_WRITERS = 4;

/**
 * Stores the ledger as it is at the call. `sealed` resolves once the journal holds all of that,
 * with the place of the first later entry.
 */
export async function writeCheckpoint(
  context: Context,
  store: IndexStore,
  ledger: Ledger,
  checkpoint: Omit<Checkpoint, "journal">,
  sealed: Promise<JournalStart>,
): Promise<void> {
  const { handles, reserve } = context;
  const changes = ledger.chunks.changes();
  const batch = ledger.takeWrites();
  // Earlier reads may want the very bytes that the patches replace.
  const earlierReads = handles.drained();
  const handle = handles.hold();
  try {
    const journal = await sealed;
    await earlierReads;
    await fold(context, changes);
    batch.push({ key: CHECKPOINT_KEY, value: encodeValue(CHECKPOINT_KEY, Checkpoint, { ...checkpoint, journal }) });
  } finally {
    handles.drop(handle);
  }
  for (const [key, chunk] of changes)
    batch.push({ key, value: chunk ? encodeValue(key, ChunkRecord, chunk) : undefined });
  await reserve.withRoom(() => store.write(batch));
  ledger.chunks.stored(changes);
  context.host.metrics.count("engine_checkpoint");
}

/** Writes patches into their blocks, in place. A tear does no harm: the journal keeps them whole until the index is stored. */
async function fold({ files, reserve }: Context, changes: readonly Changed[]): Promise<void> {
  const patched = changes.flatMap(([, chunk]) =>
    chunk?.patches && chunk.block !== undefined ? [{ block: chunk.block, patches: chunk.patches }] : [],
  );
  const writes: FileWrite[] = [];
  for (const { block, patches } of patched.sort((a, b) => a.block - b.block)) {
    const pages = Array.from(patches, ([page, data]) => ({ page, data }));
    files.gather(
      writes,
      block,
      pages.sort((a, b) => a.page - b.page),
    );
  }
  const queue = writes.values();
  const writer = async (): Promise<void> => {
    for (const write of queue) await reserve.write(write);
  };
  await finishAll(Array.from({ length: FOLD_WRITERS }, writer));
  await finishAll([...new Set(writes.map(({ file }) => file))].map((file) => file.flush()));
}
