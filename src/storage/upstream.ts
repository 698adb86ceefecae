import type { ByteString } from "../core/bytes.ts";
import { every, type Timer } from "../core/clock.ts";
import { expectFault, Fault } from "../core/errors.ts";
import { NO_VERSION, type Version } from "../core/version.ts";
import type { ChunkChange } from "../engine/contract.ts";
import { type Attach, type Attached, type Forward, invite, type Settle } from "../protocol/replication.ts";
import type { Chain } from "../protocol/routing.ts";
import type { Call } from "../rpc/method.ts";
import type { Replica } from "./replica.ts";
import { unpackChanges } from "./wire.ts";

const INVITE_MS = 100;
const INVITE_TIMEOUT_MS = 1000;

interface Arrival {
  readonly version: Version;
  /** What the sender had committed, which must be committed here first. */
  readonly committed: Version;
  readonly changes: readonly ChunkChange[];
  readonly freePayloads: () => void;
}

interface Link {
  readonly id: ByteString;
  /** The end of the predecessor's log when it attached. */
  readonly offered: Version;
  /** Updates on their way into the log. They wait here only at a syncing target. */
  readonly inbox: Arrival[];
  received: Version;
  confirmed: Version;
  pulling: boolean;
  settling: { readonly resolve: () => void; readonly reject: (fault: Fault) => void } | undefined;
}

/** A target's link from its predecessor, for one chain version. */
export class Upstream {
  readonly #replica: Replica;
  readonly #syncing: boolean;
  readonly #inviting: Timer;
  #link: Link | undefined;
  #newestId: ByteString = "";

  constructor(replica: Replica, chain: Chain, predecessor: string, syncing: boolean) {
    this.#replica = replica;
    this.#syncing = syncing;
    const { host, control } = replica.node;
    const request = { chain: chain.id, chainVersion: chain.version };
    this.#inviting = every(host.clock, INVITE_MS, async () => {
      await control.call(predecessor, invite, request, { timeoutMs: INVITE_TIMEOUT_MS }).catch(expectFault);
    });
  }

  /** The log is durable up to here at every target before this one. */
  get confirmed(): Version {
    return this.#link?.confirmed ?? NO_VERSION;
  }

  /** Whether all is committed here that the predecessor had when it attached. */
  get caughtUp(): boolean {
    return this.#link !== undefined && this.#replica.log.committed >= this.#link.offered;
  }

  attach({ link: id, committed, pending }: Attach): Omit<Attached, "room"> {
    const replica = this.#replica;
    const { log } = replica;
    const { metrics } = replica.node.host;
    if (id <= this.#newestId) {
      metrics.count("link_stale_attach");
      throw new Fault("StaleChain", "a newer link has replaced this one");
    }
    this.#newestId = id;
    this.#break();

    const offered = [committed, ...pending];
    const common = offered.findLast((version) => log.has(version));
    if (this.#syncing && (common === undefined || !replica.followsLog)) replica.startResync(committed);
    else if (common === undefined) {
      if (log.committed > committed) return { committed: log.committed, last: log.last };
      replica.disqualify("its log lacks updates that its predecessor has committed");
      throw new Fault("NotServing", "its log has nothing in common with its predecessor's");
    } else {
      // What the predecessor lacks was never durable there, so nobody has committed it.
      if (log.last !== common) {
        metrics.count("link_dropped_suffix");
        replica.resync?.rescan();
      }
      if (this.#syncing && replica.whole) metrics.count("resync_not_needed");
      log.discardAfter(common);
    }

    this.#inviting.cancel();
    const { last } = log;
    const end = pending.at(-1) ?? committed;
    this.#link = {
      id,
      offered: end,
      inbox: [],
      received: last,
      confirmed: committed,
      pulling: false,
      settling: undefined,
    };
    log.commitThrough(committed);
    return { committed: log.committed, last };
  }

  forward({ link: id, version, previous, committed, changes: packed }: Forward, call: Call): void {
    const link = this.#link;
    if (link?.id !== id) return;
    const changes = previous === link.received ? unpackChanges(packed, call.bulk) : undefined;
    if (changes === undefined) {
      this.#replica.node.host.metrics.count(previous === link.received ? "link_bad_payload" : "link_gap");
      this.#break();
      return;
    }
    link.received = version;
    link.inbox.push({ version, committed, changes, freePayloads: call.keep() });
  }

  /** Resolves once `version` is committed here. The predecessor waits for one of these at a time. */
  settle({ link: id, version }: Settle): Promise<void> {
    const link = this.#link;
    if (link?.id !== id || version > link.received || link.settling !== undefined) throw brokenLink();
    link.confirmed = version;
    return new Promise((resolve, reject) => {
      link.settling = { resolve, reject };
    });
  }

  advance(): void {
    const link = this.#link;
    if (link === undefined) return;
    const { log } = this.#replica;
    for (let next = link.inbox[0]; next !== undefined && this.#admit(link, next); next = link.inbox[0]);
    if (link.settling !== undefined && log.committed >= link.confirmed) {
      link.settling.resolve();
      link.settling = undefined;
    }
  }

  close(): void {
    this.#inviting.cancel();
    this.#break();
  }

  /** Moves the first arrival into the log, if it can go there now. */
  #admit(link: Link, { version, committed, changes: sent, freePayloads }: Arrival): boolean {
    const replica = this.#replica;
    const { log, store, resync } = replica;
    if (link.pulling) return false;
    log.commitThrough(committed);
    if (log.committed < committed) return false;

    const versionOf = (key: ByteString): Version => store.get(key)?.version ?? NO_VERSION;
    // What follows a remove does not depend on what was there.
    const changes = sent.map((change) =>
      change.edits[0]?.kind === "remove" ? { ...change, base: versionOf(change.key) } : change,
    );
    const stale = changes.filter(({ key, base }) => base !== versionOf(key));
    if (stale.length > 0) {
      if (resync !== undefined) void this.#pullBases(link, resync.pullBases(stale));
      else if (!this.#syncing) replica.disqualify("a chunk is not at the version that an update builds on");
      else {
        this.#break();
        replica.startResync(log.committed);
      }
      return false;
    }
    link.inbox.shift();
    resync?.overtake(changes);
    log.append({ version, changes }, freePayloads);
    return true;
  }

  async #pullBases(link: Link, pulled: Promise<void>): Promise<void> {
    link.pulling = true;
    try {
      await pulled;
    } catch (error) {
      expectFault(error);
      if (this.#link === link) this.#break();
    }
    link.pulling = false;
    this.#replica.advance();
  }

  #break(): void {
    const link = this.#link;
    this.#link = undefined;
    link?.settling?.reject(brokenLink());
    for (const { freePayloads } of link?.inbox.splice(0) ?? []) freePayloads();
  }
}

function brokenLink(): Fault {
  return new Fault("StaleChain", "the link has broken, and must be attached again");
}
