/**
 * Moves the journal's rows to the chains. Every service does, with no leader: a row never changes, and a segment starts
 * only after rows that have arrived. So the log has no gap, and a slow or stale shipper only adds a duplicate.
 */
import { PAGE_SIZE } from "../core/checksum.ts";
import { expectFault, Fault } from "../core/errors.ts";
import { dropRows, lastRow, readRows } from "../kv/journal.ts";
import { type Kv, type Reads, transact } from "../kv/kv.ts";
import { type Ledger, readLedger, Segment, segmentsEndingAt, writeLedger } from "./mirror-format.ts";
import type { Piece, Shelf } from "./mirror-shelf.ts";
import type { MetaHost } from "./namespace.ts";

const ROWS_PER_READ = 16;

export interface Progress {
  readonly ledger: Ledger;
  /** The journal's last row. */
  readonly head: number;
}

export class Shipper {
  /** Set for good if the chains have rows that this store never had. */
  outdated: Fault | undefined;
  readonly #host: MetaHost;
  readonly #kv: Kv;
  readonly #shelf: Shelf;
  readonly #pieceBytes: number;
  #compared = false;
  #step: Promise<number> | undefined;
  /** Those who wait for a segment need not wait for the ledger too. */
  #recording: Promise<unknown> = Promise.resolve();

  constructor(host: MetaHost, kv: Kv, shelf: Shelf, pieceBytes: number) {
    this.#host = host;
    this.#kv = kv;
    this.#shelf = shelf;
    this.#pieceBytes = pieceBytes;
  }

  progress(): Promise<Progress> {
    return transact(this.#host, this.#kv, ({ snapshot }) => readProgress(snapshot));
  }

  /** Resolves once the rows up to this one are on the chains. Callers share the work, and its failure. */
  async shipThrough(row: number): Promise<void> {
    for (let shipped = -1; shipped < row;) {
      this.#step ??= this.#shipSegment().finally(() => {
        this.#step = undefined;
      });
      shipped = await this.#step;
    }
  }

  /** Resolves once the ledger has all that was shipped, or could not be written. */
  async recorded(): Promise<void> {
    await this.#recording;
  }

  async #shipSegment(): Promise<number> {
    await this.#recording;
    if (!this.#compared) await this.#compare();
    const { ledger, rows } = await transact(this.#host, this.#kv, async ({ snapshot }) => {
      const progress = await readProgress(snapshot);
      return { ledger: progress.ledger, rows: await this.#nextRows(snapshot, progress) };
    });
    const last = ledger.shipped + rows.length;
    if (rows.length === 0) return last;
    const name = { kind: "segment", era: ledger.era, first: ledger.shipped + 1, last } as const;
    // Deletes wait for the log, so a full disk must take it too.
    const piece = await this.#shelf.put(name, Segment, rows, true);
    this.#recording = this.#record(piece, last).catch(expectFault);
    return last;
  }

  async #nextRows(reads: Reads, { ledger, head }: Progress): Promise<Buffer[]> {
    const rows: Buffer[] = [];
    for (let bytes = 0; ledger.shipped + rows.length < head;) {
      for (const row of await readRows(reads, ledger.shipped + rows.length + 1, ROWS_PER_READ)) {
        bytes += row.length;
        if (bytes > this.#pieceBytes && rows.length > 0) return rows;
        rows.push(row);
      }
    }
    return rows;
  }

  #record({ chain, length }: Piece, last: number): Promise<void> {
    return transact(this.#host, this.#kv, async (transaction) => {
      const ledger = await readLedger(transaction);
      if (ledger.shipped >= last) return;
      dropRows(transaction, ledger.shipped + 1, last);
      const holders = [...ledger.holders.filter((holder) => holder.chain !== chain), { chain, last }];
      const logged = ledger.logged + Math.max(length, PAGE_SIZE);
      writeLedger(transaction, { ...ledger, shipped: last, logged, holders });
    });
  }

  /** A store that was emptied, or restored from a backup, would ship other rows under numbers that are taken. */
  async #compare(): Promise<void> {
    if (this.outdated !== undefined) throw this.outdated;
    const { ledger, head: before } = await this.progress();
    const asked = this.#shelf.readable.length > 0;
    const later = await this.#shelf.firstFrom(segmentsEndingAt(ledger.era, before + 1));
    // Another service may have shipped more meanwhile.
    const { head } = await this.progress();
    if (later.some((name) => name.era > ledger.era || (name.kind === "segment" && name.last > head))) {
      const fix = 'stop the cluster, move the store away and run "catena rebuild"';
      this.outdated = new Fault("Busy", `the metadata store is older than its second copy; ${fix}`);
      throw this.outdated;
    }
    if (!asked) throw new Fault("NotServing", "no chain is serving; start the storage nodes");
    this.#shelf.home = ledger.holders.at(-1)?.chain ?? this.#shelf.home;
    this.#compared = true;
  }
}

export async function readProgress(reads: Reads): Promise<Progress> {
  return { ledger: await readLedger(reads), head: await lastRow(reads) };
}
