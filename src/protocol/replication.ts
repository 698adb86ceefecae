/** What the targets of a chain say to each other. Each message holds for one chain version only. */
import { bool, byteString, list, nothing, optional, struct, u32, u53, union, type Value } from "../core/layout.ts";
import { method } from "../rpc/method.ts";

const roles = ["storage"] as const;
const AT = { chain: u32, chainVersion: u32 };

/** Names one attachment of a target to its successor. Later ones compare greater. */
const LINK = { ...AT, link: byteString };

export const Attach = struct({ ...LINK, committed: byteString, pending: list(byteString) });
export type Attach = Value<typeof Attach>;

/** `room` is the least space that this target and those after it have for new data, as far as it knows. */
export const Attached = struct({ committed: byteString, last: byteString, room: u53 });
export type Attached = Value<typeof Attached>;

/**
 * Makes the successor's log a prefix of the sender's. Nothing else passes on a link before this is answered.
 * If the successor has committed an update that the sender lacks, the answer shows that, and no link is made.
 */
export const attach = method({ id: 0x300, name: "attach", roles, request: Attach, response: Attached });

/** Asks the predecessor to attach, as it cannot know that its successor has restarted. */
export const invite = method({ id: 0x301, name: "invite", roles, request: struct(AT), response: nothing });

export const WireEdit = union({
  /** Takes the next segment of the bulk data. `digest` is the checksum of its page sums. */
  write: { offset: u32, digest: u32 },
  truncate: { length: u32 },
  punch: { offset: u32, length: u32 },
  lose: { offset: u32, length: u32 },
  attributes: { attributes: byteString },
  remove: {},
});
export type WireEdit = Value<typeof WireEdit>;

export const Forward = struct({
  ...LINK,
  version: byteString,
  /** The update before it in the log, so that a lost message is noticed. */
  previous: byteString,
  committed: byteString,
  changes: list(struct({ key: byteString, base: byteString, edits: list(WireEdit) })),
});
export type Forward = Value<typeof Forward>;

/** A notice, sent before the sender's own flush. If it is lost or refused, the next `settle` fails. */
export const forward = method({ id: 0x302, name: "forward", roles, request: Forward, response: nothing });

export const Settle = struct({ ...LINK, version: byteString });
export type Settle = Value<typeof Settle>;

export const Settled = struct({ room: u53 });
export type Settled = Value<typeof Settled>;

/** Says that the log is durable up to `version` at the sender and all before it. Answered once that is committed. */
export const settle = method({ id: 0x303, name: "settle", roles, request: Settle, response: Settled });

export const Probed = struct({
  committed: byteString,
  /** The targets before it have said that their logs are durable up to here. */
  confirmed: byteString,
  /** It is the last writer, and has committed all that any earlier one may have. */
  authoritative: bool,
  /** On its own disk. */
  room: u53,
});
export type Probed = Value<typeof Probed>;

/** Any answer confirms that the target is at this chain version. */
export const probe = method({ id: 0x304, name: "probe", roles, request: struct(AT), response: Probed });

/** The source first commits up to the asker's `committed`, and then says how far it has got itself. */
const COPYING = { ...AT, committed: byteString };

/** `checksum` is absent for a damaged chunk. */
export const ChunkDigest = struct({ key: byteString, version: byteString, length: u32, checksum: optional(u32) });
export type ChunkDigest = Value<typeof ChunkDigest>;

export const DigestRequest = struct({ ...COPYING, start: byteString, limit: u32 });
export type DigestRequest = Value<typeof DigestRequest>;

export const DigestReply = struct({ committed: byteString, chunks: list(ChunkDigest) });
export type DigestReply = Value<typeof DigestReply>;

/** One page of a target's chunks, for a syncing target to compare. */
export const digest = method({ id: 0x305, name: "digest", roles, request: DigestRequest, response: DigestReply });

export const FetchRequest = struct({ ...COPYING, key: byteString, room: u32 });
export type FetchRequest = Value<typeof FetchRequest>;

export const FetchReply = struct({
  committed: byteString,
  chunk: union({
    absent: {},
    /** It needs more room than was offered. */
    longer: { length: u32 },
    /** The data is the reply's one segment. */
    image: { version: byteString, attributes: byteString, length: u32, checksum: u32, lost: list(u32) },
  }),
});
export type FetchReply = Value<typeof FetchReply>;

/** A whole chunk, verified at the source. */
export const fetchChunk = method({ id: 0x306, name: "fetchChunk", roles, request: FetchRequest, response: FetchReply });

/** A neighbour's heartbeat. It touches no disk, so silence means a dead node or a broken network. */
export const ping = method({ id: 0x307, name: "ping", roles, request: nothing, response: nothing });
