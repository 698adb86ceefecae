/** Every key and value that the metadata service stores. Numbers in keys are big-endian, so that they sort. */
import { type ByteString, ordered64, readOrdered } from "../core/bytes.ts";
import {
  bool,
  byteString,
  bytes,
  list,
  oneOf,
  optional,
  struct,
  text,
  u32,
  u53,
  union,
  type Value,
} from "../core/layout.ts";
import { FileLayout } from "../placement/stripe.ts";
import { Lock } from "../protocol/locks.ts";
import { INODE_TYPES, Inode, place, type RequestId } from "../protocol/meta.ts";
import { Caller } from "../protocol/trees.ts";

/** A u32, raised with any change to this file or to the layouts that it borrows. */
export const FORMAT_KEY = "FRMT";
export const FORMAT = 1;

/** Text: the id of the cluster whose chunks these files own. */
export const CLUSTER_KEY = "CLUS";

/** A u53: the first inode id that no service has reserved. */
export const NEXT_INODE_KEY = "NEXT";

const PREFIX_LENGTH = 4;
const NUMBER_LENGTH = 8;

/** The number that follows a key's prefix. */
export function leadingNumber(key: ByteString): number {
  return readOrdered(key, PREFIX_LENGTH, NUMBER_LENGTH);
}

/** The number that ends a key. */
export function trailingNumber(key: ByteString): number {
  return readOrdered(key, key.length - NUMBER_LENGTH, NUMBER_LENGTH);
}

/** Work on a file's chains that has been decided, and that any service may finish. See `cuts.ts`. */
export const Cut = struct({
  /** The file's generation afterwards. */
  generation: u53,
  /** Whether the bytes past the inode's present length go. If not, the chains are only fenced. */
  trims: bool,
  /** The file's length afterwards. */
  length: u53,
  /** It touches this many places of the stripe, the first ones. */
  places: u32,
  /** No chunk has this index or a higher one. */
  chunks: u32,
});
export type Cut = Value<typeof Cut>;

/** A file with no writer, no cut and not `ragged` has no byte past its length, on any chain. */
export const InodeRecord = struct({
  inode: Inode,
  /** The name at which it counts towards usage, or its last one. A directory has no other. */
  home: struct(place),
  /** How many items of the trash keep it alive. */
  trashed: u32,
  /** Present for a directory in the trash: when its item was made, and in which sweep. */
  removal: optional(struct({ at: u53, sweep: byteString })),
  /** How many handles keep it alive, writers included. */
  handles: u32,
  /** A symlink's. */
  target: byteString,
  /** The generation of the last cut that trimmed. What was written before it no longer sets the length. */
  trimmedAt: u53,
  /** Write handles opened at an earlier generation are refused: a chain was abandoned under them. */
  revokedAt: u53,
  /** A lost writer may have left bytes past the length, and the writers that remain keep them from being trimmed. */
  ragged: bool,
  /** This many places of the stripe may hold a fence. */
  fencedPlaces: u32,
  cut: optional(Cut),
  /** The queue for the append lease, if not empty. `sequence` is that of the last request to keep the place. */
  appenders: optional(list(struct({ session: byteString, handle: u53, sequence: u53 }))),
});
export type InodeRecord = Value<typeof InodeRecord>;

export const INODES = "INOD";
export const inodeKey = (inode: number): ByteString => INODES + ordered64(inode);

// What a directory's entries change lies beside its record and is written without being read, so creates never conflict.
/** A `Time`: when an entry last changed. It stands for mtime until that is set. */
export const entriesChangedKey = (directory: number): ByteString => `${inodeKey(directory)}t`;
/** A counter. */
export const subdirectoriesKey = (directory: number): ByteString => `${inodeKey(directory)}n`;

export const EntryRecord = struct({ id: u53, type: oneOf(INODE_TYPES) });
export type EntryRecord = Value<typeof EntryRecord>;

export const entryKey = (directory: number, name: ByteString): ByteString => `DENT${ordered64(directory)}${name}`;

/** Lists the names of an inode other than its home. The value is empty. */
export const otherNamesPrefix = (inode: number): ByteString => `LINK${ordered64(inode)}`;
export const otherNameKey = (inode: number, parent: number, name: ByteString): ByteString =>
  otherNamesPrefix(inode) + ordered64(parent) + name;

export function parseOtherNameKey(key: ByteString): { parent: number; name: ByteString } {
  const at = PREFIX_LENGTH + NUMBER_LENGTH;
  return { parent: readOrdered(key, at, NUMBER_LENGTH), name: key.slice(at + NUMBER_LENGTH) };
}

/** The value is the attribute's. The empty name holds a `byteString` of all the others, each with a zero byte. */
export const xattrKey = (inode: number, name: ByteString): ByteString => `XATR${ordered64(inode)}${name}`;

