/**
 * The embedded engine. Any number of processes on one machine may open the same directory. Commits go to a log, and
 * each ended epoch of it is folded into LMDB. A snapshot is one of LMDB's with the later epochs on top.
 */
import { mkdir, open as openFile } from "node:fs/promises";
import { constants } from "node:os";
import { dirname } from "node:path";
import { open, type Transaction as ReadTransaction, type RootDatabase } from "lmdb";
import { type ByteString, fromByteString, MiB, toByteString } from "../core/bytes.ts";
import { expectFault, Fault, isFault } from "../core/errors.ts";
import { decode, encode, u53 } from "../core/layout.ts";
import { CommitLog } from "./commit-log.ts";
import { addRow } from "./journal.ts";
import { type Attempt, END_OF_KEYS, type Kv, type Pair } from "./kv.ts";
import { conflict, OptimisticAttempt, type Proposal, type Snapshot } from "./optimistic.ts";
import { changesIn, Overlay, type View } from "./overlay.ts";

const FORMAT_KEY = fromByteString(`${END_OF_KEYS}format`);
const FORMAT = "catena-kv 1";
/** A u53: how many epochs of the log LMDB holds. */
const FOLDED_KEY = fromByteString(`${END_OF_KEYS}folded`);
/** Address space only: the file grows as it fills, and a larger one is mapped again. */
const MAP_BYTES = 2 ** 34;
const MAX_READERS = 1024;
/** These bound how long one group of commits holds the loop. */
const MAX_GROUP = 256;
const MAX_GROUP_BYTES = MiB;
const MAX_WAITING = 16_384;
/** A try fails only by meeting a writer at the wrong instant, so this many in a row mean damage. */
const SNAPSHOT_TRIES = 100;

type Database = RootDatabase<Buffer, Buffer>;

export async function openLmdbKv(dir: string): Promise<Kv> {
  let database: Database | undefined;
  let log: CommitLog | undefined;
  try {
    await mkdir(dir, { recursive: true, mode: 0o700 });
    database = open<Buffer, Buffer>({
      path: dir,
      noSubdir: false,
      encoding: "binary",
      keyEncoding: "binary",
      mapSize: MAP_BYTES,
      maxReaders: MAX_READERS,
      // With it, a fold would be visible before its flush, and its part of the log reused too soon.
      overlappingSync: false,
      eventTurnBatching: false,
    });
    // A count would ignore the limit, and visit every key.
    const empty = [...database.getKeys({ limit: 1 })].length === 0;
    if (!empty) checkFormat(dir, database.get(FORMAT_KEY)?.toString());
    log = await CommitLog.open(dir, empty);
    await prepare(dir, database, log, empty);
    return new LmdbKv(dir, database, log);
  } catch (error) {
    await Promise.all([database?.close(), log?.close()]);
    if (isFault(error)) throw error;
    throw new Fault("DiskFailed", `cannot open the key-value store in ${dir}: ${(error as Error).message}`);
  }
}

function checkFormat(dir: string, format: string | undefined): void {
  if (format === FORMAT) return;
  throw new Fault(
    "WrongFormat",
    format === undefined
      ? `${dir} holds a database that is not Catena's; choose another directory`
      : `${dir} has the format "${format}" and this Catena reads "${FORMAT}"; upgrade Catena`,
  );
}

function prepare(dir: string, database: Database, log: CommitLog, empty: boolean): Promise<void> {
  return log.locked(async () => {
    // A fold needs no lock, but no file of the log is reused without it.
    database.resetReadTxn();
    if (!(await log.recover(foldedEpochs(database)))) throw damaged(dir);
    if (!empty) return;
    for (const path of [dir, dirname(dir)]) {
      const directory = await openFile(path, "r");
      await directory.sync().finally(() => directory.close());
    }
    await database.put(FORMAT_KEY, Buffer.from(FORMAT));
  });
}

interface Waiting {
  readonly proposal: Proposal;
  resolve(): void;
  reject(fault: Fault): void;
}

class LmdbKv implements Kv {
  readonly #dir: string;
  readonly #database: Database;
  readonly #log: CommitLog;
  readonly #waiting: Waiting[] = [];
  #writing: Promise<void> | undefined;
  /** Resolves with its failure, if any. */
  #folding: Promise<Fault | undefined> | undefined;
  #closed = false;
  /** Of the snapshots in use. */
  readonly #views = new Set<LmdbView>();

  constructor(dir: string, database: Database, log: CommitLog) {
    this.#dir = dir;
    this.#database = database;
    this.#log = log;
  }

