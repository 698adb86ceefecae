/** The embedded engine. Any number of processes on one machine may open the same directory. */
import { mkdir, open as openFile } from "node:fs/promises";
import { constants } from "node:os";
import { dirname } from "node:path";
import { open, type Transaction as ReadTransaction, type RootDatabase } from "lmdb";
import { type ByteString, fromByteString, toByteString } from "../core/bytes.ts";
import { Fault } from "../core/errors.ts";
import { type Attempt, END_OF_KEYS, type Kv, type Pair } from "./kv.ts";
import { conflict, OptimisticAttempt, type Proposal, type Snapshot, type WritableView } from "./optimistic.ts";

const FORMAT_KEY = fromByteString(`${END_OF_KEYS}format`);
const FORMAT = "catena-kv 1";
/** Address space only: the file grows as it fills, and a larger one is mapped again. */
const MAP_BYTES = 2 ** 34;
const MAX_READERS = 1024;
/** Bounds how long one group holds the loop. */
const MAX_GROUP = 256;
const MAX_WAITING = 16_384;
/** A killed process's snapshot keeps pages from being reused until someone looks for it. */
const GROUPS_PER_READER_CHECK = 256;

type Database = RootDatabase<Buffer, Buffer>;

export async function openLmdbKv(dir: string): Promise<Kv> {
  const database = await openDatabase(dir);
  if (database.getKeysCount({ limit: 1 }) === 0) {
    await database.ifNoExists(FORMAT_KEY, () => database.put(FORMAT_KEY, Buffer.from(FORMAT)));
    for (const path of [dir, dirname(dir)]) await flushDirectory(path);
  }
  const format = database.get(FORMAT_KEY)?.toString();
  if (format !== FORMAT) {
    await database.close();
    throw new Fault(
      "WrongFormat",
      format === undefined
        ? `${dir} holds a database that is not Catena's; choose another directory`
        : `${dir} has the format "${format}" and this Catena reads "${FORMAT}"; upgrade Catena`,
    );
  }
  return new LmdbKv(database);
}

async function openDatabase(dir: string): Promise<Database> {
  try {
    await mkdir(dir, { recursive: true, mode: 0o700 });
    return open<Buffer, Buffer>({
      path: dir,
      noSubdir: false,
      encoding: "binary",
      keyEncoding: "binary",
      mapSize: MAP_BYTES,
      maxReaders: MAX_READERS,
      // With it, a commit is visible and resolves before its flush.
      overlappingSync: false,
      // Groups are formed here, and a lone commit should not wait for the next turn of the loop.
      eventTurnBatching: false,
    });
  } catch (error) {
    throw new Fault("DiskFailed", `cannot open the key-value store in ${dir}: ${(error as Error).message}`);
  }
}

async function flushDirectory(path: string): Promise<void> {
  const directory = await openFile(path, "r");
  await directory.sync().finally(() => directory.close());
}

interface Waiting {
  readonly proposal: Proposal;
  resolve(): void;
  reject(fault: Fault): void;
}

class LmdbKv implements Kv {
  readonly #database: Database;
  readonly #newest: LmdbView;
  readonly #waiting: Waiting[] = [];
  /** Present while groups are being written. */
  #writing: Promise<void> | undefined;
  #groups = 0;
  #closed = false;

  constructor(database: Database) {
    this.#database = database;
    this.#newest = new LmdbView(database, undefined);
  }

  begin(): Attempt {
    if (this.#closed) throw closed();
    // The library would keep its snapshot until a timer fires, and so miss other processes' commits.
    this.#database.resetReadTxn();
    return new OptimisticAttempt(new LmdbView(this.#database, this.#database.useReadTransaction()), this.#submit);
  }

  async close(): Promise<void> {
    if (this.#closed) return;
    this.#closed = true;
    await this.#writing;
    await this.#database.close();
  }

  readonly #submit = (proposal: Proposal): Promise<void> =>
    new Promise((resolve, reject) => {
      if (this.#closed) throw closed();
      if (this.#waiting.length >= MAX_WAITING) throw new Fault("Busy", "too many commits are waiting for the disk");
      this.#waiting.push({ proposal, resolve, reject });
      this.#writing ??= this.#writeGroups();
    });

  async #writeGroups(): Promise<void> {
    while (this.#waiting.length > 0) {
      if (++this.#groups % GROUPS_PER_READER_CHECK === 0) this.#database.readerCheck();
      await this.#writeGroup();
    }
    this.#writing = undefined;
  }

  /** The library's thread takes the write lock, calls back on the loop, and then flushes without it. */
  async #writeGroup(): Promise<void> {
    let group: Waiting[] | undefined;
    try {
      const winners = await this.#database.transaction(() => {
        group = this.#waiting.splice(0, MAX_GROUP);
        return new Set(group.filter(({ proposal }) => proposal.applyTo(this.#newest)));
      });
      // Losers hear only now, so that their next snapshot has the winners in it.
      for (const each of group ?? []) winners.has(each) ? each.resolve() : each.reject(conflict());
    } catch (error) {
      const fault = await commitFault(error);
      for (const each of group ?? this.#waiting.splice(0)) each.reject(fault);
    }
  }
}

/** Reads in a snapshot, or without one in the write transaction under way. */
class LmdbView implements Snapshot, WritableView {
  readonly #database: Database;
  readonly #options: { readonly transaction: ReadTransaction | undefined };

  constructor(database: Database, transaction: ReadTransaction | undefined) {
    this.#database = database;
    this.#options = { transaction };
  }

  get(key: ByteString): Buffer | undefined {
    return this.#database.get(fromByteString(key), this.#options);
  }

  range(start: ByteString, end: ByteString, limit: number): Pair[] {
    // LMDB has no empty key, not even to seek to.
    const span = { start: fromByteString(start || "\0"), end: fromByteString(end), limit, ...this.#options };
    return Array.from(this.#database.getRange(span), ({ key, value }) => ({ key: toByteString(key), value }));
  }

  put(key: ByteString, value: Buffer): void {
    this.#database.putSync(fromByteString(key), value);
  }

  remove(key: ByteString): void {
    this.#database.removeSync(fromByteString(key));
  }

  release(): void {
    this.#options.transaction?.done();
  }
}

/** The library gives the cause of a failed commit as a promise that rejects. Any other error is a bug. */
async function commitFault(error: unknown): Promise<Fault> {
  const { commitError } = error as { commitError?: Promise<never> };
  if (commitError === undefined) throw error;
  const cause = await commitError.catch((reason: Error & { code?: number }) => reason);
  return cause.code === constants.errno.ENOSPC
    ? new Fault("NoSpace", "the disk that holds the metadata is full; free some space on it")
    : new Fault("CommitUnknown", `the key-value store could not commit: ${cause.message}`);
}

function closed(): Fault {
  return new Fault("Closed", "the key-value store is closed");
}
