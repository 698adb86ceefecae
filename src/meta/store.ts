import { type ByteString, keyAfter } from "../core/bytes.ts";
import { must } from "../core/errors.ts";
import { u53 } from "../core/layout.ts";
import { type Kv, type Pair, transact } from "../kv/kv.ts";
import { type MetaHost, Namespace } from "./namespace.ts";
import { NEXT_INODE_KEY } from "./records.ts";
import { bookUsage } from "./usage.ts";

/** Ids are reserved this many at a time. Those that a service has not used when it stops are skipped for good. */
const INODES_PER_RESERVATION = 4096;

/** A service's way to the key-value store. */
export class Store {
  readonly host: MetaHost;
  /** Resolves once all that is committed would outlive the store's disk. It precedes any step that cannot be undone. */
  readonly secured: () => Promise<void>;
  readonly #kv: Kv;
  #nextInode = 0;
  #reservedUpTo = 0;
  #reserving: Promise<void> | undefined;

  constructor(host: MetaHost, kv: Kv, secured: () => Promise<void>) {
    this.host = host;
    this.secured = secured;
    this.#kv = kv;
  }

  /** As `transact`, so `body` may run more than once. */
  run<T>(body: (space: Namespace) => Promise<T>): Promise<T> {
    return transact(this.host, this.#kv, async (transaction) => {
      const space = new Namespace(this.host, transaction);
      const result = await body(space);
      if (space.changedInodes) await bookUsage(space);
      return result;
    });
  }

  /** Walks a range, with a transaction for each page. No page is empty. */
  async *pages(start: ByteString, end: ByteString, pageLength: number): AsyncGenerator<Pair[]> {
    for (let from = start; ;) {
      const page = await this.run((space) => space.kv.range(from, end, pageLength));
      if (page.length > 0) yield page;
      if (page.length < pageLength) return;
      from = keyAfter(must(page.at(-1)).key);
    }
  }

  async newInodeId(): Promise<number> {
    while (this.#nextInode === this.#reservedUpTo) {
      this.#reserving ??= this.#reserve().finally(() => {
        this.#reserving = undefined;
      });
      await this.#reserving;
    }
    return this.#nextInode++;
  }

  async #reserve(): Promise<void> {
    const first = await this.run(async (space) => {
      const next = must(await space.read(u53, NEXT_INODE_KEY));
      space.write(u53, NEXT_INODE_KEY, next + INODES_PER_RESERVATION);
      return next;
    });
    await this.secured();
    this.#nextInode = first;
    this.#reservedUpTo = first + INODES_PER_RESERVATION;
  }
}
