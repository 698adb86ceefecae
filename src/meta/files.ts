/** Opening, syncing, truncating and closing files. */
import type { ByteString } from "../core/bytes.ts";
import { Fault } from "../core/errors.ts";
import { checkLength } from "../placement/stripe.ts";
import type * as Meta from "../protocol/meta.ts";
import { type Inode, MAX_LIST_LENGTH, type RequestOf, type ResponseOf } from "../protocol/meta.ts";
import { checkCount, checkSession, checkTime } from "./checks.ts";
import { addInode, type Birth } from "./inodes.ts";
import { checkNoAppender, leaseOf, setAppending } from "./leases.ts";
import { addHandle, afterCut, dropHandle, fileOf, saveOrRetire, setLength, withFile } from "./lifecycle.ts";
import { exists, isDirectory, type Namespace, withInode } from "./namespace.ts";
import { allowanceOf } from "./quotas.ts";
import { HandleRecord, handleKey, type InodeRecord } from "./records.ts";

/** Thrown out of a transaction that must run again once the file's cut is finished. */
export class CutPending {
  readonly inode: number;

  constructor(inode: number) {
    this.inode = inode;
  }
}

type OpenRequest = RequestOf<typeof Meta.open>;

export async function create(
  space: Namespace,
  request: RequestOf<typeof Meta.create>,
  birth: Birth,
): Promise<ResponseOf<typeof Meta.create>> {
  await space.checkVia(request.via);
  const [parent, entry] = await Promise.all([space.loadParent(request.parent), space.entry(request)]);
  let record: InodeRecord;
  if (entry === undefined) {
    record = addInode(space, parent, { ...request, type: "file" }, birth);
  } else {
    if (request.exclusive) throw exists(request.name);
    if (entry.type !== "file" && entry.type !== "directory") {
      throw new Fault("StaleFile", "the name now belongs to something that is not a regular file");
    }
    record = await loadFile(space, entry.id);
    if (request.truncate) record = await resize(space, record, 0, request.id.session, []);
  }
  const { id, handle } = request;
  if (handle !== undefined) record = addHandle(space, record, { session: id.session, handle, writes: true });
  return {
    inode: await forWriter(space, space.save(record)),
    parent: await space.describe(parent),
    created: entry === undefined,
  };
}

export async function openToRead(space: Namespace, request: OpenRequest): Promise<Inode> {
  await space.checkVia(request.via);
  return space.describe(settled(await space.load(request.inode)).inode);
}

export async function openToWrite(
  space: Namespace,
  request: OpenRequest,
  { id, handle, truncate, quiet }: NonNullable<OpenRequest["write"]>,
): Promise<Inode> {
  await space.checkVia(request.via);
  let record = await loadFile(space, request.inode);
  if (truncate) record = await resize(space, record, 0, id.session, quiet);
  return forWriter(space, space.save(addHandle(space, record, { session: id.session, handle, writes: true })));
}

export async function truncate(space: Namespace, request: RequestOf<typeof Meta.truncate>): Promise<Inode> {
  const record = await loadFile(space, request.inode);
  return forWriter(space, space.save(await resize(space, record, request.length, request.id.session, request.quiet)));
}

export async function sync(space: Namespace, request: RequestOf<typeof Meta.sync>): Promise<Inode> {
  const { id, handle, written, mtime } = request;
  checkCount(written, MAX_LIST_LENGTH, "reports of writes");
  checkTime(mtime);
  let record = settled(await fileWrittenBy(space, id.session, handle));
  const file = fileOf(record);
  let { length } = record.inode;
  for (const { generation, end } of written) {
    checkLength(file.layout, end);
    if (generation >= record.trimmedAt) length = Math.max(length, end);
    else space.host.metrics.count("meta_length_outdated");
  }
  if (mtime !== undefined || length > record.inode.length) {
    record = withInode(record, { length, mtime: mtime ?? space.now, ctime: space.now });
  }
  if (request.width !== undefined && request.width > file.width) {
    record = withFile(record, { width: Math.min(file.layout.stripe, Math.max(request.width, 2 * file.width)) });
  }
  if (request.sparse) record = withFile(record, { sparse: true });
  record = setAppending(record, id, handle, request.append === true);
  if (request.close) record = dropHandle(space, record, { session: id.session, handle, writes: true }, false);
  space.overdraws = true;
  const inode = saveOrRetire(space, record);
  if (request.close) return inode;
  return { ...(await forWriter(space, record, request.wanted)), lease: leaseOf(record, id.session) };
}

/** Resolves with the files. */
export async function release(space: Namespace, request: RequestOf<typeof Meta.release>): Promise<number[]> {
  const { session, handles } = request;
  checkSession(session);
  checkCount(handles, MAX_LIST_LENGTH, "handles");
  const files: number[] = [];
  // One at a time, since several may be on one file.
  for (const { handle, abandoned } of handles) {
    const held = await space.read(HandleRecord, handleKey(session, handle));
    if (held === undefined) continue;
    const record = await space.load(held.inode);
    saveOrRetire(space, dropHandle(space, record, { session, handle, writes: held.writes }, abandoned));
    files.push(held.inode);
  }
  return files;
}

async function forWriter(space: Namespace, record: InodeRecord, wanted?: number): Promise<Inode> {
  return { ...afterCut(record), allowance: await allowanceOf(space, record, wanted) };
}

async function resize(
  space: Namespace,
  record: InodeRecord,
  length: number,
  session: ByteString,
  quiet: readonly number[],
): Promise<InodeRecord> {
  checkCount(quiet, MAX_LIST_LENGTH, "handles");
  // The reply has the new generation, which an expired writer must not learn.
  const files = await Promise.all(Array.from(new Set(quiet), (handle) => fileWrittenBy(space, session, handle)));
  if (files.some(({ inode }) => inode.id !== record.inode.id))
    throw new Fault("BadHandle", "the handle is on another file");
  checkNoAppender(record, session);
  return setLength(space, record, length, fileOf(record).writers > files.length);
}

async function fileWrittenBy(space: Namespace, session: ByteString, handle: number): Promise<InodeRecord> {
  const held = await space.read(HandleRecord, handleKey(session, handle));
  if (held === undefined) {
    space.host.metrics.count("meta_handle_was_expired");
    throw new Fault("SessionExpired", "the file's handle expired while the cluster was out of reach; open it again");
  }
  if (!held.writes) throw new Fault("BadHandle", "the file is not open for writing");
  const record = await space.load(held.inode);
  if (held.generation < record.revokedAt) {
    throw new Fault("SessionExpired", "a chain of this file was abandoned while it was open; open it again");
  }
  return record;
}

async function loadFile(space: Namespace, id: number): Promise<InodeRecord> {
  const record = await space.load(id);
  if (record.inode.type === "directory") throw isDirectory();
  if (record.inode.type !== "file") throw new Fault("Invalid", "not a regular file");
  return settled(record);
}

export function settled(record: InodeRecord): InodeRecord {
  if (record.cut !== undefined) throw new CutPending(record.inode.id);
  return record;
}
