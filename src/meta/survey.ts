/** Finds what a chain is meant to hold, for an operator who gives up its data. */
import { type ByteString, keyAfter, prefixEnd } from "../core/bytes.ts";
import { must } from "../core/errors.ts";
import { decode } from "../core/layout.ts";
import type { Pair } from "../kv/kv.ts";
import type { FileLayout } from "../placement/stripe.ts";
import type * as Meta from "../protocol/meta.ts";
import type { FileShare, RequestOf, ResponseOf } from "../protocol/meta.ts";
import { LAST_GENERATION } from "./collector.ts";
import { workingGeneration } from "./cuts.ts";
import type { Layouts } from "./layouts.ts";
import { fileOf, revokeWriters } from "./lifecycle.ts";
import { BURIED, DELETED, Garbage, INODES, InodeRecord, inodeKey, leadingNumber, trailingNumber } from "./records.ts";
import type { Store } from "./store.ts";

const KEYS_PER_PAGE = 1024;
/** In the order of their keys, which is also the order that a file passes through them, so that none is missed. */
const STAGES: readonly ByteString[] = [INODES, DELETED, BURIED];

type Request = RequestOf<typeof Meta.surveyChain>;

export async function surveyChain(
  store: Store,
  layouts: Layouts,
  request: Request,
): Promise<ResponseOf<typeof Meta.surveyChain>> {
  const { from } = request;
  const stage = STAGES.find((prefix) => from < prefixEnd(prefix));
  if (stage === undefined) return { shares: [] };
  const start = from.startsWith(stage) ? from : stage;
  const page = await store.run((space) => space.kv.range(start, prefixEnd(stage), KEYS_PER_PAGE));
  const shares = await Promise.all(
    page.map((pair) => (stage === INODES ? ofInode(store, layouts, request, pair) : ofGarbage(layouts, request, pair))),
  );
  return {
    shares: shares.filter((share) => share !== undefined),
    next: page.length < KEYS_PER_PAGE ? prefixEnd(stage) : keyAfter(must(page.at(-1)).key),
  };
}

async function ofInode(
  store: Store,
  layouts: Layouts,
  { chain, revoke }: Request,
  { key, value }: Pair,
): Promise<FileShare | undefined> {
  // A directory keeps more keys beside its record.
  if (key !== inodeKey(leadingNumber(key))) return undefined;
  const seen = decode(InodeRecord, value);
  const { file } = seen.inode;
  const spot = file && locate(layouts, file.layout, file.width, chain);
  if (file === undefined || spot === undefined) return undefined;

  // A cut under way may have passed this chain already. The one that replaces it must wait for the chain to reopen.
  const unsettled = file.writers > 0 || seen.cut !== undefined;
  const record = revoke && unsettled ? await revokeNow(store, key) : seen;
  if (record === undefined) return undefined;
  const generation = record.cut === undefined ? fileOf(record).generation : workingGeneration(record.cut);
  const { id, length } = record.inode;
  return { ...spot, inode: id, length, fence: spot.place < record.fencedPlaces ? generation : 0 };
}

function revokeNow(store: Store, key: ByteString): Promise<InodeRecord | undefined> {
  return store.run(async (space) => {
    const record = await space.find(leadingNumber(key));
    return record && space.save(revokeWriters(space, record));
  });
}

function ofGarbage(layouts: Layouts, { chain }: Request, { key, value }: Pair): FileShare | undefined {
  const { layout, places, fenced } = decode(Garbage, value);
  const spot = fenced ? locate(layouts, layout, places, chain) : undefined;
  return spot && { ...spot, inode: trailingNumber(key), length: 0, fence: LAST_GENERATION };
}

/** Undefined unless the chain is at one of the first `places` places of the stripe. */
function locate(
  layouts: Layouts,
  layout: FileLayout,
  places: number,
  chain: number,
): Pick<FileShare, "chunkSize" | "stripe" | "place"> | undefined {
  const place = layouts.chains(layout, places).indexOf(chain);
  return place < 0 ? undefined : { chunkSize: layout.chunkSize, stripe: layout.stripe, place };
}
