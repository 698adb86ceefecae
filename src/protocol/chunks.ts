/** What clients ask of chains. */
import { KiB, MiB } from "../core/bytes.ts";
import { bool, byteString, list, oneOf, optional, struct, u32, u53, union, type Value } from "../core/layout.ts";
import { method, ROLES } from "../rpc/method.ts";

export const MAX_CHUNK_SIZE = 64 * MiB;
export const MAX_KEY_LENGTH = 1536;
export const MAX_ATTRIBUTES_LENGTH = 16 * KiB;
/** For the changes and the conditions of one update, and the reads of one batch. */
export const MAX_BATCH_LENGTH = 1024;
/** For the reads of one batch, together. */
export const MAX_READ_BYTES = MAX_CHUNK_SIZE + 16 * MiB;
/** For the keys and attributes of one update, together. */
export const MAX_UPDATE_TEXT = 128 * KiB;
/** An update's `removeRange` changes take at most this many chunks between them, the first ones. */
export const MAX_RANGE_REMOVALS = 256;
/** Keys start with a byte that names their owner. Those below this one are the chain's own. */
export const FIRST_USER_KEY = "\x01";
/** Every key sorts before this one. */
export const END_OF_CHUNK_KEYS = "\xff";

/** A write or append takes the next segment of the request's bulk data. */
export const WireChange = union({
  write: { key: byteString, offset: u32, checksum: u32 },
  append: { key: byteString, checksum: u32 },
  /** Cuts a longer chunk. A shorter or absent one stays as it is. */
  truncate: { key: byteString, length: u32 },
  /** Zeroes what the chunk has of the range. An absent one stays absent. */
  punch: { key: byteString, offset: u32, length: u32 },
  /** Makes the range read as an error until it is written again. */
  lose: { key: byteString, offset: u32, length: u32 },
  attributes: { key: byteString, attributes: byteString },
  remove: { key: byteString },
  removeRange: { start: byteString, end: byteString },
  /** Keeps at `key` the highest generation given so far. */
  fence: { key: byteString, generation: u53 },
});
export type WireChange = Value<typeof WireChange>;

export const Condition = union({
  /** The chunk has this version, or is absent for `NO_VERSION`. Otherwise `ConditionFailed`. */
  version: { key: byteString, version: byteString },
  /** No fence at `key` is above this generation. Otherwise `StaleFile`. */
  generation: { key: byteString, generation: u53 },
});
export type Condition = Value<typeof Condition>;

/** Stored with the update, so that a retry gets the same answer. */
export const Outcome = union({
  done: {
    /** Where the last append began. */
    appendedAt: u32,
    /** A `removeRange` reached its limit, so chunks may remain. */
    more: bool,
  },
  refused: { code: oneOf(["ConditionFailed", "StaleFile", "FileTooLarge", "NoSpace"]) },
});
export type Outcome = Value<typeof Outcome>;

export const UpdateRequest = struct({
  chain: u32,
  chainVersion: u32,
  /** Names a client and one of its slots. A slot carries one update at a time. */
  slot: byteString,
  /** Rises with each update in the slot, and stays the same on a retry. */
  sequence: u53,
  /** A version that the chain had committed before this update was first sent. */
  floor: byteString,
  conditions: list(Condition),
  changes: list(WireChange),
  /** It may take the space that a full disk keeps back. For the few writes that deletes wait for. */
  fromReserve: optional(bool),
});
export type UpdateRequest = Value<typeof UpdateRequest>;

export const UpdateReply = struct({
  /** Absent if the chain's memory of slots does not reach back to the request's floor. Nothing was done now. */
  outcome: optional(Outcome),
  /** The floor for later updates. */
  committed: byteString,
  /** The chain remembers an outcome for at least this long. */
  memoryMs: u32,
});
export type UpdateReply = Value<typeof UpdateReply>;

export const update = method({
  id: 0x200,
  name: "update",
  roles: ROLES,
  request: UpdateRequest,
  response: UpdateReply,
});

export const READ_MODES = [
  "normal",
  /** Need not wait to learn whether a write under way has committed. */
  "relaxed",
  /** The target checks every page itself, and so finds damage to mend. */
  "verify",
] as const;

export const WireRead = struct({ chain: u32, key: byteString, offset: u32, length: u32, mode: oneOf(READ_MODES) });
export type WireRead = Value<typeof WireRead>;

export const ReadResult = struct({
  status: oneOf(["found", "absent", "NotServing", "Corrupt"]),
  length: u32,
  checksum: u32,
});
export type ReadResult = Value<typeof ReadResult>;

/** The reply has a result and a segment for each read. */
export const read = method({
  id: 0x201,
  name: "read",
  roles: ROLES,
  request: list(WireRead),
  response: list(ReadResult),
});

export const ChunkSummary = struct({ key: byteString, version: byteString, length: u32, attributes: byteString });
export type ChunkSummary = Value<typeof ChunkSummary>;

/** The first `limit` chunks with start <= key < end, as of one moment. */
export const listChunks = method({
  id: 0x202,
  name: "listChunks",
  roles: ROLES,
  request: struct({ chain: u32, start: byteString, end: byteString, limit: u32 }),
  response: list(ChunkSummary),
});
