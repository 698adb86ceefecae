/** Binds the operations to their methods, and runs the background work. It keeps nothing that a restart would miss. */
import type { Chains } from "../chain/contract.ts";
import { MiB } from "../core/bytes.ts";
import { every, type Timer } from "../core/clock.ts";
import { expectFault, Fault, isFault } from "../core/errors.ts";
import type { Layout } from "../core/layout.ts";
import { DEFAULT_PATIENCE_MS } from "../core/retry.ts";
import type { Kv } from "../kv/kv.ts";
import * as Locks from "../protocol/locks.ts";
import type { Space } from "../protocol/manager.ts";
import * as Meta from "../protocol/meta.ts";
import { type ChainTable, DEFAULT_TABLE } from "../protocol/routing.ts";
import * as Trees from "../protocol/trees.ts";
import * as Xattrs from "../protocol/xattrs.ts";
import type { Method } from "../rpc/method.ts";
import { Collector } from "./collector.ts";
import { Cuts } from "./cuts.ts";
import { CutPending, create, openToRead, openToWrite, release, sync, truncate } from "./files.ts";
import { type Birth, formatOnce, make, setattr, symlink } from "./inodes.ts";
import { Layouts } from "./layouts.ts";
import { leaseIsDue } from "./leases.ts";
import { link, rename, rmdir, unlink } from "./links.ts";
import { grantable, setLocks, testLock } from "./locks.ts";
import { getattr, lookup, readdir, readlink, resolve } from "./lookups.ts";
import { measure } from "./measuring.ts";
import type { MetaHost, Namespace } from "./namespace.ts";
import { finishRazings, removeTree } from "./razing.ts";
import { listTrash, purge, restore } from "./restoring.ts";
import { Results, requestClock } from "./results.ts";
import { SessionWatch } from "./sessions.ts";
import { Store } from "./store.ts";
import { surveyChain } from "./survey.ts";
import { TrashKeeper } from "./trash-keeper.ts";
import { sumUsage } from "./usage.ts";
import { Watches } from "./watches.ts";
import { getXattr, listXattrs, setXattr } from "./xattrs.ts";

export interface MetaSettings {
  /** Given to the root when the file system is made. */
  readonly layout: Meta.DirectoryLayout;
  /** Likewise. */
  readonly trashMs: number;
  /** The pause between rounds of each background job. */
  readonly roundMs: number;
  readonly sessionExpiryMs: number;
  /** How long a request's result is kept. Well above a client's patience. */
  readonly resultRetentionMs: number;
  /** How long a deleted file's fences stay, against a lost writer that wakes up. */
  readonly fenceLingerMs: number;
}

export const DEFAULT_SETTINGS: MetaSettings = {
  layout: { table: DEFAULT_TABLE, chunkSize: MiB, stripe: 16 },
  trashMs: Trees.DEFAULT_TRASH_MS,
  roundMs: 1000,
  sessionExpiryMs: Meta.SESSION_EXPIRY_MS,
  resultRetentionMs: 3 * DEFAULT_PATIENCE_MS,
  fenceLingerMs: 3_600_000,
};

/** What the service needs of the rest of the cluster. */
export interface Surroundings {
  /** The cluster's id. */
  readonly cluster: string;
  readonly chains: Chains;
  table(id: number): ChainTable | undefined;
  /** Whether this service does the background work. If several think so, they only waste effort. */
  onDuty(): boolean;
  space(): Promise<Space>;
  /** For a store that is a single copy: resolves once every commit so far has reached its second one. */
  secured?(): Promise<void>;
}

export type Register = <Request, Response>(
  method: Method<Request, Response>,
  handler: (request: Request) => Promise<Response>,
) => void;

type Operation<Request, Response> = (space: Namespace, request: Request) => Promise<Response>;

export class Metadata {
  readonly #store: Store;
  readonly #layouts: Layouts;
  readonly #results: Results;
  readonly #cuts: Cuts;
  readonly #trash: TrashKeeper;
  readonly #jobs: Timer[];
  #closed = false;