// Three counters for each measure of a directory's usage. See `usage.ts`.
export const MEASURES = { bytes: "b", inodes: "i" } as const;
export type Measure = keyof typeof MEASURES;
/** All that lies below it, bar what is still pending there. */
export const TOTAL = "SUMS";
/** For a directory with a quota: all that is pending below it. These sort just before the pending ones. */
export const RECENT = "USE0";
/** Changes to its own entries that no total has yet. */
export const PENDING = "USE1";
export type UsageCounter = typeof TOTAL | typeof RECENT | typeof PENDING;
export const usageKey = (counter: UsageCounter, directory: number, measure: Measure): ByteString =>
  counter + ordered64(directory) + MEASURES[measure];

/** A deleted name. `keptUntil` is zero for a directory whose time is up, and that waits for what was in it. */
export const TrashRecord = struct({
  ...place,
  inode: u53,
  removedAt: u53,
  keptUntil: u53,
  remover: u32,
  sweep: byteString,
});
export type TrashRecord = Value<typeof TrashRecord>;

export const TRASH = "GONE";
export const trashPrefix = (parent: number, name?: ByteString): ByteString =>
  TRASH + ordered64(parent) + (name === undefined ? "" : `${name}\0`);
export const trashKey = (parent: number, name: ByteString, removedAt: number): ByteString =>
  trashPrefix(parent, name) + ordered64(removedAt);

/** Lists the items of the trash in the order that they end. The value is empty. */
export const DUE = "DUES";
export const dueKey = (keptUntil: number, item: ByteString): ByteString => DUE + ordered64(keptUntil) + item;
export const itemOfDueKey = (key: ByteString): ByteString => key.slice(PREFIX_LENGTH + NUMBER_LENGTH);

/** A directory that is being emptied for `caller`. The entries up to `after` are done. */
export const Razing = struct({ caller: Caller, sweep: byteString, after: byteString });
export type Razing = Value<typeof Razing>;

export const RAZINGS = "RAZE";
export const razingKey = (directory: number): ByteString => RAZINGS + ordered64(directory);

/** The value is a random token, replaced at each sign of life. */
export const SESSIONS = "SESS";
export const sessionKey = (session: ByteString): ByteString => SESSIONS + session;

/** `generation` is the one that a writer was given when it opened the file. */
export const HandleRecord = struct({ inode: u53, writes: bool, generation: u53 });
export type HandleRecord = Value<typeof HandleRecord>;

export const handlesPrefix = (session: ByteString): ByteString => `HNDL${session}`;
export const handleKey = (session: ByteString, handle: number): ByteString =>
  handlesPrefix(session) + ordered64(handle);

/** One session's locks on one file, as of the request with this `sequence`. */
export const LockHolder = struct({ session: byteString, sequence: u53, locks: list(Lock), waits: list(Lock) });
export type LockHolder = Value<typeof LockHolder>;

export const lockHoldersPrefix = (inode: number): ByteString => `LOCK${ordered64(inode)}`;
export const lockHolderKey = (inode: number, session: ByteString): ByteString => lockHoldersPrefix(inode) + session;

/** Lists the files on which a session has a `LockHolder`. The value is empty. */
export const lockedPrefix = (session: ByteString): ByteString => `HELD${session}`;
export const lockedKey = (session: ByteString, inode: number): ByteString => lockedPrefix(session) + ordered64(inode);

/** Lists the files on which an owner has a wait. The value is empty. */
export const waitingPrefix = (session: ByteString, owner: bigint): ByteString => `WAIT${session}${owner}\0`;
export const waitingKey = (session: ByteString, owner: bigint, inode: number): ByteString =>
  waitingPrefix(session, owner) + ordered64(inode);

/** Lists the inodes that have a cut. The value is empty. */
export const CUTS = "CUTS";
export const cutKey = (inode: number): ByteString => CUTS + ordered64(inode);

/** What a deleted file may have left on the first `places` chains of its stripe. Its length spanned `chunks`. */
export const Garbage = struct({ layout: FileLayout, places: u32, chunks: u32, fenced: bool });
export type Garbage = Value<typeof Garbage>;

/** Two queues of `Garbage`: files whose chunks are still there, and those with only fences left. */
export const DELETED = "JUNK";
export const BURIED = "TOMB";
export type GarbageQueue = typeof DELETED | typeof BURIED;
export const garbageKey = (queue: GarbageQueue, queuedAtMs: number, inode: number): ByteString =>
  queue + ordered64(queuedAtMs) + ordered64(inode);

export const ResultRecord = union({ done: { response: bytes }, failed: { code: text, message: text } });
export type ResultRecord = Value<typeof ResultRecord>;

/** Oldest first, so that new results land together and old ones go as a range. */
export const RESULTS = "DONE";
export const resultKey = ({ issuedAt, session, sequence }: RequestId): ByteString =>
  RESULTS + ordered64(issuedAt) + session + ordered64(sequence);

/** A u53: results of requests issued before this time may have been swept. */
export const HORIZON_KEY = "HRZN";
