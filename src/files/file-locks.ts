import { expectFault, Fault, isFault } from "../core/errors.ts";
import { clash, type Lock, MAX_LOCKS, overlap, setLocks } from "../protocol/locks.ts";
import type { Inode } from "../protocol/meta.ts";
import type { FileContext } from "./context.ts";
import type { Handle } from "./handle.ts";
import { sameOwner, withLock, withoutRange } from "./lock-ranges.ts";
import { DOUBT_MS, isInDoubt } from "./meta-client.ts";
import { Turns } from "./turns.ts";

/** How soon the service is told again, after a request whose outcome stayed unknown. */
const REPAIR_MS = 1000;

export interface LockedFile {
  readonly id: number;
  /** Makes this client's writes, and the length, durable. If that fails, those still on their way are fenced. */
  flush(exclusive: boolean): Promise<void>;
  /** Nothing is held, wanted or under way any more. */
  onIdle(): void;
}

/** One client's locks on one file. Changes take turns, and each ends with the service knowing all of them. */
export class FileLocks {
  readonly #context: FileContext;
  readonly #file: LockedFile;
  readonly #turns = new Turns();
  #locks: readonly Lock[] = [];
  #waits: readonly Lock[] = [];
  /** Which owner has locked through which handle. */
  #users: { readonly lock: Lock; readonly handle: Handle }[] = [];
  /** Set while `#locks` holds any that the service has taken away. */
  #loss: Fault | undefined;
  #busy = 0;
  #repairDue = false;
  /** Until then a request that got no answer could arrive. The service can tell it is late only while there are locks. */
  #doubtEnds = Number.NEGATIVE_INFINITY;

  constructor(context: FileContext, file: LockedFile) {
    this.#context = context;
    this.#file = file;
  }

  holds(owner: Lock): boolean {
    return this.#locks.some((lock) => sameOwner(lock, owner));
  }

  blocks(wanted: Lock): boolean {
    return this.#locks.some((lock) => clash(lock, wanted, true));
  }

  /** Resolves once the changes asked for so far are made. */
  settled(): Promise<void> {
    return this.#turns.passed();
  }

  /** Fails with `WouldBlock`, or resolves with the file as it was at the grant. */
  take(handle: Handle, wanted: Lock): Promise<Inode | undefined> {
    return this.#inTurn(async () => {
      if (this.#loss) throw this.#loss;
      try {
        if (this.blocks(wanted)) throw new Fault("WouldBlock", "it is locked");
        if (!wanted.exclusive && this.#within(wanted).some(({ exclusive }) => exclusive)) await this.#file.flush(true);
        const waits = this.#waits.filter((lock) => lock !== wanted);
        const inode = await this.#publish(withLock(this.#locks, wanted), waits);
        if (!this.#users.some((user) => user.handle === handle && sameOwner(user.lock, wanted))) {
          this.#users.push({ lock: wanted, handle });
        }
        return inode;
      } catch (error) {
        // As in Linux, flock lets go before it converts, so two that upgrade cannot wait for each other.
        if (isFault(error, "WouldBlock") && wanted.family === "flock") await this.#give([wanted]);
        throw error;
      }
    });
  }

  give(range: Lock): Promise<void> {
    return this.#inTurn(() => this.#give([range]));
  }

