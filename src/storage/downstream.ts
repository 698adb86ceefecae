import { type ByteString, ordered32, ordered64 } from "../core/bytes.ts";
import type { Timer } from "../core/clock.ts";
import { expectFault } from "../core/errors.ts";
import type { Version } from "../core/version.ts";
import { attach, forward, settle } from "../protocol/replication.ts";
import type { Chain } from "../protocol/routing.ts";
import type { Entry } from "./log.ts";
import type { Replica } from "./replica.ts";
import { packChanges } from "./wire.ts";

/** Only a safety net. A dead successor ends the wait sooner, by leaving the chain. */
const LINK_TIMEOUT_MS = 5000;
const LONGEST_TIMEOUT_MS = 600_000;
const FRESH_ATTACH_MS = 1000;
const FIRST_PAUSE_MS = 2;
const LONGEST_PAUSE_MS = 200;

interface Link {
  readonly id: ByteString;
  /** The end of the successor's log, once all that was sent arrives. Undefined until it has answered `attach`. */
  sent: Version | undefined;
  settling: boolean;
}

/** A target's link to its successor, for one chain version. Whatever goes wrong, it attaches again. */
export class Downstream {
  /** As last heard: the least space that the targets after this one have for new data. */
  room = Number.POSITIVE_INFINITY;
  readonly #replica: Replica;
  readonly #chain: Chain;
  readonly #successor: string;
  #link: Link | undefined;
  #attempts = 0;
  #attachedAt = 0;
  #pause: Timer | undefined;
  #pauseMs = FIRST_PAUSE_MS;
  #timeoutMs = LINK_TIMEOUT_MS;

  constructor(replica: Replica, chain: Chain, successor: string) {
    this.#replica = replica;
    this.#chain = chain;
    this.#successor = successor;
    void this.#attach();
  }

  /** Sends on what is new. `ready` is how far the log is durable at this target and all before it. */
  advance(ready: Version): void {
    const link = this.#link;
    if (link?.sent === undefined) return;
    const { log, node } = this.#replica;
    if (!log.has(link.sent)) {
      node.host.metrics.count("link_left_behind");
      void this.#attach();
      return;
    }
    for (const entry of log.entries) {
      if (entry.previous !== link.sent) continue;
      this.#forward(link, entry);
      link.sent = entry.update.version;
    }
    if (ready > log.committed && !link.settling) void this.#settle(link, ready);
  }

  /** The successor has no link. An attachment that has just left will see to that. */
  invited(): void {
    const underWay = this.#link !== undefined && this.#link.sent === undefined;
    if (!underWay || this.#replica.node.host.clock.now() - this.#attachedAt > FRESH_ATTACH_MS) void this.#attach();
  }

  close(): void {
    this.#link = undefined;
    this.#pause?.cancel();
  }

  async #attach(): Promise<void> {
    const { log, node, engine } = this.#replica;
    this.close();
    const link: Link = {
      id: ordered32(engine.restarts) + ordered64(++this.#attempts),
      sent: undefined,
      settling: false,
    };
    this.#link = link;
    this.#attachedAt = node.host.clock.now();
    const { committed, last } = log;
    const pending = log.entries.map(({ update }) => update.version);
    const request = { chain: this.#chain.id, chainVersion: this.#chain.version, link: link.id, committed, pending };
    try {
      const reply = await node.replication.call(this.#successor, attach, request, { timeoutMs: this.#timeoutMs });
      if (this.#link !== link) return;
      // The successor now waits for all that it was offered, and some of that may have been dropped since.
      if (!log.has(last)) return this.#attach();
      if (reply.committed > log.committed && !log.has(reply.committed)) {
        return this.#replica.disqualify("its log lacks updates that its successor has committed");
      }
      link.sent = reply.last;
      this.room = reply.room;
      log.commitThrough(reply.committed);
      this.#replica.advance();
    } catch (error) {
      this.#broke(link, error);
    }
  }

  #forward(link: Link, entry: Entry): void {
    const { log, node } = this.#replica;
    const payloads: Uint8Array[] = [];
    const message = {
      chain: this.#chain.id,
      chainVersion: this.#chain.version,
      link: link.id,
      version: entry.update.version,
      previous: entry.previous,
      committed: log.committed,
      changes: packChanges(entry.update.changes, payloads),
    };
    entry.hold();
    void node.replication.notify(this.#successor, forward, message, payloads).then(entry.release);
  }

  async #settle(link: Link, version: Version): Promise<void> {
    const { log, node } = this.#replica;
    const request = { chain: this.#chain.id, chainVersion: this.#chain.version, link: link.id, version };
    link.settling = true;
    try {
      const reply = await node.replication.call(this.#successor, settle, request, { timeoutMs: this.#timeoutMs });
      if (this.#link !== link) return;
      link.settling = false;
      this.room = reply.room;
      this.#timeoutMs = Math.max(LINK_TIMEOUT_MS, this.#timeoutMs / 2);
      this.#pauseMs = FIRST_PAUSE_MS;
      log.commitThrough(version);
      this.#replica.advance();
    } catch (error) {
      this.#broke(link, error);
    }
  }

  #broke(link: Link, error: unknown): void {
    const { host } = this.#replica.node;
    const fault = expectFault(error);
    if (this.#link !== link) return;
    if (link.sent !== undefined) host.metrics.count("link_broke");
    // Calls queue behind payloads, and a large one on a slow network must get through in the end.
    if (fault.code === "Timeout") this.#timeoutMs = Math.min(2 * this.#timeoutMs, LONGEST_TIMEOUT_MS);
    this.#link = undefined;
    this.#pause = host.clock.after(this.#pauseMs, () => this.#attach());
    this.#pauseMs = Math.min(2 * this.#pauseMs, LONGEST_PAUSE_MS);
  }
}
