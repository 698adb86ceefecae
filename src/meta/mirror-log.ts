/**
 * Moves the journal's rows to the chains. Every service does, with no leader: a row never changes, and a segment starts
 * only after rows that have arrived. So the log has no gap, and a slow or stale shipper only adds a duplicate.
 */
import { PAGE_SIZE } from "../core/checksum.ts";
import { expectFault, Fault } from "../core/errors.ts";
import { dropRows, lastRow, readRows } from "../kv/journal.ts";
import { type Kv, type Reads, transact } from "../kv/kv.ts";
import {
  checkpointStart,
  END_OF_PIECES,
  type Ledger,
  readLedger,
  Segment,
  segmentsEndingAt,
  writeLedger,
} from "./mirror-format.ts";
import type { Piece, Shelf } from "./mirror-shelf.ts";
import type { MetaHost } from "./namespace.ts";

const ROWS_PER_READ = 16;

export interface Progress {
  readonly ledger: Ledger;
  /** The journal's last row. */
  readonly head: number;
}

interface Shipment {
  readonly piece: Piece;
  readonly last: number;
}

export class Shipper {
  /** Set for good if the chains have rows that this store never had. */
  outdated: Fault | undefined;
  readonly #host: MetaHost;
  readonly #kv: Kv;
  readonly #shelf: Shelf;
  readonly #pieceBytes: number;
  /** The chains on which it has found nothing that the store never had. */
  readonly #compared = new Set<number>();
  /** Oldest first: what it has shipped and the ledger lacks. A store whose disk is full takes no entry. */
  readonly #unrecorded: Shipment[] = [];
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
    await this.#compare();
    const { era, shipped, rows } = await transact(this.#host, this.#kv, async ({ snapshot }) => {
      const { ledger, head } = await readProgress(snapshot);
      const shipped = Math.max(ledger.shipped, this.#unrecorded.at(-1)?.last ?? 0);
      return { era: ledger.era, shipped, rows: await this.#nextRows(snapshot, shipped, head) };
    });
    const last = shipped + rows.length;
    if (rows.length > 0) {
      // Deletes wait for the log, so a full disk must take it too.
      const piece = await this.#shelf.put({ kind: "segment", era, first: shipped + 1, last }, Segment, rows, true);
      this.#unrecorded.push({ piece, last });
    }
    this.#recording = this.#recordAll().catch(expectFault);
    return last;
  }

  async #nextRows(reads: Reads, shipped: number, head: number): Promise<Buffer[]> {
    const rows: Buffer[] = [];
    for (let bytes = 0; shipped + rows.length < head;) {
      for (const row of await readRows(reads, shipped + rows.length + 1, ROWS_PER_READ)) {
        bytes += row.length;
        if (bytes > this.#pieceBytes && rows.length > 0) return rows;
        rows.push(row);
      }
    }
    return rows;
  }

  async #recordAll(): Promise<void> {
    for (const shipment of [...this.#unrecorded]) {
      await this.#record(shipment);
      this.#unrecorded.shift();
    }
  }

  #record({ piece: { chain, length }, last }: Shipment): Promise<void> {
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
    const shelf = this.#shelf;
    const isFirst = this.#compared.size === 0;
    const chains = shelf.readable.filter((chain) => !this.#compared.has(chain));
    if (chains.length === 0) {
      if (isFirst) throw new Fault("NotServing", "no chain is serving; start the storage nodes");
      return;
    }
    const { era, begun, shipped, holders } = (await this.progress()).ledger;
    const later = await shelf.all(chains, [
      [checkpointStart(era, begun + 1), segmentsEndingAt(era, 0)],
      [segmentsEndingAt(era, shipped + 1), END_OF_PIECES],
    ]);
    for (const piece of later) {
      if (await this.#isOwn(piece)) continue;
      const fix = 'stop the cluster, move the store away and run "catena rebuild"';
      this.outdated = new Fault("Busy", `the metadata store is older than its second copy; ${fix}`);
      throw this.outdated;
    }
    if (isFirst) shelf.home = holders.at(-1)?.chain ?? shelf.home;
    for (const chain of chains) this.#compared.add(chain);
  }

  /** It looks at the store afresh, since another service may have made the piece a moment ago. */
  async #isOwn(piece: Piece): Promise<boolean> {
    const { name } = piece;
    const { ledger, head } = await this.progress();
    if (name.era > ledger.era) return false;
    if (name.kind !== "segment") return name.checkpoint <= ledger.begun;
    if (name.last > head) return false;
    // An old store goes on committing, so it comes to have rows of the same numbers.
    const [own] = await transact(this.#host, this.#kv, ({ snapshot }) => readRows(snapshot, name.last, 1));
    return own === undefined || ((await this.#shelf.get(piece, Segment))?.at(-1)?.equals(own) ?? true);
  }
}

export async function readProgress(reads: Reads): Promise<Progress> {
  return { ledger: await readLedger(reads), head: await lastRow(reads) };
}
