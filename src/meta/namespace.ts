import { type ByteString, decodeUtf8, fromByteString } from "../core/bytes.ts";
import { Fault, must } from "../core/errors.ts";
import { decode, encode, type Layout } from "../core/layout.ts";
import { type Reads, readCounter, type Transaction } from "../kv/kv.ts";
import { type Inode, MAX_PATH_STEPS, ROOT_INODE, type Step, Time, timeFromMs } from "../protocol/meta.ts";
import type { Host } from "../sys/host.ts";
import { checkCount, checkName, checkSession } from "./checks.ts";
import {
  EntryRecord,
  entriesChangedKey,
  entryKey,
  InodeRecord,
  inodeKey,
  sessionKey,
  subdirectoriesKey,
  xattrKey,
} from "./records.ts";

export type MetaHost = Pick<Host, "clock" | "random" | "log" | "metrics">;

export interface Place {
  readonly parent: number;
  readonly name: ByteString;
}

const TOKEN_LENGTH = 8;

/** Inodes and entries, as one transaction sees them. What it reads to decide on causes conflicts. */
export class Namespace {
  readonly host: MetaHost;
  readonly kv: Transaction;
  /** By inode, each that was read as it was stored, and as it is now. */
  readonly inodes = new Map<number, { readonly before: InodeRecord | undefined; after: InodeRecord | undefined }>();
  changedInodes = false;
  /** Lets it pass a quota, for bytes that are already on the chains. */
  overdraws = false;
  #now: Time | undefined;

  constructor(host: MetaHost, kv: Transaction) {
    this.host = host;
    this.kv = kv;
  }

  /** The same throughout the transaction. */
  get now(): Time {
    this.#now ??= timeFromMs(this.host.clock.wall());
    return this.#now;
  }

  async read<T>(layout: Layout<T>, key: ByteString, from: Reads = this.kv): Promise<T | undefined> {
    const value = await from.get(key);
    return value === undefined ? undefined : decode(layout, value);
  }

  write<T>(layout: Layout<T>, key: ByteString, value: T): void {
    this.kv.set(key, encode(layout, value));
  }

  /** Also finds one that only the trash keeps. An inode that is not new must come from here before it is saved. */
  async find(id: number): Promise<InodeRecord | undefined> {
    if (!this.inodes.has(id)) {
      const value = await this.kv.get(inodeKey(id));
      const before = value && decode(InodeRecord, value);
      if (!this.inodes.has(id)) this.inodes.set(id, { before, after: before });
    }
    return this.inodes.get(id)?.after;
  }

  async load(id: number): Promise<InodeRecord> {
    const record = await this.find(id);
    if (record === undefined || (record.inode.nlink === 0 && record.handles === 0)) throw deleted();
    return record;
  }

  /** As stored, and without conflict. It must exist. */
  async peek(id: number): Promise<InodeRecord> {
    return must(await this.read(InodeRecord, inodeKey(id), this.kv.snapshot));
  }

  async loadDirectory(id: number): Promise<Inode> {
    const { inode } = await this.load(id);
    if (inode.type !== "directory") throw notDirectory();
    return inode;
  }

  /** For a change to its entries, which must not land in a tree that has been removed. */
  async loadParent(id: number): Promise<Inode> {
    const inode = await this.loadDirectory(id);
    if ((await this.lineage(id)).some(({ removal }) => removal !== undefined)) throw deleted();
    return inode;
  }

  /** A directory and all above it, nearest first, whether in the trash or not. Empty if it is gone for good. */
  async lineage(directory: number): Promise<InodeRecord[]> {
    const records: InodeRecord[] = [];
    for (let at = await this.find(directory); at !== undefined;) {
      records.push(at);
      at = at.inode.id === ROOT_INODE ? undefined : await this.find(at.home.parent);
    }
    return records;
  }

  save(record: InodeRecord): InodeRecord {
    this.write(InodeRecord, inodeKey(record.inode.id), record);
    this.#note(record.inode.id, record);
    return record;
  }

