import { serving } from "../chain/routing-view.ts";
import { expectFault, Fault, must } from "../core/errors.ts";
import { decode, encode } from "../core/layout.ts";
import { Backoff } from "../core/retry.ts";
import { makeVersion, NO_VERSION, type Version } from "../core/version.ts";
import type { ChunkEngine, TargetStore } from "../engine/contract.ts";
import type { LocalState, TargetReport } from "../protocol/manager.ts";
import type { Probed } from "../protocol/replication.ts";
import type { Chain, TargetState } from "../protocol/routing.ts";
import type { NodeContext } from "./context.ts";
import { UpdateLog } from "./log.ts";
import { Note } from "./notes.ts";
import { Post, probeOthers } from "./post.ts";
import { Resync } from "./resync.ts";

type Condition = Note["condition"];

/** This node's target of one chain: its chunks, its log, and whatever post the chain gives it. */
export class Replica {
  readonly node: NodeContext;
  readonly engine: ChunkEngine;
  readonly store: TargetStore;
  readonly log: UpdateLog;
  #chain: Chain | undefined;
  #state: TargetState = "offline";
  /** The newest that it has seen, in this run or an earlier one. */
  #newest: Chain | undefined;
  #condition: Condition;
  #unsavedNotes = 0;
  #savedNotes = 0;
  /** The chain whose version is durable here. */
  #stored: Chain | undefined;
  /** Since this process started, the log has been found to hold all that the chain committed. */
  #verified = false;
  #post: Post | undefined;
  #resync: Resync | undefined;
  /** Resolves when nothing that an earlier resync fetched can still land. */
  #copiesEnded = Promise.resolve();
  #advancing = false;
  #changed = false;

  constructor(node: NodeContext, engine: ChunkEngine, chain: number) {
    this.node = node;
    this.engine = engine;
    this.store = engine.target(chain);
    this.log = new UpdateLog(this.store, () => this.advance());
    const { note } = this.store;
    const saved = note && decode(Note, note);
    this.#newest = saved?.chain;
    // An empty target is a whole copy of a chain that was never written to.
    this.#condition = saved?.condition ?? "whole";
  }

  get post(): Post | undefined {
    return this.#post;
  }

  get resync(): Resync | undefined {
    return this.#resync;
  }

  get whole(): boolean {
    return this.#condition === "whole";
  }

  /** Whether the log, if it can be continued, will lead to a whole copy. */
  get followsLog(): boolean {
    return this.whole || this.#resync !== undefined;
  }

  /** What its disk has left for new data. */
  get room(): number {
    return this.engine.space().available;
  }