  begin(): Attempt {
    if (this.#closed) throw closed();
    return new OptimisticAttempt(this.#snapshot(), this.#submit);
  }

  async close(): Promise<void> {
    if (this.#closed) return;
    this.#closed = true;
    await this.#writing;
    await this.#folding;
    for (const view of this.#views) view.release();
    await Promise.all([this.#database.close(), this.#log.close()]);
  }

  #snapshot(): Snapshot {
    const database = this.#database;
    for (let tries = 0; tries < SNAPSHOT_TRIES; tries++) {
      const transaction = database.useReadTransaction();
      if (this.#log.catchUp(foldedEpochs(database, transaction))) {
        const stored = new LmdbView(database, transaction, this.#views);
        let view: View = stored;
        for (const { tree } of this.#log.ended) view = new Overlay(view, tree);
        return { view: new Overlay(view, this.#log.tree), release: () => stored.release() };
      }
      transaction.done();
      database.resetReadTxn();
    }
    throw damaged(this.#dir);
  }

  readonly #submit = (proposal: Proposal): Promise<void> =>
    new Promise((resolve, reject) => {
      if (this.#closed) throw closed();
      if (this.#waiting.length >= MAX_WAITING) throw new Fault("Busy", "too many commits are waiting for the disk");
      this.#waiting.push({ proposal, resolve, reject });
      this.#writing ??= this.#writeGroups();
    });

  async #writeGroups(): Promise<void> {
    // Transactions that began together end within a few promises of each other, and can share the first flush.
    await new Promise((resolve) => process.nextTick(resolve));
    while (this.#waiting.length > 0) {
      const group = this.#takeGroup();
      try {
        const winners = await this.#log.locked(() => this.#commit(group));
        // Losers hear only now, so that their next snapshot has the winners in it.
        for (const each of group) winners.has(each) ? each.resolve() : each.reject(conflict());
      } catch (error) {
        for (const each of group) each.reject(expectFault(error));
      }
    }
    this.#writing = undefined;
  }

  #takeGroup(): Waiting[] {
    let count = 0;
    let bytes = 0;
    for (const { proposal } of this.#waiting) {
      bytes += proposal.bytes;
      if (++count === MAX_GROUP || bytes >= MAX_GROUP_BYTES) break;
    }
    return this.#waiting.splice(0, count);
  }

  async #commit(group: readonly Waiting[]): Promise<Set<Waiting>> {
    const log = this.#log;
    let snapshot = this.#snapshot();
    while (log.ended.length > 1) {
      snapshot.release();
      const failure = await this.#fold();
      if (failure !== undefined) throw failure;
      snapshot = this.#snapshot();
    }
    const draft = new Overlay(snapshot.view);
    const winners = new Set(group.filter(({ proposal }) => proposal.applyTo(draft)));
    addRow(draft, Date.now());
    snapshot.release();
    if (log.ended.length > 0) void this.#fold();
    if (draft.tree === undefined) return winners;
    await log.append(draft.tree).catch((error: NodeJS.ErrnoException) => {
      throw writeFault(error.code === "ENOSPC", error);
    });
    return winners;
  }

  #fold(): Promise<Fault | undefined> {
    this.#folding ??= this.#foldEnded().finally(() => {
      this.#database.resetReadTxn();
      this.#folding = undefined;
    });
    return this.#folding;
  }

  /** The library's thread takes LMDB's write lock, calls back on the loop, and then flushes without it. */
  async #foldEnded(): Promise<Fault | undefined> {
    const database = this.#database;
    const { ended } = this.#log;
    // A killed process's snapshot keeps pages from being reused until someone looks for it.
    database.readerCheck();
    try {
      await database.transaction(() => {
        for (const { epoch, tree } of ended) {
          if (epoch !== foldedEpochs(database)) continue;
          for (const { key, value } of changesIn(tree, "", END_OF_KEYS)) {
            if (value === undefined) database.removeSync(fromByteString(key));
            else database.putSync(fromByteString(key), value);
          }
          database.putSync(FOLDED_KEY, encode(u53, epoch + 1));
        }
      });
      return undefined;
    } catch (error) {
      // The library gives the cause of a failed commit as a promise that rejects. Any other error is a bug.
      const { commitError } = error as { commitError?: Promise<never> };
      if (commitError === undefined) throw error;
      const cause = await commitError.catch((reason: Error & { code?: number }) => reason);
      return writeFault(cause.code === constants.errno.ENOSPC, cause);
    }
  }
}

/** It is among `inUse` until it is released, which closing the store does too. */
class LmdbView implements View {
  readonly #inUse: Set<LmdbView>;
  readonly #database: Database;
  readonly #options: { readonly transaction: ReadTransaction };

  constructor(database: Database, transaction: ReadTransaction, inUse: Set<LmdbView>) {
    this.#database = database;
    this.#options = { transaction };
    this.#inUse = inUse.add(this);
  }

  release(): void {
    if (this.#inUse.delete(this)) this.#options.transaction.done();
  }

  get(key: ByteString): Buffer | undefined {
    if (!this.#inUse.has(this)) throw closed();
    return this.#database.get(fromByteString(key), this.#options);
  }

  *scan(start: ByteString, end: ByteString): Generator<Pair> {
    if (!this.#inUse.has(this)) throw closed();
    // LMDB has no empty key, not even to seek to.
    const span = { start: fromByteString(start || "\0"), end: fromByteString(end), ...this.#options };
    for (const { key, value } of this.#database.getRange(span)) yield { key: toByteString(key), value };
  }
}

function foldedEpochs(database: Database, transaction?: ReadTransaction): number {
  const value = database.get(FOLDED_KEY, { transaction });
  return value === undefined ? 0 : decode(u53, value);
}

function writeFault(full: boolean, cause: Error): Fault {
  return full
    ? new Fault("NoSpace", "the disk that holds the key-value store is full; free some space on it")
    : new Fault("CommitUnknown", `the key-value store cannot write (${cause.message}); is its disk full or failing?`);
}

function damaged(dir: string): Fault {
  return new Fault(
    "Corrupt",
    `the log in ${dir} has lost flushed commits; move the directory away and run "catena rebuild"`,
  );
}

function closed(): Fault {
  return new Fault("Closed", "the key-value store is closed");
}
