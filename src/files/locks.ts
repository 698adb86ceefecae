/** `flock` and `fcntl` locks, for all of a client's files. One that was never locked has no state here. */
import { expectFault, Fault, isFault } from "../core/errors.ts";
import { Backoff } from "../core/retry.ts";
import { LAST_BYTE, type Lock, testLock, watchLock } from "../protocol/locks.ts";
import type { Inode } from "../protocol/meta.ts";
import type { FileContext } from "./context.ts";
import { FileLocks } from "./file-locks.ts";
import { isFile } from "./file-state.ts";
import type { ContentStamp, Handle } from "./handle.ts";
import type { OpenFiles } from "./open-files.ts";

/** A mount hears of a last close only after it has returned. So a try gives a lock elsewhere this long to go. */
const GRACE_MS = 100;

const whole = (lock: Lock): Lock => ({ ...lock, start: 0n, end: LAST_BYTE });

export class Locks {
  readonly #context: FileContext;
  readonly #files: OpenFiles;
  readonly #locked = new Map<number, FileLocks>();

  constructor(context: FileContext, files: OpenFiles) {
    this.#context = context;
    this.#files = files;
    context.session.onSilence = () => {
      for (const locks of this.#locked.values()) void locks.verify().catch(expectFault);
    };
  }

  /** A lock that is in the way. */
  async test({ id }: Handle, lock: Lock): Promise<Lock | undefined> {
    const { meta } = this.#context;
    await this.#locked.get(id)?.settled();
    return meta.call(testLock, { session: meta.session, inode: id, lock }, id);
  }

  /**
   * Takes or converts a lock. The handle then shows all that earlier holders wrote, and the stamp says whether cached
   * pages do. With `patience` it waits until that is aborted. Without, it fails with `WouldBlock`, and tries
   * again only while it is `awaited`.
   */
  async take(
    handle: Handle,
    lock: Lock,
    patience?: AbortSignal,
    awaited = () => true,
  ): Promise<ContentStamp | undefined> {
    const inode = await this.#of(handle.id)
      .take(handle, lock)
      .catch((error) => {
        if (!isFault(error, "WouldBlock")) throw error;
        return patience ? this.#wait(handle, lock, patience) : this.#tryAgain(handle, lock, error, awaited);
      });
    const file = this.#files.get(handle.id);
    if (file) file.locked = true;
    if (file === undefined || inode === undefined || !isFile(inode)) return undefined;
    const stamp = file.stamp(inode, 0);
    await file.absorb(inode);
    return stamp;
  }

  /** Unlocks a range, whatever `exclusive` says, once this client's writes to the file are durable or lost. */
  async give(handle: Handle, range: Lock): Promise<void> {
    await this.#locked.get(handle.id)?.give(range);
    handle.checkWrites();
  }

  /** What any `close(2)` of the file does to the locks of its process. */
  giveAll({ id }: Handle, owner: bigint): Promise<void> | undefined {
    return this.#locked.get(id)?.give({ family: "fcntl", owner, exclusive: false, start: 0n, end: LAST_BYTE, pid: 0 });
  }

  /** For a handle that is closing. A lost write is for its writer to report. */
  leave(handle: Handle): Promise<unknown> | undefined {
    return this.#locked.get(handle.id)?.leave(handle, whole).catch(expectFault);
  }

  /** For a new write handle, which no fence would stop from writing under a lock that has expired. */
  verify(inode: number): Promise<void> | undefined {
    return this.#locked.get(inode)?.verify();
  }

  /** Not for a part of a file: databases try those all the time, and unlock them explicitly. */
  async #tryAgain(handle: Handle, lock: Lock, refusal: Fault, awaited: () => boolean): Promise<Inode | undefined> {
    if (lock.end !== LAST_BYTE || this.#locked.get(handle.id)?.blocks(lock)) throw refusal;
    const { clock } = this.#context.link.host;
    const backoff = new Backoff(clock);
    for (const until = clock.now() + GRACE_MS; clock.now() < until;) {
      await backoff.pause();
      const free = (await this.test(handle, lock)) === undefined;
      // A killed program's close may have come and gone, and nothing else would end the lock.
      if (free && awaited()) return this.#of(handle.id).take(handle, lock);
    }
    throw refusal;
  }

  async #wait(handle: Handle, lock: Lock, patience: AbortSignal): Promise<Inode | undefined> {
    const { meta, link } = this.#context;
    const { id } = handle;
    link.host.metrics.count("lock_waited");
    let declared = false;
    try {
      for (;;) {
        const watch = () => meta.call(watchLock, { session: meta.session, inode: id, lock }, id);
        if (await unlessAborted(patience, watch)) {
          try {
            return await this.#of(id).take(handle, lock);
          } catch (error) {
            if (!isFault(error, "WouldBlock")) throw error;
          }
        } else if (!declared && lock.family === "fcntl" && this.#locked.values().some((each) => each.holds(lock))) {
          // Only a long wait, by an owner that others could be waiting for, pays for the search.
          declared = true;
          await this.#of(id).beginWait(lock);
        }
      }
    } finally {
      if (declared) void this.#locked.get(id)?.endWait(lock).catch(expectFault);
    }
  }

  /** The caller must begin a change at once: that is what ends the state again. */
  #of(id: number): FileLocks {
    const { session } = this.#context;
    return this.#locked.getOrInsertComputed(id, () => {
      session.keep();
      return new FileLocks(this.#context, {
        id,
        flush: async (exclusive) => {
          try {
            if (exclusive) await this.#context.pages?.writeBack(id);
          } finally {
            await this.#files.get(id)?.flush();
          }
        },
        onIdle: () => {
          const file = this.#files.get(id);
          if (file) file.locked = false;
          this.#locked.delete(id);
          session.forget();
        },
      });
    });
  }
}

function unlessAborted<T>(signal: AbortSignal, work: () => Promise<T>): Promise<T> {
  return new Promise((resolve, reject) => {
    const abort = (): void => reject(new Fault("Interrupted", "the wait for a lock was interrupted"));
    if (signal.aborted) return abort();
    signal.addEventListener("abort", abort);
    work()
      .then(resolve, reject)
      .finally(() => signal.removeEventListener("abort", abort));
  });
}