  /** Ends the locks of the owners that have no other handle. `whole` widens a lock to all that its owner may have. */
  leave(handle: Handle, whole: (lock: Lock) => Lock): Promise<void> {
    return this.#inTurn(() => {
      const leaving = this.#users.filter((user) => user.handle === handle);
      this.#users = this.#users.filter((user) => user.handle !== handle);
      const last = leaving.filter(({ lock }) => !this.#users.some((user) => sameOwner(user.lock, lock)));
      return this.#give(last.map(({ lock }) => whole(lock)));
    });
  }

  /** Fails with `Deadlock` if the wait could never end. */
  beginWait(wanted: Lock): Promise<unknown> {
    return this.#inTurn(() => this.#publish(this.#locks, [...this.#waits, wanted]));
  }

  endWait(wanted: Lock): Promise<void> {
    return this.#inTurn(async () => {
      if (!this.#waits.includes(wanted)) return;
      this.#waits = this.#waits.filter((lock) => lock !== wanted);
      await this.#publish(this.#locks, this.#waits);
    });
  }

  /** Fails if locks that are believed in have expired. */
  verify(): Promise<void> {
    return this.#inTurn(async () => {
      if (this.#locks.length > 0) await this.#restate();
      if (this.#loss) throw this.#loss;
    });
  }

  #within(range: Lock): Lock[] {
    return this.#locks.filter((lock) => sameOwner(lock, range) && overlap(lock, range));
  }

  /** The locks go even if the flush fails: their holder may be gone, and could not try again. */
  async #give(ranges: readonly Lock[]): Promise<void> {
    const given = ranges.flatMap((range) => this.#within(range));
    if (given.length === 0) return;
    const rest = ranges.reduce(withoutRange, this.#locks);
    checkLockCount(rest.length + this.#waits.length);
    try {
      await this.#file.flush(given.some(({ exclusive }) => exclusive));
    } finally {
      await this.#publish(rest, this.#waits).finally(() => {
        this.#locks = rest;
        this.#users = this.#users.filter(({ lock }) => this.holds(lock));
        if (rest.length > 0 || this.#loss === undefined) return;
        // The service may have taken only some.
        this.#loss = undefined;
        this.#repairSoon();
      });
    }
  }

  async #publish(locks: readonly Lock[], waits: readonly Lock[]): Promise<Inode | undefined> {
    if (this.#loss) throw this.#loss;
    checkLockCount(locks.length + waits.length);
    const { id } = this.#file;
    const { meta, session, link } = this.#context;
    try {
      await session.fence();
      const request = { inode: id, holding: this.#locks.length > 0, locks, waits };
      const inode = await meta.mutate(setLocks, request, id);
      this.#locks = locks;
      this.#waits = waits;
      return inode;
    } catch (error) {
      if (isFault(error, "SessionExpired")) this.#lose(error);
      if (isInDoubt(error)) {
        this.#doubtEnds = link.host.clock.now() + DOUBT_MS;
        this.#repairSoon();
      }
      throw error;
    }
  }

  async #restate(): Promise<void> {
    if (this.#loss) return;
    await this.#publish(this.#locks, this.#waits).catch((error) => {
      // A downgrade that was reported as failed did happen, and another client has moved in.
      if (!isFault(error, "WouldBlock")) throw error;
      this.#lose(new Fault("SessionExpired", "a lock on the file was lost while the cluster was out of reach"));
    });
  }

  /** Renewals would keep a lock that no one believes in for good, so this must get through in the end. */
  #repairSoon(): void {
    if (this.#repairDue) return;
    const { clock } = this.#context.link.host;
    const repair = async (): Promise<void> => {
      this.#repairDue = false;
      await this.#restate();
      if (clock.now() < this.#doubtEnds) this.#repairSoon();
    };
    this.#repairDue = true;
    this.#busy++;
    clock.after(REPAIR_MS, () => {
      this.#busy--;
      void this.#inTurn(repair).catch(expectFault);
    });
  }

  #lose(loss: Fault): void {
    this.#context.link.host.log.warn({ inode: this.#file.id }, loss.message);
    this.#loss = loss;
    this.#waits = [];
    for (const { handle } of this.#users) handle.revoke(loss);
  }

  #inTurn<T>(work: () => Promise<T>): Promise<T> {
    this.#busy++;
    return this.#turns.take(work).finally(() => {
      if (--this.#busy + this.#locks.length + this.#waits.length === 0) this.#file.onIdle();
    });
  }
}

function checkLockCount(count: number): void {
  if (count > MAX_LOCKS) throw new Fault("NoLocks", `a client may have ${MAX_LOCKS} locks on a file`);
}
