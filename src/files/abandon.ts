/**
 * Gives up a chain whose complete copies are gone for good. Its files keep their names and lengths, and what they had
 * on it reads as an error until it is written again.
 *
 * A run may be interrupted, or stall while another finishes. So the chain itself records how far the work has come, as
 * a fence that every update here must pass: a late wipe can take neither the marks nor what users have written since.
 */
import type { Change } from "../chain/contract.ts";
import type { ClusterLink } from "../chain/link.ts";
import { type ByteString, keyAfter, MiB } from "../core/bytes.ts";
import { isFault, must } from "../core/errors.ts";
import { chunkKey, fenceKey } from "../placement/stripe.ts";
import { END_OF_CHUNK_KEYS, FIRST_USER_KEY } from "../protocol/chunks.ts";
import { abandonChain, currentRouting, reopenChain } from "../protocol/manager.ts";
import { type FileShare, MAX_LIST_LENGTH, ROOT_INODE, readdir, surveyChain } from "../protocol/meta.ts";
import { askManager } from "./ask-manager.ts";
import { MetaClient } from "./meta-client.ts";

/** Before every other key, so that one range wipes the rest. */
const PROGRESS_KEY = FIRST_USER_KEY;
const STEPS = ["wipe", "mark", "reopen"] as const;
type Step = (typeof STEPS)[number];

const MARKS_PER_UPDATE = 256;
/** A target does some work for each lost page. */
const LOST_BYTES_PER_UPDATE = 256 * MiB;

/** By inode, how many of a file's bytes lie on the chain. */
export type Damage = Map<number, number>;

export interface Outlook {
  /** The node whose copy has every acknowledged write. If there is one, nothing is damaged. */
  readonly heir: string | undefined;
  /** Nodes that are down, or have a failed disk, and whose copies would do as well. */
  readonly absentHeirs: readonly string[];
  readonly damage: Damage;
}

export interface DamagedFile {
  readonly inode: number;
  readonly lostBytes: number;
  /** Absent if it is deleted but still open, or was moved during the walk. */
  readonly path: ByteString | undefined;
}

/** `link` must be an administrator's. */
export class Abandonment {
  readonly #link: ClusterLink;
  readonly #meta: MetaClient;
  readonly #chain: number;

  constructor(link: ClusterLink, chain: number) {
    this.#link = link;
    this.#meta = new MetaClient(link);
    this.#chain = chain;
  }

  /** What `carryOut` would do now. Changes nothing. */
  async preview(): Promise<Outlook> {
    const { heir, absentHeirs } = await askManager(this.#link, abandonChain, { chain: this.#chain });
    const damage: Damage = new Map();
    if (heir === undefined) for await (const share of this.#shares(false)) note(damage, share);
    return { heir, absentHeirs, damage };
  }

  /** `heir` is what the preview said. If that no longer holds, nothing is done. */
  async carryOut(heir: string | undefined): Promise<Outlook> {
    const chain = this.#chain;
    const { absentHeirs } = await askManager(this.#link, abandonChain, { chain, confirmed: { heir } });
    const damage: Damage = new Map();
    const { routing } = this.#link;
    routing.accept(await askManager(this.#link, currentRouting, undefined));
    const { abandonedAt } = must(routing.chain(chain));
    if (abandonedAt === undefined) return { heir, absentHeirs, damage };

    await this.#take(abandonedAt, "wipe", async (send) => {
      while (await send([{ kind: "removeRange", start: keyAfter(PROGRESS_KEY), end: END_OF_CHUNK_KEYS }]));
    });
    await this.#take(abandonedAt, "mark", (send) => this.#mark(send, damage));
    await askManager(this.#link, reopenChain, { chain, abandonedAt });
    return { heir, absentHeirs, damage };
  }

  /** Yields each name of each damaged file, and then the files that have none. */
  async *name(damage: Damage): AsyncGenerator<DamagedFile> {
    if (damage.size === 0) return;
    const unnamed = new Map(damage);
    const directories = [{ inode: ROOT_INODE, path: "" }];
    for (let directory = directories.pop(); directory !== undefined; directory = directories.pop()) {
      for (let after = "", more = true; more;) {
        const request = { inode: directory.inode, after, limit: MAX_LIST_LENGTH, attributes: false };
        const page = await this.#meta.call(readdir, request).catch(acceptStale);
        for (const { id, type, name } of page?.entries ?? []) {
          const path = `${directory.path}/${name}`;
          const lostBytes = damage.get(id);
          if (type === "directory") directories.push({ inode: id, path });
          else if (lostBytes !== undefined) yield { inode: id, lostBytes, path };
          unnamed.delete(id);
          after = name;
        }
        more = page?.more === true;
      }
    }
    for (const [inode, lostBytes] of unnamed) yield { inode, lostBytes, path: undefined };
  }

  /** Does a step and records that, unless some run has. */
  async #take(abandonedAt: number, step: Step, work: (send: Send) => Promise<void>): Promise<void> {
    const key = PROGRESS_KEY;
    const generation = abandonedAt * STEPS.length + STEPS.indexOf(step);
    const update = (changes: readonly Change[]) =>
      this.#link.chains.update(this.#chain, changes, [{ kind: "generation", key, generation }]);
    try {
      await work(async (changes) => (await update([{ kind: "fence", key, generation }, ...changes])).more);
      await update([{ kind: "fence", key, generation: generation + 1 }]);
    } catch (error) {
      acceptStale(error);
    }
  }

  /** A file that is cut or deleted meanwhile sheds its marks once the chain reopens. */
  async #mark(send: Send, damage: Damage): Promise<void> {
    const batch: Change[] = [];
    let lostBytes = 0;
    for await (const share of this.#shares(true)) {
      note(damage, share);
      for (const change of marks(share)) {
        if (change.kind === "lose") lostBytes += change.length;
        if (batch.push(change) < MARKS_PER_UPDATE && lostBytes < LOST_BYTES_PER_UPDATE) continue;
        await send(batch.splice(0));
        lostBytes = 0;
      }
    }
    await send(batch);
  }

  async *#shares(revoke: boolean): AsyncGenerator<FileShare> {
    for (let from: ByteString | undefined = ""; from !== undefined;) {
      const request: { chain: number; from: ByteString; revoke: boolean } = { chain: this.#chain, from, revoke };
      const page = await this.#meta.call(surveyChain, request);
      yield* page.shares;
      from = page.next;
    }
  }
}

/** Resolves with whether a `removeRange` has more to do. */
type Send = (changes: readonly Change[]) => Promise<boolean>;

/** Holes are marked too, since nothing tells them from data any more. */
function* marks({ inode, length, chunkSize, stripe, place, fence }: FileShare): Generator<Change> {
  if (fence > 0) yield { kind: "fence", key: fenceKey(inode), generation: fence };
  for (let chunk = place; chunk * chunkSize < length; chunk += stripe) {
    const key = chunkKey(inode, chunk);
    yield { kind: "lose", key, offset: 0, length: Math.min(chunkSize, length - chunk * chunkSize) };
  }
}

function note(damage: Damage, { inode, length, chunkSize, stripe, place }: FileShare): void {
  const round = stripe * chunkSize;
  const inLastRound = Math.min(chunkSize, Math.max(0, (length % round) - place * chunkSize));
  const lostBytes = Math.floor(length / round) * chunkSize + inLastRound;
  if (lostBytes > 0) damage.set(inode, lostBytes);
}

function acceptStale(error: unknown): undefined {
  if (!isFault(error, "StaleFile")) throw error;
}
