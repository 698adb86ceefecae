import { every, type Timer } from "../core/clock.ts";
import { expectFault, Fault } from "../core/errors.ts";
import { MAX_LIST_LENGTH, release, SESSION_RENEW_MS } from "../protocol/meta.ts";
import type { Host } from "../sys/host.ts";
import { isInDoubt, type MetaClient } from "./meta-client.ts";
import { SharedRuns } from "./turns.ts";

/** Releases gather for this long, so that they do not take a disk flush from each create. */
const RELEASE_DELAY_MS = 25;
/** Whatever a closing client cannot release in this time ends with its session. */
const GOODBYE_MS = 2000;
/** After this long between renewals, the session may have expired. */
const SILENCE_MS = 2 * SESSION_RENEW_MS;

interface Release {
  readonly handle: number;
  readonly abandoned: boolean;
  /** The file that counts this handle among its writers. */
  readonly writerOf?: number;
}

/** The handles that this client has at the metadata service: numbers them, keeps them alive, and gives them back. */
export class Session {
  /** Called once the session is renewed after a long silence. */
  onSilence: () => void = () => {};
  readonly #host: Host;
  readonly #meta: MetaClient;
  readonly #releasing = new SharedRuns(() => this.#sendReleases());
  /** What the handles that are being abandoned still wait for. */
  readonly #lastCommits = new Set<Promise<void>>();
  /** Abandoned handles whose release has been put off. */
  readonly #unfenced = new Set<number>();
  #unsent: Release[] = [];
  #lastHandle = 0;
  #handleCount = 0;
  #renewal: Timer | undefined;
  #releaseTimer: Timer | undefined;
  #renewedAt = 0;
  #closed = false;

  constructor(host: Host, meta: MetaClient) {
    this.#host = host;
    this.#meta = meta;
  }

  /** Gives `request` a new handle. If it succeeds, the caller must `release` or `forget` that handle. */
  async acquire<T>(request: (handle: number) => Promise<T>): Promise<[handle: number, reply: T]> {
    if (this.#unfenced.size > 0) await this.fence();
    const handle = ++this.#lastHandle;
    this.keep();
    try {
      return [handle, await request(handle)];
    } catch (error) {
      if (isInDoubt(error)) this.release(handle);
      else this.forget();
      throw error;
    }
  }

  /** Keeps the session alive until a matching `forget`. */
  keep(): void {
    this.#handleCount++;
    if (this.#closed || this.#renewal !== undefined) return;
    this.#renewedAt = this.#host.clock.now();
    this.#renewal = every(this.#host.clock, SESSION_RENEW_MS, () => this.#renew());
  }

  /** For a handle that the service has ended, or never made. */
  forget(): void {
    this.#handleCount--;
  }

  /** Ends the handle soon. */
  release(handle: number, writerOf?: number): void {
    this.#unsent.push({ handle, abandoned: false, writerOf });
    this.#releaseSoon();
  }

  /** Ends a write handle whose updates may still be on their way, so that the service fences them out. */
  async abandon(handle: number, lastCommit: Promise<void>): Promise<void> {
    this.#lastCommits.add(lastCommit);
    await lastCommit;
    this.#lastCommits.delete(lastCommit);
    this.#unsent.push({ handle, abandoned: true });
    await this.#releasing.run();
  }

  /** Precedes whatever lets another writer in. Fails while an abandoned handle's late writes could still land. */
  async fence(): Promise<void> {
    const handles = [...this.#unfenced];
    if (handles.length > 0) await this.#releasing.run();
    if (handles.some((handle) => this.#unfenced.has(handle))) {
      throw new Fault("Unavailable", "the metadata service cannot be reached to shut out a failed writer");
    }
  }

  /** How many of this file's writers are handles that this client has finished with, and surely not yet released. */
  finishedWriters(inode: number): number {
    return this.#unsent.filter(({ writerOf }) => writerOf === inode).length;
  }

  async close(): Promise<void> {
    this.#closed = true;
    this.#renewal?.cancel();
    this.#releaseTimer?.cancel();
    let deadline: Timer | undefined;
    await Promise.race([
      Promise.all(this.#lastCommits).then(() => this.#releasing.run()),
      new Promise<void>((resolve) => {
        deadline = this.#host.clock.after(GOODBYE_MS, resolve);
      }),
    ]);
    deadline?.cancel();
  }

  async #renew(): Promise<void> {
    if (this.#handleCount === 0) {
      this.#renewal?.cancel();
      this.#renewal = undefined;
      return;
    }
    const { clock } = this.#host;
    const sentAt = clock.now();
    if (await this.#meta.renew(true).catch(expectFault)) return;
    if (clock.now() - this.#renewedAt > SILENCE_MS) this.onSilence();
    this.#renewedAt = sentAt;
  }

  #releaseSoon(): void {
    if (this.#closed) return;
    this.#releaseTimer ??= this.#host.clock.after(RELEASE_DELAY_MS, () => {
      this.#releaseTimer = undefined;
      void this.#releasing.run();
    });
  }

  async #sendReleases(): Promise<void> {
    for (let left = this.#unsent.length; left > 0; left -= MAX_LIST_LENGTH) {
      const handles = this.#unsent.splice(0, MAX_LIST_LENGTH);
      try {
        await this.#meta.call(release, { session: this.#meta.session, handles });
      } catch (error) {
        if (expectFault(error).code === "Unavailable") {
          // Renewals would keep these alive for good, so they must get through in the end.
          this.#host.metrics.count("release_put_off");
          this.#unsent = this.#unsent.concat(handles.map(({ handle, abandoned }) => ({ handle, abandoned })));
          for (const { handle, abandoned } of this.#unsent) if (abandoned) this.#unfenced.add(handle);
          this.#releaseSoon();
          return;
        }
      }
      for (const { handle } of handles) this.#unfenced.delete(handle);
      this.#handleCount -= handles.length;
    }
  }
}
