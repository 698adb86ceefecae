/** Copies the whole store to the chains while it changes, and then removes the pieces that this makes needless. */
import { keyAfter, MiB } from "../core/bytes.ts";
import { Fault, must } from "../core/errors.ts";
import { END_OF_DATA } from "../kv/journal.ts";
import { type Kv, type Pair, transact } from "../kv/kv.ts";
import {
  checkpointStart,
  eraStart,
  type Ledger,
  Part,
  PIECES,
  readLedger,
  Seal,
  segmentsEndingAt,
  writeLedger,
} from "./mirror-format.ts";
import { readProgress, type Shipper } from "./mirror-log.ts";
import { foundingsOf, type Shelf, type Span } from "./mirror-shelf.ts";
import type { MetaHost } from "./namespace.ts";

const PAIRS_PER_PAGE = 256;
/** What a pair takes in a part, beside its key and value. */
const PAIR_OVERHEAD_BYTES = 9;
/** This much of a checkpoint may take a full disk's reserve, so that a small store's log is trimmed even then. */
const RESERVE_BYTES = MiB;

export interface CheckpointTools {
  readonly host: MetaHost;
  readonly kv: Kv;
  readonly shelf: Shelf;
  readonly shipper: Shipper;
  readonly pieceBytes: number;
}

/** Any number may run at once, and die or stall at any point. Only the last one begun can replace the one in force. */
export async function takeCheckpoint(tools: CheckpointTools, at = Math.floor(tools.host.clock.wall())): Promise<void> {
  const { host, kv, shelf, shipper } = tools;
  // An outdated store fails here, before it removes anything.
  await shipper.shipThrough(0);
  const foundings = foundingsOf(shelf.routing.current);
  const { ledger: start, head: from } = await transact(host, kv, async (transaction) => {
    const before = await readLedger(transaction);
    const ledger = { ...before, begun: before.begun + 1 };
    writeLedger(transaction, ledger);
    return { ...(await readProgress(transaction.snapshot)), ledger };
  });
  const { era, begun: checkpoint } = start;
  await shelf.remove(needless(start));

  const chains = new Set<number>();
  let bytes = 0;
  let parts = 0;
  for await (const pairs of partsOf(tools)) {
    const piece = await shelf.put(
      { kind: "part", era, checkpoint, index: parts++ },
      Part,
      pairs,
      bytes < RESERVE_BYTES,
    );
    chains.add(piece.chain);
    bytes += piece.length;
  }
  const { head: until } = await shipper.progress();
  await shipper.shipThrough(until);
  const seal = { from, until, parts, at, foundings };
  chains.add((await shelf.put({ kind: "seal", era, checkpoint }, Seal, seal, true)).chain);

  const sealed = await transact(host, kv, async (transaction) => {
    const before = await readLedger(transaction);
    if (before.begun !== checkpoint) throw new Fault("Closed", "another service began a later checkpoint");
    const ledger = {
      ...before,
      holders: before.holders.filter(({ last }) => last > from),
      checkpoint: { number: checkpoint, from, bytes, logged: start.logged, foundings, chains: [...chains] },
    };
    writeLedger(transaction, ledger);
    return ledger;
  });
  await shelf.remove(needless(sealed));
}

/** What a ledger makes needless stays so, however late it is removed. */
function needless({ era, begun, checkpoint }: Ledger): Span[] {
  const unfinished: Span = [checkpointStart(era, (checkpoint?.number ?? 0) + 1), checkpointStart(era, begun)];
  if (checkpoint === undefined) return [unfinished];
  return [
    unfinished,
    [PIECES, eraStart(era)],
    [eraStart(era), checkpointStart(era, checkpoint.number)],
    [segmentsEndingAt(era, 0), segmentsEndingAt(era, checkpoint.from + 1)],
  ];
}

/** Each page has a transaction of its own, and requests are served between pages. */
async function* partsOf({ host, kv, pieceBytes }: CheckpointTools): AsyncGenerator<Pair[]> {
  let part: Pair[] = [];
  let bytes = 0;
  for (let from = ""; ;) {
    const page = await transact(host, kv, ({ snapshot }) => snapshot.range(from, END_OF_DATA, PAIRS_PER_PAGE));
    for (const pair of page) {
      const size = pair.key.length + pair.value.length + PAIR_OVERHEAD_BYTES;
      if (bytes + size > pieceBytes && part.length > 0) {
        yield part;
        part = [];
        bytes = 0;
      }
      part.push(pair);
      bytes += size;
    }
    if (page.length < PAIRS_PER_PAGE) break;
    from = keyAfter(must(page.at(-1)).key);
    await new Promise<void>((resolve) => host.clock.defer(resolve));
  }
  if (part.length > 0) yield part;
}
