/** The stored format of the mirror: the second copy of an embedded store, which lies on the chains. */
import { type ByteString, ordered32, ordered64, prefixEnd, readOrdered } from "../core/bytes.ts";
import { checksum } from "../core/checksum.ts";
import { Fault, must } from "../core/errors.ts";
import {
  byteString,
  bytes,
  decode,
  encode,
  type Layout,
  list,
  optional,
  struct,
  u32,
  u53,
  type Value,
} from "../core/layout.ts";
import { Changes, END_OF_DATA } from "../kv/journal.ts";
import type { Reads, Transaction } from "../kv/kv.ts";

/** Raised with any change to this file or to the layouts that it borrows. */
export const MIRROR_FORMAT = 1;

// On the chains. A piece is a chunk that is written once, on any chain, and only ever with the same bytes.

export const PIECES = "K";
export const END_OF_PIECES = prefixEnd(PIECES);

/** A store that began empty. Its log needs no checkpoint to start from. Each rebuild begins a later era. */
export const FIRST_ERA = 0;

export type PieceName =
  /** Rows `first` to `last` of the store's journal. Segments may overlap. */
  | { readonly kind: "segment"; readonly era: number; readonly first: number; readonly last: number }
  /** Some of a checkpoint's keys and values. */
  | { readonly kind: "part"; readonly era: number; readonly checkpoint: number; readonly index: number }
  /** Written once a checkpoint's parts, and the log that completes them, are all there. */
  | { readonly kind: "seal"; readonly era: number; readonly checkpoint: number };

const CHECKPOINT_TAG = "C";
const SEGMENT_TAG = "L";
const SEAL_INDEX = 2 ** 32 - 1;
/** Where a key's fields start. */
const AT = { era: 1, tag: 9, number: 10, rest: 18 } as const;

export const eraStart = (era: number): ByteString => PIECES + ordered64(era);
export const checkpointStart = (era: number, checkpoint: number): ByteString =>
  eraStart(era) + CHECKPOINT_TAG + ordered64(checkpoint);
/** Segments sort by their last row, so that the outdated ones form a range. */
export const segmentsEndingAt = (era: number, last: number): ByteString =>
  eraStart(era) + SEGMENT_TAG + ordered64(last);

export function pieceKey(name: PieceName): ByteString {
  if (name.kind === "segment") return segmentsEndingAt(name.era, name.last) + ordered64(name.first);
  return checkpointStart(name.era, name.checkpoint) + ordered32(name.kind === "seal" ? SEAL_INDEX : name.index);
}

export function parsePieceKey(key: ByteString): PieceName {
  const era = readOrdered(key, AT.era, 8);
  const number = readOrdered(key, AT.number, 8);
  if (key[AT.tag] === SEGMENT_TAG) return { kind: "segment", era, first: readOrdered(key, AT.rest, 8), last: number };
  const index = readOrdered(key, AT.rest, 4);
  return index === SEAL_INDEX
    ? { kind: "seal", era, checkpoint: number }
    : { kind: "part", era, checkpoint: number, index };
}

/** Each is an encoded `Row` of the journal. */
export const Segment = list(bytes);
export const Part = Changes;

/** The parts were read while rows `from` + 1 to `until` were committed, so they are consistent only with those. */
export const Seal = struct({
  from: u53,
  until: u53,
  parts: u32,
  /** Milliseconds since 1970, at `from`. */
  at: u53,
  /** See `foundingsOf`. */
  foundings: u53,
});
export type Seal = Value<typeof Seal>;

/** The format stays first in every later one. */
const Envelope = struct({ format: u32, key: byteString, sum: u32, body: bytes });

export function wrap<T>(key: ByteString, layout: Layout<T>, value: T): Buffer {
  const body = encode(layout, value);
  return encode(Envelope, { format: MIRROR_FORMAT, key, sum: checksum(body), body });
}

export function unwrap<T>(key: ByteString, layout: Layout<T>, data: Buffer): T {
  const { format, key: written, sum, body } = decode(Envelope, data);
  if (format !== MIRROR_FORMAT) {
    const cause = `the second copy has format ${format} and this Catena reads ${MIRROR_FORMAT}`;
    throw new Fault("WrongFormat", `${cause}; upgrade Catena`);
  }
  if (written !== key || checksum(body) !== sum) throw new Fault("BadChecksum", "it does not match its checksum");
  return decode(layout, body);
}

// In the store, outside what is mirrored.

const Checkpoint = struct({
  number: u53,
  from: u53,
  bytes: u53,
  /** The ledger's `logged`, at `from`. */
  logged: u53,
  foundings: u53,
  chains: list(u32),
});

/** What the services that share a store have put on the chains. */
const Ledger = struct({
  era: u53,
  /** The rows up to this one are on the chains, and gone from the journal. */
  shipped: u53,
  /** About how much space all of this era's segments have taken. */
  logged: u53,
  /** The chains that have segments which are still needed, with the last row of each. The latest comes last. */
  holders: list(struct({ chain: u32, last: u53 })),
  /** The number of the last checkpoint that was begun. No earlier one may finish. */
  begun: u53,
  /** The last that was sealed. Without one, this era cannot be rebuilt from. */
  checkpoint: optional(Checkpoint),
});
export type Ledger = Value<typeof Ledger>;

export const LEDGER_KEY = `${END_OF_DATA}ledger`;

export async function readLedger(reads: Reads): Promise<Ledger> {
  return decode(Ledger, must(await reads.get(LEDGER_KEY), "the store is mirrored"));
}

export function writeLedger(transaction: Transaction, ledger: Ledger): void {
  transaction.set(LEDGER_KEY, encode(Ledger, ledger));
}
