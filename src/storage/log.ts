import type { ByteString } from "../core/bytes.ts";
import { assert, expectFault, must } from "../core/errors.ts";
import type { Version } from "../core/version.ts";
import type { TargetStore, Update } from "../engine/contract.ts";

/** A pending update. Its payloads stay valid for as long as the log, the disk or a send holds it. */
export class Entry {
  readonly update: Update;
  readonly previous: Version;
  durable = false;
  readonly #freePayloads: () => void;
  #holds = 1;

  constructor(update: Update, previous: Version, freePayloads: () => void) {
    this.update = update;
    this.previous = previous;
    this.#freePayloads = freePayloads;
  }

  hold(): void {
    this.#holds++;
  }

  readonly release = (): void => {
    if (--this.#holds === 0) this.#freePayloads();
  };
}

/**
 * A target's pending updates, oldest first. A chain's updates form one sequence, and versions are never
 * reused, so two logs that share a version agree on everything up to it.
 */
export class UpdateLog {
  readonly #store: TargetStore;
  readonly #onChange: () => void;
  readonly #entries: Entry[] = [];
  readonly #keys = new Set<ByteString>();

  /** `onChange` runs when an entry becomes durable or is committed. */
  constructor(store: TargetStore, onChange: () => void) {
    this.#store = store;
    this.#onChange = onChange;
    for (const update of store.takeRecovered()) this.#push(update, () => {}).durable = true;
  }

  get entries(): readonly Entry[] {
    return this.#entries;
  }

  get committed(): Version {
    return this.#store.committed;
  }

  get last(): Version {
    return this.#entries.at(-1)?.update.version ?? this.committed;
  }

  /** The log is on this target's disk up to here. */
  get durable(): Version {
    for (const entry of this.#entries) if (!entry.durable) return entry.previous;
    return this.last;
  }

  /** Whether `version` is pending here, or is the last one committed. */
  has(version: Version): boolean {
    return version === this.committed || this.#entries.some(({ update }) => update.version === version);
  }

  isPending(key: ByteString): boolean {
    return this.#keys.has(key);
  }

  anyPendingIn(start: ByteString, end: ByteString): boolean {
    for (const key of this.#keys) if (key >= start && key < end) return true;
    return false;
  }

  append(update: Update, freePayloads: () => void): void {
    const entry = this.#push(update, freePayloads);
    entry.hold();
    this.#store.prepare(update).then(
      () => {
        entry.durable = true;
        entry.release();
        this.#onChange();
      },
      (error) => {
        // The engine has failed and says so itself. The entry never becomes durable.
        expectFault(error);
        entry.release();
      },
    );
  }

  /** Commits what is durable up to `version`, which the chain has committed. Any other version is ignored. */
  commitThrough(version: Version): void {
    if (version <= this.committed || !this.has(version)) return;
    const before = this.committed;
    while (this.#entries[0]?.durable && this.committed < version) {
      const entry = must(this.#entries.shift());
      this.#store.commit(entry.update.version);
      this.#forget(entry);
    }
    if (this.committed !== before) this.#onChange();
  }

  discardAfter(version: Version): void {
    if (this.last === version) return;
    this.#store.discardAfter(version);
    this.#dropAfter(version);
  }

  /** Breaks with the past: what the chunks hold no longer follows from the log. */
  restart(committed: Version): void {
    this.close();
    this.#store.restartLog(committed);
  }

  /** Lets go of the payloads. On disk, the updates stay pending. */
  close(): void {
    this.#dropAfter(this.committed);
  }

  #push(update: Update, freePayloads: () => void): Entry {
    assert(update.version > this.last, "versions rise along a log");
    const entry = new Entry(update, this.last, freePayloads);
    this.#entries.push(entry);
    for (const { key } of update.changes) this.#keys.add(key);
    return entry;
  }

  #dropAfter(version: Version): void {
    while (this.#entries.length > 0 && this.last > version) this.#forget(must(this.#entries.pop()));
  }

  #forget(entry: Entry): void {
    for (const { key } of entry.update.changes) this.#keys.delete(key);
    entry.release();
  }
}
