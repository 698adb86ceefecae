/** What the engine stores in its journal and its index. A change here needs a new `FORMAT_VERSION`. */
import { type ByteString, ordered32 } from "../core/bytes.ts";
import { checksum } from "../core/checksum.ts";
import { Fault } from "../core/errors.ts";
import {
  bool,
  byteString,
  bytes,
  decode,
  encode,
  type Layout,
  list,
  optional,
  struct,
  u8,
  u32,
  u53,
  union,
  type Value,
} from "../core/layout.ts";

const SUM_BYTES = 4;

/** A u32 count, then a u32 for each page. Every supported processor is little-endian. */
const sums: Layout<Uint32Array> = {
  write(out, values) {
    u32.write(out, values.length);
    const at = out.claim(values.byteLength);
    out.buffer.set(new Uint8Array(values.buffer, values.byteOffset, values.byteLength), at);
  },
  read(from) {
    const count = u32.read(from);
    const at = from.take(SUM_BYTES * count);
    const values = new Uint32Array(count);
    from.buffer.copy(new Uint8Array(values.buffer), 0, at, from.at);
    return values;
  },
};

/** New pages of a chunk. */
const Run = union({
  /** Written straight to the block, and perhaps not yet whole when the journal has this. */
  direct: { first: u32, sums },
  /** One page, which reaches the block at a checkpoint. */
  patch: { first: u32, sum: u32, data: bytes },
  zero: { first: u32, count: u32 },
  lost: { first: u32, count: u32 },
});
export type Run = Value<typeof Run>;

/** Turns one record of a chunk into the next, without reading any block. */
const Delta = struct({
  length: u32,
  /** The base's pages below this number stay, unless a run replaces them. Other pages are zeros. */
  kept: u32,
  block: optional(u53),
  /** The block is not the base's. */
  fresh: bool,
  extent: u32,
  /** Absent if they are the base's. */
  attributes: optional(byteString),
  runs: list(Run),
});
export type Delta = Value<typeof Delta>;

/** An edit without its data, which recovery takes from the chunk that the update leaves. */
const Outline = union({
  write: {
    offset: u32,
    length: u32,
    /** Bytes that fell on part of a lost page. They are in no block, but other replicas may need them. */
    stranded: list(struct({ offset: u32, data: bytes })),
  },
  truncate: { length: u32 },
  punch: { offset: u32, length: u32 },
  lose: { offset: u32, length: u32 },
  attributes: {},
  remove: {},
});
export type Outline = Value<typeof Outline>;

/** Without a delta, the chunk ends up absent. */
const LoggedChange = struct({ key: byteString, outlines: list(Outline), delta: optional(Delta) });
export type LoggedChange = Value<typeof LoggedChange>;

const updateFields = { version: byteString, changes: list(LoggedChange) };
const LoggedUpdate = struct(updateFields);
export type LoggedUpdate = Value<typeof LoggedUpdate>;

export const Entry = union({
  prepare: { chain: u32, ...updateFields },
  commit: { chain: u32 },
  discard: { chain: u32, after: byteString },
  restart: { chain: u32, committed: byteString },
  note: { chain: u32, note: bytes },
  install: { chain: u32, key: byteString, version: byteString, delta: optional(Delta) },
});
export type Entry = Value<typeof Entry>;

const JournalStart = struct({ file: u8, sequence: u53 });
export type JournalStart = Value<typeof JournalStart>;

/** Says which point of the journal the rest of the index describes. */
export const Checkpoint = struct({
  incarnation: byteString,
  restarts: u32,
  journal: JournalStart,
  /** The journal holds nothing later, so it need not be read. */
  closed: bool,
});
export type Checkpoint = Value<typeof Checkpoint>;

/** Pending updates are part of a checkpoint, so that a stalled chain does not pin the journal. */
export const TargetRecord = struct({ note: optional(bytes), committed: byteString, pending: list(LoggedUpdate) });

export const ChunkRecord = struct({
  version: byteString,
  length: u32,
  attributes: byteString,
  block: optional(u53),
  /** No version has used the block's pages from this number on, so they may be written in place. */
  extent: u32,
  /** Of each stored page, as far as the chunk reaches into it. */
  sums,
  /** A byte for each page. Absent if all are stored. */
  states: optional(bytes),
});
export type ChunkRecord = Value<typeof ChunkRecord>;

export const CHECKPOINT_KEY = "H";
export const BITMAP_PREFIX = "B";
export const CHUNK_PREFIX = "C";
export const TARGET_PREFIX = "T";

export const bitmapKey = (sizeClass: number, segment: number): ByteString =>
  BITMAP_PREFIX + String.fromCharCode(sizeClass) + ordered32(segment);
export const chunkKey = (chain: number, key: ByteString): ByteString => CHUNK_PREFIX + ordered32(chain) + key;
export const targetKey = (chain: number): ByteString => TARGET_PREFIX + ordered32(chain);

/** The index has no checksums of its own, so each value starts with one that covers it and its key. */
export function encodeValue<T>(key: ByteString, layout: Layout<T>, value: T): Buffer {
  const write: Layout<T>["write"] = (out) => {
    u32.write(out, 0);
    layout.write(out, value);
  };
  const encoded = encode({ write, read: layout.read }, value);
  encoded.writeUInt32LE(valueSum(key, encoded));
  return encoded;
}

export function decodeValue<T>(key: ByteString, layout: Layout<T>, encoded: Buffer): T {
  if (encoded.length < SUM_BYTES || encoded.readUInt32LE() !== valueSum(key, encoded)) {
    throw new Fault("Corrupt", "a record in its index is damaged");
  }
  return decode(layout, encoded, SUM_BYTES);
}

function valueSum(key: ByteString, encoded: Buffer): number {
  let seed = 0;
  for (let i = 0; i < key.length; i++) seed = (Math.imul(seed, 31) + key.charCodeAt(i) + 1) >>> 0;
  return checksum(encoded.subarray(SUM_BYTES), seed);
}
