/** Brings the ledger from the last checkpoint to the end of the journal. */
import type { ByteString } from "../core/bytes.ts";
import { PAGE_SIZE, sumPages } from "../core/checksum.ts";
import { Fault, must } from "../core/errors.ts";
import { finishAll } from "../core/tasks.ts";
import { NO_VERSION } from "../core/version.ts";
import type { DiskFile } from "../sys/disk.ts";
import { classBytes, makeBlock, POOL_FILE_BYTES, pagePosition } from "./blocks.ts";
import { applyDelta, type Chunk, pageCount, pageOf } from "./chunk.ts";
import type { Context } from "./context.ts";
import type { ChunkChange, Edit, Update } from "./contract.ts";
import { readFile } from "./format.ts";
import { parseJournal } from "./groups.ts";
import type { Ledger } from "./ledger.ts";
import { loadPages, spanLength } from "./pages.ts";
import { chunkKey, type Delta, type Entry, type JournalStart, type Outline } from "./records.ts";

export interface Replayed {
  /** Where the journal starts afresh, once a checkpoint has stored the ledger. */
  readonly first: JournalStart;
  /** Blocks that the last group freed. Until that checkpoint, another recovery may look into them. */
  readonly unsealed: readonly number[];
}

export async function replay(
  context: Context,
  ledger: Ledger,
  journals: readonly DiskFile[],
  start: JournalStart,
  salt: number,
): Promise<Replayed> {
  const { files, host, reserve } = context;
  if (journals.some((file) => file.initialLength === 0)) throw new Fault("Corrupt", "its journal is missing");
  const contents = await Promise.all(journals.map((file) => readFile(file, file.initialLength)));
  const { proven, unproven, last, torn, nextSequence } = parseJournal(contents, start, salt);
  host.metrics.count("engine_journal_replayed");
  if (torn) host.metrics.count("engine_torn_group_dropped");
  for (const entry of proven) ledger.apply(entry);

  // Each target keeps a prefix of its own history.
  const cut = new Set<number>();
  const freed: number[][] = [];
  for (const entry of unproven) {
    if (cut.has(entry.chain)) continue;
    if (await isWhole(context, entry)) freed.push(ledger.apply(entry));
    else {
      cut.add(entry.chain);
      host.metrics.count("engine_torn_payload_dropped");
      host.log.warn({ chain: entry.chain }, "dropped a last write that had not reached the disk whole");
    }
  }
  // What was read may have come from the page cache of a process that died before its flush. If that
  // flush failed, the cache holds pages that it will never write, so the last group is written again.
  if (last) await reserve.write({ file: must(journals[last.file]), parts: [last.bytes], position: last.position });
  await finishAll([...journals, ...files.all()].map((file) => file.flush()));
  return { first: { file: start.file, sequence: nextSequence }, unsealed: freed.flat() };
}

function deltasOf(entry: Entry): (Delta | undefined)[] {
  if (entry.kind === "prepare") return entry.changes.map((change) => change.delta);
  return entry.kind === "install" ? [entry.delta] : [];
}

/** Checks the entry's direct pages, and writes them again as part of the last group. */
async function isWhole(context: Context, entry: Entry): Promise<boolean> {
  for (const delta of deltasOf(entry)) {
    if (delta?.block === undefined) continue;
    const file = await context.files.open(delta.block);
    const chunk = applyDelta(undefined, NO_VERSION, { ...delta, kept: 0 });
    for (const run of delta.runs) {
      if (run.kind !== "direct") continue;
      const data = Buffer.allocUnsafe(spanLength(chunk, run.first, run.first + run.sums.length));
      if ((await loadPages(context, chunk, run.first, data)).length > 0) return false;
      await context.reserve.write({ file, parts: [data], position: pagePosition(delta.block, run.first) });
    }
  }
  return true;
}

/** Recreates any pool file that is missing, so that its chunks read as damaged. */
export async function openOwnedFiles({ files }: Context, ledger: Ledger): Promise<void> {
  for (const [sizeClass, owned] of ledger.owned.entries()) {
    const blocksPerFile = POOL_FILE_BYTES / classBytes(sizeClass);
    for (let place = owned.find(true, 0, owned.limit); place >= 0;) {
      await files.open(makeBlock(sizeClass, place));
      place = owned.find(true, blocksPerFile * (1 + Math.floor(place / blocksPerFile)), owned.limit);
    }
  }
}

export interface Recovered {
  readonly updates: Update[];
  readonly damagedKeys: ByteString[];
}

/** Turns a target's pending updates back into edits that have the same effect on any replica. */
export async function recoverPending(context: Context, ledger: Ledger, chain: number): Promise<Recovered> {
  const recovered: Recovered = { updates: [], damagedKeys: [] };
  for (const { version, changes } of ledger.target(chain).pending) {
    const rebuilt: ChunkChange[] = [];
    for (const { key, outlines, delta } of changes) {
      const base = ledger.chunks.get(chunkKey(chain, key));
      const result = delta && applyDelta(base, version, delta);
      const edits: Edit[] = [];
      for (const outline of outlines) {
        if (outline.kind === "attributes") edits.push({ kind: "attributes", attributes: result?.attributes ?? "" });
        else if (outline.kind !== "write") edits.push(outline);
        else if (!(await recoverWrite(context, result, outline, edits))) recovered.damagedKeys.push(key);
      }
      rebuilt.push({ key, base: base?.version ?? NO_VERSION, edits });
    }
    recovered.updates.push({ version, changes: rebuilt });
    context.host.metrics.count("engine_pending_recovered");
  }
  return recovered;
}

/**
 * Takes the bytes from the chunk that the update leaves: wherever they differ from those first given, a later
 * edit replaces them again. Bytes that are gone become a `lose`, and make it return false.
 */
async function recoverWrite(
  context: Context,
  result: Chunk | undefined,
  { offset, length, stranded }: Outline & { kind: "write" },
  edits: Edit[],
): Promise<boolean> {
  const end = offset + length;
  const first = pageOf(offset);
  const start = first * PAGE_SIZE;
  const pages = Buffer.alloc(pageCount(end) * PAGE_SIZE - start);
  const reaches = result !== undefined && length > 0 && offset < result.length;
  const bad = reaches
    ? await loadPages(context, result, first, pages.subarray(0, spanLength(result, first, pageCount(end))))
    : [];
  for (const piece of stranded) piece.data.copy(pages, piece.offset - start);
  const data = pages.subarray(offset - start, end - start);
  edits.push({ kind: "write", offset, data, sums: sumPages(offset, data).sums });

  const gone = bad.filter((page) => !stranded.some((piece) => pageOf(piece.offset) === page));
  for (const page of gone) {
    const from = Math.max(offset, page * PAGE_SIZE);
    edits.push({ kind: "lose", offset: from, length: Math.min(end, (page + 1) * PAGE_SIZE) - from });
  }
  return gone.length === 0;
}
