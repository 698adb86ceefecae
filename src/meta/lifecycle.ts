/** What happens to a file as handles come and go and its length is set: when its chains must be cut, and when it dies. */
import { type ByteString, NO_BYTES } from "../core/bytes.ts";
import { must } from "../core/errors.ts";
import { checkLength, MAX_FILE_CHUNKS } from "../placement/stripe.ts";
import type { FileState, Inode } from "../protocol/meta.ts";
import { stopAppending } from "./leases.ts";
import { type Namespace, withInode } from "./namespace.ts";
import {
  type Cut,
  cutKey,
  DELETED,
  Garbage,
  garbageKey,
  HandleRecord,
  handleKey,
  type InodeRecord,
} from "./records.ts";

/** A cut holds the odd generation in between while it works. See `cuts.ts`. */
const GENERATION_STEP = 2;

export interface Handle {
  readonly session: ByteString;
  readonly handle: number;
  readonly writes: boolean;
}

export function fileOf(record: InodeRecord): FileState {
  return must(record.inode.file, "the inode is a file");
}

export function withFile(record: InodeRecord, changes: Partial<FileState>): InodeRecord {
  return withInode(record, { file: { ...fileOf(record), ...changes } });
}

export function addHandle(space: Namespace, record: InodeRecord, { session, handle, writes }: Handle): InodeRecord {
  space.keepAlive(session);
  const generation = afterCut(record).file?.generation ?? 0;
  space.write(HandleRecord, handleKey(session, handle), { inode: record.inode.id, writes, generation });
  const counted = { ...record, handles: record.handles + 1 };
  return writes ? withFile(counted, { writers: fileOf(record).writers + 1 }) : counted;
}

/** An `abandoned` writer may have left bytes past the length, and may yet send more. */
export function dropHandle(space: Namespace, before: InodeRecord, handle: Handle, abandoned: boolean): InodeRecord {
  space.kv.clear(handleKey(handle.session, handle.handle));
  const counted = { ...stopAppending(before, handle.session, handle.handle), handles: before.handles - 1 };
  if (!handle.writes) return counted;
  const { writers, contentVersion } = fileOf(before);
  const record = withFile(counted, { writers: writers - 1, contentVersion: contentVersion + 1 });
  if (!abandoned && !(record.ragged && writers === 1)) return record;

  // The other writers' unreported bytes cannot be told from the lost one's, so the trim waits for the last of them.
  const trims = writers === 1;
  space.host.metrics.count(trims ? "meta_lost_writer_trimmed" : "meta_lost_writer_fenced");
  return shutOutWriters(space, record, trims);
}

/** Fails every write handle that is open now, and takes what they have not reported. */
export function revokeWriters(space: Namespace, before: InodeRecord): InodeRecord {
  const record = shutOutWriters(space, before, true);
  return { ...record, appenders: undefined, revokedAt: must(record.cut).generation };
}

function shutOutWriters(space: Namespace, record: InodeRecord, trims: boolean): InodeRecord {
  const { length } = afterCut(record);
  return { ...beginCut(space, record, { trims, length, ...anywhere(record) }), ragged: !trims };
}

/** `otherWriters` says that someone may have written, or be writing, past the length. The file has no cut yet. */
export function setLength(space: Namespace, before: InodeRecord, length: number, otherWriters: boolean): InodeRecord {
  checkLength(fileOf(before).layout, length);
  const stamped = withInode(before, { length, mtime: space.now, ctime: space.now });
  const sparse = length > before.inode.length || (length > 0 && fileOf(before).sparse) || undefined;
  const record = withFile(stamped, { contentVersion: fileOf(before).contentVersion + 1, sparse });
  const known = !otherWriters && !before.ragged;
  if (known && length >= before.inode.length) return record;
  // What other writers have put below the new length is theirs to keep. What a lost one left must go first.
  const kept = otherWriters ? length : Math.min(length, before.inode.length);
  const cut = { trims: true, length, ...(known ? withinLength(before) : anywhere(before)) };
  return { ...beginCut(space, withInode(record, { length: kept }), cut), ragged: false };
}

/** The inode as it will be once its cut, if any, is finished. */
export function afterCut(record: InodeRecord): Inode {
  const { cut, inode } = record;
  if (cut === undefined) return inode;
  return { ...inode, length: cut.length, file: { ...fileOf(record), generation: cut.generation } };
}

/** Stores the record, or hands the file to the collector if neither a name, a handle nor the trash keeps it. */
export function saveOrRetire(space: Namespace, record: InodeRecord): Inode {
  const { inode, fencedPlaces } = record;
  if (inode.nlink > 0 || record.handles > 0 || record.trashed > 0) return space.save(record).inode;
  space.erase(inode);
  if (record.cut !== undefined) space.kv.clear(cutKey(inode.id));
  if (inode.file !== undefined && (inode.length > 0 || fencedPlaces > 0)) {
    const { places, chunks } = withinLength(record);
    space.write(Garbage, garbageKey(DELETED, Math.floor(space.host.clock.wall()), inode.id), {
      layout: inode.file.layout,
      places: Math.max(places, fencedPlaces),
      chunks,
      fenced: fencedPlaces > 0,
    });
  }
  return inode;
}

/** A cut that replaces an unfinished one reaches anywhere, so it does that one's work too. */
function beginCut(space: Namespace, record: InodeRecord, wanted: Omit<Cut, "generation">): InodeRecord {
  const { cut: unfinished } = record;
  if (unfinished !== undefined) space.host.metrics.count("meta_cut_replaced");
  const generation = (unfinished ?? fileOf(record)).generation + GENERATION_STEP;
  const trims = wanted.trims || unfinished?.trims === true;
  space.kv.set(cutKey(record.inode.id), NO_BYTES);
  return {
    ...record,
    trimmedAt: trims ? generation : record.trimmedAt,
    fencedPlaces: Math.max(record.fencedPlaces, wanted.places),
    cut: { ...wanted, generation, trims },
  };
}

type Extent = Pick<Cut, "places" | "chunks">;

function withinLength(record: InodeRecord): Extent {
  const { layout, width } = fileOf(record);
  const chunks = Math.ceil(record.inode.length / layout.chunkSize);
  return { places: Math.min(width, chunks), chunks };
}

function anywhere(record: InodeRecord): Extent {
  return { places: fileOf(record).width, chunks: MAX_FILE_CHUNKS };
}
