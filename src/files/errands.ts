/**
 * What a user may ask about a directory beyond POSIX. The library performs these itself, and a mount performs them for
 * its callers. None reaches outside the inode that it is made on.
 */
import type { ByteString } from "../core/bytes.ts";
import { Fault, must } from "../core/errors.ts";
import {
  bool,
  byteString,
  type Layout,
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
import { mayList, owns } from "../protocol/access.ts";
import { DirectoryLayout, INODE_TYPES, type Inode } from "../protocol/meta.ts";
import { type Caller, QuotaUsage, Usage } from "../protocol/trees.ts";
import type { AttributeChanges, FileClient } from "./client.ts";

/** Who an errand is performed for, and where. */
export interface Mandate {
  readonly client: FileClient;
  readonly inode: number;
  readonly caller: Caller;
  readonly maySetQuotas: boolean;
  /** Hears of each inode that has changed. */
  readonly onChanged: (inode: number) => void;
}

export interface Errand<Request, Response> {
  readonly name: string;
  readonly request: Layout<Request>;
  readonly response: Layout<Response>;
  /** The paths, from the inode, at or below which it changes something. Absent for one that only reads. */
  changes?(request: Request): readonly ByteString[];
  perform(mandate: Mandate, request: Request): Promise<Response>;
}

const errand = <Request, Response>(declared: Errand<Request, Response>) => declared;
const onlyItself = (): ByteString[] => [];

/** Absent leaves a setting as it is. Present without a value clears it. */
const Setting = optional(struct({ value: optional(u53) }));

export const measure = errand({
  name: "measure",
  request: nothing,
  response: Usage,
  async perform({ client, inode, caller }) {
    const found = await client.getattr(inode);
    if (found.type === "directory" && !mayList(caller, found)) throw new Fault("AccessDenied", "permission denied");
    return (await client.trees.measure(inode, true)).used;
  },
});

export const describe = errand({
  name: "describe",
  request: nothing,
  response: struct({
    layout: optional(DirectoryLayout),
    quotas: list(QuotaUsage),
    trashMs: u53,
    inheritsTrash: bool,
  }),
  async perform({ client, inode }) {
    const [{ file, directory }, measured] = await Promise.all([
      client.getattr(inode),
      client.trees.measure(inode, false),
    ]);
    return { ...measured, layout: (file ?? directory)?.layout, inheritsTrash: directory?.trashMs === undefined };
  },
});

export const setLayout = errand({
  name: "setLayout",
  request: struct({ table: optional(u32), chunkSize: optional(u32), stripe: optional(u32) }),
  response: nothing,
  changes: onlyItself,
  async perform(mandate, wanted) {
    const { layout } = must((await ownDirectory(mandate)).directory);
    const { table = layout.table, chunkSize = layout.chunkSize, stripe = layout.stripe } = wanted;
    return change(mandate, { layout: { table, chunkSize, stripe } });
  },
});

export const setQuota = errand({
  name: "setQuota",
  request: struct({ bytes: Setting, inodes: Setting }),
  response: nothing,
  changes: onlyItself,
  async perform(mandate, { bytes, inodes }) {
    if (!mandate.maySetQuotas) throw new Fault("NotPermitted", "only root or the user who made the mount may");
    const old = must((await directoryOf(mandate)).directory).quota;
    const quota = { bytes: bytes ? bytes.value : old?.bytes, inodes: inodes ? inodes.value : old?.inodes };
    return change(mandate, { quota });
  },
});

export const setTrashTime = errand({
  name: "setTrashTime",
  request: struct({ ms: optional(u53) }),
  response: nothing,
  changes: onlyItself,
  async perform(mandate, trash) {
    await ownDirectory(mandate);
    return change(mandate, { trash });
  },
});

export const removeTree = errand({
  name: "removeTree",
  request: struct({ name: byteString }),
  response: nothing,
  changes: ({ name }) => [name],
  async perform({ client, inode, caller, onChanged }, { name }) {
    const removed = await client.trees.remove({ parent: inode, name }, caller);
    for (const { id } of [removed.parent, removed.inode]) onChanged(id);
    return undefined;
  },
});

const Deleted = struct({
  path: byteString,
  inode: u53,
  type: oneOf(INODE_TYPES),
  holds: Usage,
  uid: u32,
  removedAt: u53,
  keptUntil: u53,
});

export const listTrash = errand({
  name: "listTrash",
  request: struct({ path: byteString, each: bool }),
  response: struct({ items: list(Deleted), omitted: u53 }),
  perform: ({ client, inode, caller }, { path, each }) => client.trash(inode, caller).latest(path, each),
});

export const restore = errand({
  name: "restore",
  request: struct({ path: byteString, to: optional(byteString), inode: optional(u53), since: optional(u53) }),
  response: struct({
    count: u53,
    refused: u53,
    firstRefusal: optional(struct({ path: byteString, message: text })),
    passedOver: u53,
  }),
  changes: ({ path, to }) => (to === undefined ? [path] : [path, to]),
  perform: ({ client, inode, caller, onChanged }, { path, ...options }) =>
    client.trash(inode, caller).restore(path, { ...options, onChanged }),
});

export const emptyTrash = errand({
  name: "emptyTrash",
  request: struct({ path: byteString }),
  response: u53,
  changes: ({ path }) => [path],
  perform: ({ client, inode, caller }, { path }) => client.trash(inode, caller).empty(path),
});

export const ERRANDS: readonly Errand<unknown, unknown>[] = [
  measure,
  describe,
  setLayout,
  setQuota,
  setTrashTime,
  removeTree,
  listTrash,
  restore,
  emptyTrash,
];

export type Description = Value<typeof describe.response>;

async function directoryOf({ client, inode }: Mandate): Promise<Inode> {
  const found = await client.getattr(inode);
  if (found.type !== "directory") throw new Fault("NotDirectory", "only a directory has this setting");
  return found;
}

async function ownDirectory(mandate: Mandate): Promise<Inode> {
  const found = await directoryOf(mandate);
  if (!owns(mandate.caller, found)) throw new Fault("NotPermitted", "only the directory's owner or root may");
  return found;
}

async function change({ client, inode, onChanged }: Mandate, changes: AttributeChanges): Promise<undefined> {
  await client.setattr(inode, changes);
  onChanged(inode);
}