  /** Drops an inode's record, and the keys that go with it. */
  erase({ id, type, xattrBytes }: Inode): void {
    this.kv.clear(inodeKey(id));
    this.#note(id, undefined);
    if (xattrBytes > 0) this.kv.clearRange(xattrKey(id, ""), xattrKey(id + 1, ""));
    if (type === "directory") for (const key of [entriesChangedKey(id), subdirectoriesKey(id)]) this.kv.clear(key);
  }

  /** Completes a stored inode for a client: a directory's times and link count lie outside its record. */
  async describe(inode: Inode): Promise<Inode> {
    if (inode.type !== "directory" || inode.nlink === 0) return inode;
    const [changed, subdirectories] = await Promise.all([
      this.read(Time, entriesChangedKey(inode.id), this.kv.snapshot),
      this.kv.snapshot.get(subdirectoriesKey(inode.id)),
    ]);
    const nlink = inode.nlink + readCounter(subdirectories);
    return { ...inode, nlink, mtime: changed ?? inode.mtime, ctime: later(inode.ctime, changed ?? inode.ctime) };
  }

  async entry({ parent, name }: Place): Promise<EntryRecord | undefined> {
    checkName(name);
    return this.read(EntryRecord, entryKey(parent, name));
  }

  /** The inode that has this name. */
  async loadNamed(place: Place): Promise<InodeRecord> {
    const entry = await this.entry(place);
    if (entry !== undefined) return this.load(entry.id);
    await this.loadDirectory(place.parent);
    throw notFound(place.name);
  }

  addEntry({ parent, name }: Place, { id, type }: Inode): void {
    this.write(EntryRecord, entryKey(parent, name), { id, type });
    this.#entriesChanged(parent, type === "directory" ? 1 : 0);
  }

  removeEntry({ parent, name }: Place, { type }: Inode): void {
    this.kv.clear(entryKey(parent, name));
    this.#entriesChanged(parent, type === "directory" ? -1 : 0);
  }

  /** Fails unless the entries that a client has cached still stand. */
  async checkVia(via: readonly Step[]): Promise<void> {
    checkCount(via, MAX_PATH_STEPS, "path steps");
    const entries = await Promise.all(via.map((step) => this.entry(step)));
    if (entries.every((entry, i) => entry?.id === must(via[i]).inode)) return;
    this.host.metrics.count("meta_stale_path");
    throw new Fault("StaleFile", "the path has changed; look it up again");
  }

  /** Writes without reading, so that a session's requests do not conflict with each other. */
  keepAlive(session: ByteString): void {
    checkSession(session);
    this.kv.set(sessionKey(session), fromByteString(this.host.random.bytes(TOKEN_LENGTH)));
  }

  #note(id: number, after: InodeRecord | undefined): void {
    this.changedInodes = true;
    this.inodes.set(id, { before: this.inodes.get(id)?.before, after });
  }

  #entriesChanged(directory: number, subdirectories: number): void {
    this.write(Time, entriesChangedKey(directory), this.now);
    if (subdirectories !== 0) this.kv.add(subdirectoriesKey(directory), subdirectories);
  }
}

export function withInode(record: InodeRecord, changes: Partial<Inode>): InodeRecord {
  return { ...record, inode: { ...record.inode, ...changes } };
}

function later(a: Time, b: Time): Time {
  return (a.seconds - b.seconds || a.nanos - b.nanos) > 0 ? a : b;
}

/** Quoted, so that a name with a line break still gives a message of one line. */
export function quoted(name: ByteString): string {
  return JSON.stringify(decodeUtf8(name));
}

export const notFound = (name: ByteString): Fault => new Fault("NotFound", `${quoted(name)} does not exist`);
export const exists = (name: ByteString): Fault => new Fault("Exists", `${quoted(name)} already exists`);
export const notDirectory = (): Fault => new Fault("NotDirectory", "not a directory");
export const isDirectory = (): Fault => new Fault("IsDirectory", "is a directory");
export const notEmpty = (): Fault => new Fault("NotEmpty", "the directory is not empty");
const deleted = (): Fault => new Fault("StaleFile", "the file or directory has been deleted");
