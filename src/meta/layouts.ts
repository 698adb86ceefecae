import { PAGE_SIZE } from "../core/checksum.ts";
import { Fault } from "../core/errors.ts";
import type { Random } from "../core/random.ts";
import { type FileLayout, SHUFFLE_ALGORITHM, stripeChains } from "../placement/stripe.ts";
import { MAX_CHUNK_SIZE } from "../protocol/chunks.ts";
import type { DirectoryLayout } from "../protocol/meta.ts";
import type { ChainTable } from "../protocol/routing.ts";

const SEEDS = 2 ** 32;

/** Hands new files consecutive chains of their table, in turn. */
export class Layouts {
  readonly #random: Random;
  readonly #findTable: (id: number) => ChainTable | undefined;
  /** By table. Each service starts somewhere else, so nothing is shared or stored. */
  readonly #cursors = new Map<number, number>();

  constructor(random: Random, findTable: (id: number) => ChainTable | undefined) {
    this.#random = random;
    this.#findTable = findTable;
  }

  next({ table, chunkSize, stripe: wanted }: DirectoryLayout): FileLayout {
    const { length } = this.#table(table).chains;
    const stripe = Math.min(wanted, length);
    const first = this.#cursors.get(table) ?? this.#random.below(length);
    this.#cursors.set(table, (first + stripe) % length);
    return { table, chunkSize, stripe, first, shuffle: SHUFFLE_ALGORITHM, seed: this.#random.below(SEEDS) };
  }

  /** The chains at the first `places` places of a file's stripe. */
  chains(layout: FileLayout, places: number): number[] {
    return stripeChains(layout, this.#table(layout.table)).slice(0, places);
  }

  check({ table, chunkSize, stripe }: DirectoryLayout): void {
    if (this.#findTable(table) === undefined) throw new Fault("Invalid", `there is no chain table ${table}`);
    if (stripe === 0) throw new Fault("Invalid", "a stripe has at least one chain");
    if (chunkSize < PAGE_SIZE || chunkSize > MAX_CHUNK_SIZE || (chunkSize & (chunkSize - 1)) !== 0) {
      throw new Fault("Invalid", `a chunk size is a power of two from ${PAGE_SIZE} to ${MAX_CHUNK_SIZE} bytes`);
    }
  }

  #table(id: number): ChainTable {
    const table = this.#findTable(id);
    if (table === undefined) throw new Fault("Busy", `chain table ${id} does not exist yet; start the storage nodes`);
    return table;
  }
}
