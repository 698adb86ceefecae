import { isFault } from "../core/errors.ts";
import type { IndexStore } from "../kv/index-store.ts";
import type { Disk, DiskFile } from "../sys/disk.ts";
import type { Host } from "../sys/host.ts";
import { Allocator } from "./allocator.ts";
import { audit } from "./audit.ts";
import { BlockFiles } from "./blocks.ts";
import { writeCheckpoint } from "./checkpoint.ts";
import { ChunkIndex } from "./chunk-index.ts";
import type { Context } from "./context.ts";
import type { AuditedEngine, EngineEvents, EngineOptions } from "./contract.ts";
import { BALLAST_FILE, claimDisk, JOURNAL_FILES } from "./format.ts";
import { Handles } from "./handles.ts";
import { damagedDisk, Health } from "./health.ts";
import { Journal } from "./journal.ts";
import { Ledger } from "./ledger.ts";
import { Recorder } from "./recorder.ts";
import { openOwnedFiles, type Recovered, recoverPending, replay } from "./recovery.ts";
import { Reserve } from "./reserve.ts";
import { DEFAULT_SIZES } from "./sizes.ts";
import { Target } from "./target.ts";

/**
 * Formats an empty disk, or recovers a used one. The index must live in the disk's `index` directory.
 * The engine takes over `disk` and `index`: it closes them when it closes, or fails to open.
 */
export async function openEngine(
  host: Host,
  disk: Disk,
  index: IndexStore,
  options: EngineOptions,
  events: EngineEvents,
): Promise<AuditedEngine> {
  const owned = owning(disk, index);
  try {
    return await start(host, owned, index, options, events);
  } catch (error) {
    await owned.close();
    throw isFault(error, "Corrupt") || isFault(error, "Malformed") ? damagedDisk(disk.path, error.message) : error;
  }
}

/** A disk that opens each file once, and closes its files and the index with itself. */
function owning(disk: Disk, index: IndexStore): Disk {
  const files = new Map<string, Promise<DiskFile>>();
  return {
    path: disk.path,
    list: () => disk.list(),
    space: () => disk.space(),
    open(name, use) {
      const opening = files.get(name) ?? disk.open(name, use);
      files.set(name, opening);
      opening.catch(() => files.delete(name));
      return opening;
    },
    async close() {
      await Promise.allSettled([index.close(), ...Array.from(files.values(), async (file) => (await file).close())]);
      await disk.close();
    },
  };
}

async function start(
  host: Host,
  disk: Disk,
  index: IndexStore,
  options: EngineOptions,
  events: EngineEvents,
): Promise<AuditedEngine> {
  const sizes = { ...DEFAULT_SIZES, ...options.sizes };
  const { salt, checkpoint, names } = await claimDisk(host, disk, index, options.owner, sizes.journalBytes);
  const health = new Health(host, disk.path);
  const reserve = new Reserve(host, disk, await disk.open(BALLAST_FILE), sizes, health);
  const context = { host, sizes, health, reserve, files: new BlockFiles(disk), handles: new Handles() };
  const journals = await Promise.all(JOURNAL_FILES.map((name) => disk.open(name, "journal")));
  await context.files.openExisting(names);
  await reserve.open();

  const ledger = new Ledger(index, new ChunkIndex(index, health, sizes.cacheBytes));
  const { first, unsealed } = checkpoint.closed
    ? { first: checkpoint.journal, unsealed: [] }
    : await replay(context, ledger, journals, checkpoint.journal, salt);
  await openOwnedFiles(context, ledger);
  const run = { incarnation: checkpoint.incarnation, restarts: checkpoint.restarts + 1 };
  // Before the checkpoint, which on a full device may need the space that the last run took and never used.
  const allocator = new Allocator(context, ledger.owned, unsealed, options.capacity ?? Infinity);
  const recovered = new Map<number, Recovered>();
  try {
    await writeCheckpoint(context, index, ledger, { ...run, closed: false }, Promise.resolve(first));
    for (const chain of ledger.targets.keys()) recovered.set(chain, await recoverPending(context, ledger, chain));
    health.check();
  } catch (error) {
    await allocator.close();
    throw error;
  }
  for (const block of unsealed) allocator.release(block);

  const journal = new Journal(context, journals, first, salt);
  health.onFailure = (fault) => events.onFailure(fault);
  const recorder = new Recorder(context, index, run, { ledger, journal, allocator });
  return { ...run, ...serve(context, disk, recorder, recovered, events) };
}

function serve(
  context: Context,
  disk: Disk,
  recorder: Recorder,
  recovered: ReadonlyMap<number, Recovered>,
  events: EngineEvents,
): Omit<AuditedEngine, "incarnation" | "restarts"> {
  const targets = new Map<number, Target>();
  let closing: Promise<void> | undefined;

  function add(chain: number, found?: Recovered): Target {
    const target = new Target(context, chain, recorder, events, found?.updates ?? []);
    for (const key of found?.damagedKeys ?? []) target.suspect(key);
    if (closing) void target.close();
    targets.set(chain, target);
    return target;
  }

  async function close(): Promise<void> {
    await Promise.all(Array.from(targets.values(), (target) => target.close()));
    await recorder.allocator.close();
    await recorder.close();
    await context.handles.drained();
    await context.reserve.settled();
    context.health.onFailure = () => {};
    await disk.close();
  }

  for (const [chain, found] of recovered) add(chain, found);
  return {
    chains: () => [...targets].flatMap(([chain, target]) => (target.note ? [chain] : [])).sort((a, b) => a - b),
    target: (chain) => targets.get(chain) ?? add(chain),
    space: () => recorder.allocator.space(),
    audit: () => audit(recorder),
    close: () => (closing ??= close()),
  };
}