  /** What it is waiting for its disk to flush, if anything. */
  get unflushed(): string | undefined {
    if (this.#unsavedNotes > 0) return `note ${this.#savedNotes}`;
    return this.log.durable === this.log.last ? undefined : `after ${this.log.durable}`;
  }

  /** The post for a message of this chain version. */
  postAt(chainVersion: number): Post {
    if (this.#post?.chain.version === chainVersion) return this.#post;
    throw this.#notAt(chainVersion);
  }

  /** Answered before there is a post, because restarted targets ask each other in order to take up theirs. */
  probed(chainVersion: number): Probed {
    if (this.#stored?.version !== chainVersion) throw this.#notAt(chainVersion);
    const { upstream, authoritative = false } = this.#post ?? {};
    return {
      committed: this.log.committed,
      confirmed: upstream?.confirmed ?? NO_VERSION,
      authoritative,
      room: this.room,
    };
  }

  /** Leaves the old post at once, since a lease that came with this chain does not cover it. */
  follow(chain: Chain): void {
    const seen = this.#newest?.version ?? 0;
    if (chain.version < seen || chain.version === this.#chain?.version) return;
    this.#leavePost();
    const target = chain.targets.find(({ node }) => node === this.node.id);
    // A state that was given to an earlier formatting of the disk is not this target's.
    this.#state = target?.incarnation === this.engine.incarnation ? target.state : "offline";
    this.#newest = chain;
    if (this.#isRelied && seen < chain.foundedAt) this.#foundHistory(chain);
    this.#chain = chain;
    this.#takePost(chain).catch(expectFault);
  }

  /** Undefined if it serves and is well. */
  report(): TargetReport | undefined {
    const state = this.#localState();
    if (this.#chain === undefined || (state === "up-to-date" && this.#state === "serving")) return undefined;
    const { id: chain, version: chainVersion } = this.#chain;
    return { chain, chainVersion, state, lacking: this.#condition === "lacking", sync: this.#resync?.progress };
  }

  /** Runs the post until nothing more can be done. Calls from within it only ask for another round. */
  advance(): void {
    this.#changed = true;
    if (this.#advancing) return;
    this.#advancing = true;
    try {
      while (this.#changed) {
        this.#changed = false;
        this.#post?.advance();
      }
    } catch (error) {
      // The disk has failed, and its engine says so itself.
      expectFault(error);
    }
    this.#advancing = false;
  }

  /** Follows the chain's log from `committed` on, and copies whatever else differs. */
  startResync(committed: Version): void {
    this.#setCondition(this.whole ? "mixed" : this.#condition);
    // Most of what is pending lacks only its commit mark. The comparison finds the rest.
    this.log.commitThrough(this.log.durable);
    this.log.restart(committed);
    this.node.host.metrics.count("resync_started");
    this.#resync = new Resync(this, this.#copiesEnded, () => this.#setCondition("whole"));
  }

  /** This copy is not what the chain takes it for. It stops, and the manager has it resynced. */
  disqualify(reason: string): void {
    this.node.host.metrics.count("target_disqualified");
    this.node.host.log.error({ chain: this.#chain?.id, reason }, "a target is incomplete, and stops serving");
    this.#leavePost();
    this.#setCondition("lacking");
    this.node.announce();
  }

  close(): void {
    this.#leavePost();
    void this.#resync?.cancel();
    this.#chain = undefined;
    this.log.close();
  }

  /** The chain takes this target for a complete copy. */
  get #isRelied(): boolean {
    return this.#state === "serving" || this.#state === "lastsrv";
  }

  /** The chain starts again from whatever is here, under a version that no other log has. */
  #foundHistory(chain: Chain): void {
    this.log.commitThrough(this.log.durable);
    this.log.restart(makeVersion(chain.version, 0, 0));
    this.#setCondition("whole");
  }

  #localState(): LocalState {
    if (this.#isRelied) {
      if (!this.whole) return "offline";
      return this.#post === undefined ? "online" : "up-to-date";
    }
    return this.whole && this.#unsavedNotes === 0 && this.#post?.authoritative ? "up-to-date" : "online";
  }

  async #takePost(chain: Chain): Promise<void> {
    await this.#saveNote();
    const isServing = this.#state === "serving";
    if (this.#chain !== chain || !(isServing ? this.whole : this.#state === "syncing")) return;
    this.#stored = chain;
    if (isServing && !this.#verified) await this.#verify(chain);
    if (this.#stored !== chain) return;
    this.#verified = true;
    this.#post = new Post(this, chain);
    this.advance();
    this.node.announce();
  }

  /** A disk that was rolled back, or that lied about a flush, has lost the end of its log without a trace. */
  async #verify(chain: Chain): Promise<void> {
    const backoff = new Backoff(this.node.host.clock);
    const place = serving(chain).findIndex(({ node }) => node === this.node.id);
    // What a later target was told is durable here, it may commit at any moment.
    const isAhead = ({ committed, confirmed }: Probed, other: number): boolean =>
      committed > this.log.last || (other >= place && confirmed > this.log.last);
    while (this.#stored === chain) {
      try {
        const others = await probeOthers(this.node, chain, serving(chain));
        if (this.#stored === chain && others.some(isAhead)) {
          this.disqualify("its log lacks updates that another target relies on");
        }
        return;
      } catch (error) {
        expectFault(error);
        if (this.#stored === chain) await backoff.pause();
      }
    }
  }

  #leavePost(): void {
    const post = this.#post;
    this.#stored = undefined;
    this.#post = undefined;
    post?.close();
  }

  #setCondition(condition: Condition): void {
    this.#copiesEnded = Promise.all([this.#copiesEnded, this.#resync?.cancel()]).then(() => {});
    this.#resync = undefined;
    this.#condition = condition;
    this.#saveNote().then(() => this.node.announce(), expectFault);
  }

  async #saveNote(): Promise<void> {
    this.#unsavedNotes++;
    await this.store.saveNote(encode(Note, { chain: must(this.#newest), condition: this.#condition }));
    this.#unsavedNotes--;
    this.#savedNotes++;
  }

  #notAt(chainVersion: number): Fault {
    return new Fault("StaleChain", `${this.node.id} has no place in version ${chainVersion} of the chain`);
  }
}
