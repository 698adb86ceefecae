/** Ends the items of the trash when their time is up, and sooner when space runs short. */
import { type ByteString, MiB, prefixEnd } from "../core/bytes.ts";
import { must } from "../core/errors.ts";
import type { Space } from "../protocol/manager.ts";
import type { Collector } from "./collector.ts";
import { DUE, dueKey, itemOfDueKey, TrashRecord } from "./records.ts";
import type { Store } from "./store.ts";
import { expire } from "./trash.ts";

const ITEMS_PER_TRANSACTION = 128;
/** The trash gives way while less than this part of the capacity is free. */
const LEAST_FREE = 0.1;
/** What one writer that has met a full disk gets. It asks again if that is not enough. */
const ROOM_BYTES = 16 * MiB;

export class TrashKeeper {
  readonly #store: Store;
  readonly #collector: Collector;
  readonly #space: () => Promise<Space>;
  #makingRoom: Promise<boolean> | undefined;

  constructor(store: Store, collector: Collector, space: () => Promise<Space>) {
    this.#store = store;
    this.#collector = collector;
    this.#space = space;
  }

  async round(): Promise<void> {
    await this.#expire(dueKey(Math.floor(this.#store.host.clock.wall()) + 1, ""), Number.POSITIVE_INFINITY);
    if ((await this.#store.run((space) => space.kv.range(DUE, prefixEnd(DUE), 1))).length === 0) return;
    if ((await this.#shortfall()) <= 0) return;
    // What was deleted for good goes first, and may be enough. The figures for space may not show it yet.
    // A dead chain ends the round: it could keep the space, whatever the trash gave up.
    const { bytes } = await this.#collector.collectDeleted();
    await this.#giveWay((await this.#shortfall()) - bytes);
  }

  /** Resolves with whether any chunks were removed. */
  makeRoom(): Promise<boolean> {
    this.#makingRoom ??= this.#collector
      .collectReachable()
      .then(({ files }) => files > 0 || this.#giveWay(ROOM_BYTES))
      .finally(() => {
        this.#makingRoom = undefined;
      });
    return this.#makingRoom;
  }

  async #shortfall(): Promise<number> {
    const { capacity, available } = await this.#space();
    return LEAST_FREE * capacity - available;
  }

  async #giveWay(bytes: number): Promise<boolean> {
    const freed = await this.#expire(prefixEnd(DUE), bytes);
    if (freed === 0) return false;
    const { log, metrics } = this.#store.host;
    metrics.count("meta_trash_gave_way");
    log.warn({ bytes: freed }, "space is short, so some of the trash was emptied early");
    await this.#collector.collectReachable();
    return true;
  }

  /** Ends items in the order of their times, until it comes to `end` or has freed `wanted` bytes. */
  async #expire(end: ByteString, wanted: number): Promise<number> {
    let freed = 0;
    for (let more = true; more && freed < wanted;) {
      const step = await this.#store.run(async (space) => {
        const due = await space.kv.snapshot.range(DUE, end, ITEMS_PER_TRANSACTION);
        let bytes = 0;
        for (const { key } of due) {
          if (freed + bytes >= wanted) break;
          bytes += await expire(space, must(await space.read(TrashRecord, itemOfDueKey(key))));
        }
        return { bytes, more: due.length > 0 };
      });
      freed += step.bytes;
      more = step.more;
    }
    return freed;
  }
}