  static async open(
    host: MetaHost,
    kv: Kv,
    around: Surroundings,
    tuning: Partial<MetaSettings> = {},
  ): Promise<Metadata> {
    const settings = { ...DEFAULT_SETTINGS, ...tuning };
    const store = new Store(host, kv, async () => around.secured?.());
    await store.run((space) => formatOnce(space, around.cluster, settings));
    return new Metadata(store, around, settings);
  }

  private constructor(store: Store, around: Surroundings, settings: MetaSettings) {
    this.#store = store;
    this.#layouts = new Layouts(store.host.random, (id) => around.table(id));
    this.#results = new Results(store, settings.resultRetentionMs);
    this.#cuts = new Cuts(store, around.chains, this.#layouts);
    const collector = new Collector(store, around.chains, this.#layouts, settings.fenceLingerMs);
    const sessions = new SessionWatch(store, Math.ceil(settings.sessionExpiryMs / settings.roundMs));
    this.#trash = new TrashKeeper(store, collector, () => around.space());
    const jobs = {
      sessions: () => sessions.round(),
      cuts: () => this.#cuts.finishAll(),
      usage: () => sumUsage(store),
      trees: () => finishRazings(store),
      trash: () => this.#trash.round(),
      chunks: () => collector.collectDeleted(),
      fences: () => collector.collectBuried(),
      results: async () => {
        while (await this.#results.sweep());
      },
    };
    this.#jobs = Object.entries(jobs).map(([name, job]) => this.#schedule(name, job, around, settings.roundMs));
  }

  serve(register: Register): void {
    const store = this.#store;
    const handle: Register = (method, handler) => register(method, (request) => this.#answer(handler, request));
    /** For what is safe to repeat. */
    const plain = <Request, Response>(method: Method<Request, Response>, operation: Operation<Request, Response>) =>
      handle(method, (request) => store.run((space) => operation(space, request)));
    const once = <Request extends { readonly id: Meta.RequestId }, Response>(
      method: Method<Request, Response>,
      operation: Operation<Request, Response>,
    ) =>
      handle(method, (request) =>
        this.#results.once(request.id, method.response, (space) => operation(space, request)),
      );

    plain(Meta.lookup, lookup);
    plain(Meta.resolve, resolve);
    plain(Meta.getattr, getattr);
    plain(Meta.readdir, readdir);
    plain(Meta.readlink, readlink);
    plain(Meta.renew, async (space, { session }) => {
      if (session !== undefined) space.keepAlive(session);
      return { now: await requestClock(space) };
    });

    handle(Meta.surveyChain, (request) => surveyChain(store, this.#layouts, request));

    const { clock } = store.host;
    const lockWatches = new Watches<Meta.RequestOf<typeof Locks.watchLock>>(clock, (inode, wishes) =>
      store.run((space) => grantable(space, inode, wishes)),
    );
    handle(Locks.watchLock, (request) => lockWatches.wait(request.inode, request));
    plain(Locks.testLock, testLock);
    handle(Locks.setLocks, async (request) => {
      const inode = await this.#results.once(request.id, Locks.setLocks.response, (space) => setLocks(space, request));
      lockWatches.notify(request.inode);
      return inode;
    });

    const leaseWatches = new Watches<Meta.RequestOf<typeof Locks.watchLease>>(clock, async (inode, wishes) => {
      const record = await store.run((space) => space.find(inode));
      return wishes.filter(({ session, holding }) => leaseIsDue(record, session, holding));
    });
    handle(Locks.watchLease, (request) => leaseWatches.wait(request.inode, request));
    handle(Meta.sync, async (request) => {
      const inode = await this.#results.once(request.id, Meta.Inode, (space) => sync(space, request));
      leaseWatches.notify(inode.id);
      return inode;
    });
    handle(Meta.release, async (request) => {
      for (const inode of await store.run((space) => release(space, request))) leaseWatches.notify(inode);
      return undefined;
    });

    plain(Xattrs.getXattr, getXattr);
    plain(Xattrs.listXattrs, listXattrs);
    once(Xattrs.setXattr, setXattr);

    handle(Trees.usage, (request) => measure(store, request));
    handle(Trees.makeRoom, async () => ({ freed: await this.#trash.makeRoom() }));
    plain(Trees.listTrash, listTrash);
    once(Trees.removeTree, removeTree);
    once(Trees.restore, restore);
    once(Trees.purge, purge);

    handle(Meta.setattr, async (request) => {
      const inode = await this.#results.once(request.id, Meta.Inode, (space) => setattr(space, request, this.#layouts));
      // A new quota knows nothing of what is pending below it.
      if (request.quota !== undefined) await sumUsage(store);
      return inode;
    });
    once(Meta.link, link);
    once(Meta.unlink, unlink);
    once(Meta.rmdir, rmdir);
    once(Meta.rename, rename);

    handle(Meta.mkdir, (request) =>
      this.#bear(request.id, Meta.Changed, (space, birth) => make(space, { ...request, type: "directory" }, birth)),
    );
    handle(Meta.mknod, (request) =>
      this.#bear(request.id, Meta.Changed, (space, birth) => make(space, request, birth)),
    );
    handle(Meta.symlink, (request) =>
      this.#bear(request.id, Meta.Changed, (space, birth) => symlink(space, request, birth)),
    );

    // These three answer with the inode as their cut will leave it, so they must see the cut through first.
    handle(Meta.create, async (request) => {
      const made = await this.#bear(request.id, Meta.create.response, (space, birth) => create(space, request, birth));
      if (request.truncate && !made.created) await this.#cuts.finish(made.inode.id);
      return made;
    });
    handle(Meta.open, async (request) => {
      const { write } = request;
      if (write === undefined) return store.run((space) => openToRead(space, request));
      const inode = await this.#results.once(write.id, Meta.Inode, (space) => openToWrite(space, request, write));
      if (write.truncate) await this.#cuts.finish(inode.id);
      return inode;
    });
    handle(Meta.truncate, async (request) => {
      const inode = await this.#results.once(request.id, Meta.Inode, (space) => truncate(space, request));
      await this.#cuts.finish(inode.id);
      return inode;
    });
  }

  /** Stops the background work. What it leaves unfinished is on record for the next service. */
  close(): void {
    this.#closed = true;
    for (const job of this.#jobs) job.cancel();
  }

  /** Runs a mutation that may need a new inode. */
  async #bear<T>(
    id: Meta.RequestId,
    layout: Layout<T>,
    mutation: (space: Namespace, birth: Birth) => Promise<T>,
  ): Promise<T> {
    const birth = { id: await this.#store.newInodeId(), layouts: this.#layouts };
    return this.#results.once(id, layout, (space) => mutation(space, birth));
  }

  async #answer<Request, Response>(handler: (request: Request) => Promise<Response>, request: Request) {
    let pending: CutPending | undefined;
    for (;;) {
      try {
        if (pending !== undefined) await this.#cuts.finish(pending.inode);
        return await handler(request);
      } catch (error) {
        if (!(error instanceof CutPending)) throw forClient(error);
        this.#store.host.metrics.count("meta_waited_for_cut");
        pending = error;
      }
    }
  }

  #schedule(name: string, job: () => Promise<unknown>, around: Surroundings, roundMs: number): Timer {
    const { clock, log, metrics } = this.#store.host;
    let failing = false;
    return every(clock, roundMs, async () => {
      if (!around.onDuty()) return;
      try {
        await job();
        failing = false;
      } catch (error) {
        const { message } = expectFault(error);
        metrics.count("meta_job_failed");
        if (!failing && !this.#closed) log.warn({ job: name, cause: message }, "background work is held up");
        failing = true;
      }
    });
  }
}

/** The service's patience is short, and it may be stopping. The client's is long, and it can ask another. */
function forClient(error: unknown): unknown {
  const passing = isFault(error) && (error.code === "Unavailable" || error.code === "Closed");
  return passing ? new Fault("Busy", error.message) : error;
}
