/**
 * Drops the handles and locks of clients that have gone silent. Silence is counted in this service's own rounds, and no clocks
 * are compared. So time in which the service was stopped or the store was down counts against no one.
 */
import { type ByteString, prefixEnd } from "../core/bytes.ts";
import type { Pair } from "../kv/kv.ts";
import { release } from "./files.ts";
import { dropLocks } from "./locks.ts";
import type { Namespace } from "./namespace.ts";
import { handlesPrefix, lockedPrefix, SESSIONS, trailingNumber } from "./records.ts";
import type { Store } from "./store.ts";

const SESSIONS_PER_PAGE = 1024;
const HANDLES_PER_TRANSACTION = 64;

export class SessionWatch {
  readonly #store: Store;
  readonly #roundsToExpiry: number;
  #seen = new Map<ByteString, { readonly token: Buffer; readonly silentRounds: number }>();

  constructor(store: Store, roundsToExpiry: number) {
    this.#store = store;
    this.#roundsToExpiry = roundsToExpiry;
  }

  /** A round that fails forgets all silence so far. */
  async round(): Promise<void> {
    const before = this.#seen;
    const seen: typeof before = new Map();
    this.#seen = new Map();
    for await (const page of this.#store.pages(SESSIONS, prefixEnd(SESSIONS), SESSIONS_PER_PAGE)) {
      for (const session of page) {
        const last = before.get(session.key);
        const silentRounds = last?.token.equals(session.value) ? last.silentRounds + 1 : 0;
        seen.set(session.key, { token: session.value, silentRounds });
        let more = silentRounds >= this.#roundsToExpiry;
        while (more) more = await this.#store.run((space) => expireSome(space, session));
      }
    }
    this.#seen = seen;
  }
}

/** Resolves with whether there is more to do. It stops if the client turns out to be alive. */
async function expireSome(space: Namespace, { key, value: token }: Pair): Promise<boolean> {
  if (!(await space.kv.get(key))?.equals(token)) return false;
  const session = key.slice(SESSIONS.length);
  const numbers = async (prefix: ByteString) =>
    (await space.kv.range(prefix, prefixEnd(prefix), HANDLES_PER_TRANSACTION)).map((pair) => trailingNumber(pair.key));
  const handles = await numbers(handlesPrefix(session));
  if (handles.length > 0) {
    space.host.metrics.count("meta_handles_expired", handles.length);
    await release(space, { session, handles: handles.map((handle) => ({ handle, abandoned: true })) });
    return true;
  }
  // Only now, so that no lock goes while a writer that it covered is left.
  const locked = await numbers(lockedPrefix(session));
  for (const inode of locked) await dropLocks(space, session, inode);
  if (locked.length > 0) space.host.metrics.count("meta_locks_expired", locked.length);
  else space.kv.clear(key);
  return locked.length > 0;
}
