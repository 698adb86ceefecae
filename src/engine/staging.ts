/** Readies a change for the journal: reads what it needs of its base, and takes a block if it needs one. */
import { PAGE_SIZE, sumPages } from "../core/checksum.ts";
import { must } from "../core/errors.ts";
import type { Allocator } from "./allocator.ts";
import { classFor, type FileWrite } from "./blocks.ts";
import { type Chunk, LOST, pageLength } from "./chunk.ts";
import type { Context } from "./context.ts";
import type { ChunkImage, Edit } from "./contract.ts";
import { type Loaded, plan } from "./draft.ts";
import { loadPages, spanLength, view } from "./pages.ts";
import type { Delta, Outline } from "./records.ts";

const NOTHING_LOADED: Loaded = new Map();
/** Wanted pages this close together are read in one call. */
const MAX_GAP_PAGES = 16;

export interface Staged {
  readonly outlines: readonly Outline[];
  readonly delta: Delta | undefined;
  /** Not yet started. */
  readonly writes: readonly FileWrite[];
  /** A page of the base did not match its sum, and is now lost. */
  readonly damaged: boolean;
}

/** `base` must be current at the call. With `spareJournal`, being small is no reason to travel in the journal. */
export async function stage(
  context: Context,
  allocator: Allocator,
  base: Chunk | undefined,
  edits: readonly Edit[],
  spareJournal = false,
): Promise<Staged> {
  const { handles, files, host } = context;
  const sizes = spareJournal ? { ...context.sizes, smallBytes: 0 } : context.sizes;
  let planned = plan(base, edits, NOTHING_LOADED, sizes);
  let damaged = false;
  if (planned.missing.length > 0) {
    const loaded = new Map<number, Uint8Array | typeof LOST>();
    // If the update is discarded meanwhile, nothing else keeps the base's block.
    const handle = handles.hold();
    try {
      for (; planned.missing.length > 0; planned = plan(base, edits, loaded, sizes)) {
        if (await load(context, must(base), planned.missing, loaded)) damaged = true;
      }
    } finally {
      handles.drop(handle);
    }
  }

  const { outlines } = planned;
  let { delta } = planned;
  if (delta?.fresh) delta = { ...delta, block: await allocator.take(classFor(delta.extent)) };
  if (planned.writes.length === 0) return { outlines, delta, writes: [], damaged };
  if (!delta?.fresh) host.metrics.count("engine_appended_in_place");
  return { outlines, delta, writes: files.gather([], must(delta?.block), planned.writes), damaged };
}

/** Returns whether any of the pages was bad. */
async function load(
  context: Context,
  base: Chunk,
  missing: readonly number[],
  loaded: Map<number, Uint8Array | typeof LOST>,
): Promise<boolean> {
  const spans: number[][] = [];
  for (const page of [...missing].sort((a, b) => a - b)) {
    const span = spans.at(-1);
    if (span && page - must(span.at(-1)) <= MAX_GAP_PAGES) span.push(page);
    else spans.push([page]);
  }
  let damaged = false;
  for (const pages of spans) {
    const first = must(pages[0]);
    const data = Buffer.allocUnsafe(spanLength(base, first, must(pages.at(-1)) + 1));
    const bad = new Set(await loadPages(context, base, first, data));
    for (const page of pages) {
      damaged ||= bad.has(page);
      loaded.set(page, bad.has(page) ? LOST : view(data, (page - first) * PAGE_SIZE, pageLength(base.length, page)));
    }
  }
  return damaged;
}

/** The edits that make an absent chunk equal to `image`. */
export function imageEdits({ attributes, data, lost }: ChunkImage): Edit[] {
  return [
    { kind: "attributes", attributes },
    { kind: "write", offset: 0, data, sums: sumPages(0, data).sums },
    ...lost.map((page): Edit => ({ kind: "lose", offset: page * PAGE_SIZE, length: pageLength(data.length, page) })),
  ];
}
