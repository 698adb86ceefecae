/** What clients ask of the metadata service about whole trees: their usage, their removal, and the trash. */
import {
  bool,
  byteString,
  list,
  nothing,
  oneOf,
  optional,
  struct,
  text,
  u32,
  u53,
  type Value,
} from "../core/layout.ts";
import { Changed, INODE_TYPES, metaMethod, place, Quota, RequestId } from "./meta.ts";

export const DEFAULT_TRASH_MS = 86_400_000;
export const MAX_TRASH_MS = 3650 * DEFAULT_TRASH_MS;
/** For the items of one `restore` or `purge`. */
export const MAX_TRASH_BATCH = 128;

/** No kernel sees what these requests reach, so the service checks permissions. `groups` includes the primary one. */
export const Caller = struct({ uid: u32, groups: list(u32) });
export type Caller = Value<typeof Caller>;
export const ROOT_CALLER: Caller = { uid: 0, groups: [0] };

/** What lies in a directory, at any depth. A file with several names counts at one of them. */
export const Usage = struct({ bytes: u53, inodes: u53 });
export type Usage = Value<typeof Usage>;

export const QuotaUsage = struct({ directory: u53, limit: Quota, used: Usage });
export type QuotaUsage = Value<typeof QuotaUsage>;

/** With `exact`, it counts every change made before. Otherwise `used` may be a second behind, and `quotas` are not. */
export const usage = metaMethod(
  0x428,
  "usage",
  struct({ inode: u53, exact: bool }),
  struct({
    /** Of any other inode than a directory, its own. */
    used: Usage,
    /** All that hold here, nearest first. */
    quotas: list(QuotaUsage),
    /** How long the trash keeps what is deleted here. */
    trashMs: u53,
  }),
);

/**
 * Takes a directory's name at once, and empties it in the background. It is refused if the first entries show one that
 * the caller may not remove. Any that turns up later is put back, with the directories that lead to it.
 */
export const removeTree = metaMethod(0x429, "removeTree", struct({ id: RequestId, ...place, caller: Caller }), Changed);

/** A deleted name. */
export const TrashItem = struct({
  /** Names it in `restore` and `purge`. */
  key: byteString,
  ...place,
  /** From the scope, without a slash in front. It follows the directories on it as they are moved. */
  path: byteString,
  inode: u53,
  type: oneOf(INODE_TYPES),
  /** Of a directory, what has yet to be moved to items of its own. */
  holds: Usage,
  uid: u32,
  /** In milliseconds since 1970. */
  removedAt: u53,
  /** A directory outstays this while any item was in it. */
  keptUntil: u53,
  /** The same for all that one process, or one `removeTree`, deleted. */
  sweep: byteString,
  /** Its directory went in the same sweep. */
  wentWithParent: bool,
});
export type TrashItem = Value<typeof TrashItem>;

/** Only items that were below `scope` exist for a request, and only those that the caller may reach and restore. */
const sight = { scope: u53, caller: Caller };

/** A page, which may be empty, in order of parent, name and time. Go on from `next` while there is one. */
export const listTrash = metaMethod(
  0x42a,
  "listTrash",
  struct({ ...sight, only: optional(struct({ parent: u53, name: optional(byteString) })), from: byteString }),
  struct({
    items: list(TrashItem),
    next: optional(byteString),
    /** Some tree is still being emptied into the trash. */
    filling: bool,
  }),
);

/** Gives each item its name back, or puts it at `to`. The directory must be there. The reply is in the same order. */
export const restore = metaMethod(
  0x42b,
  "restore",
  struct({ id: RequestId, ...sight, items: list(struct({ key: byteString, to: optional(struct(place)) })) }),
  list(struct({ refusal: optional(struct({ code: text, message: text })) })),
);

/** Ends those items that the caller owns. Resolves with how many these were. */
export const purge = metaMethod(
  0x42c,
  "purge",
  struct({ id: RequestId, ...sight, keys: list(byteString) }),
  struct({ purged: u32 }),
);

/** For a writer that met `NoSpace`: gives up some of the trash. Resolves with whether any chunks were removed. */
export const makeRoom = metaMethod(0x42d, "makeRoom", nothing, struct({ freed: bool }));
