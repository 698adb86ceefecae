import { usualReader } from "../chain/routing-view.ts";
import type { Timer } from "../core/clock.ts";
import { expectFault, Fault } from "../core/errors.ts";
import type { ChunkEngine, EngineEvents } from "../engine/contract.ts";
import { openEngine } from "../engine/engine.ts";
import type { EngineSizes } from "../engine/sizes.ts";
import type { DiskReport } from "../protocol/manager.ts";
import type { Routing } from "../protocol/routing.ts";
import type { NodeContext } from "./context.ts";
import { Mender } from "./mender.ts";
import { type OpenDisk, saveCharter } from "./notes.ts";
import { Replica } from "./replica.ts";
import { Scrubber } from "./scrubber.ts";

/** In the time after which a disk counts as hung. */
export const PROGRESS_CHECKS = 6;

export interface DiskOptions {
  readonly path: string;
  /** The same for all disks that draw on the same free space, on any node. */
  readonly device: string;
  /** The most that it may hold. Otherwise it may fill the device. */
  readonly capacity?: number;
  /** The service closes what it opens. It opens a failed disk again, to see whether it has been replaced. */
  open(): Promise<OpenDisk>;
}

export interface BayOptions extends DiskOptions {
  readonly cluster: string;
  /** The disk's place in its node's list. */
  readonly place: number;
  readonly sizes: EngineSizes | undefined;
  readonly setup: string;
}

/** One place for a disk, and the targets on the disk that is there now. Its failure touches no other bay. */
export class Bay {
  readonly replicas = new Map<number, Replica>();
  readonly #node: NodeContext;
  readonly #options: BayOptions;
  readonly #mender = new Mender();
  #engine: ChunkEngine | undefined;
  #scrubber: Scrubber | undefined;
  #failure: Fault | undefined;
  /** It was only full or slow, and has lost no write. */
  #sound = false;
  /** How many checks each unflushed write has been seen in. */
  #waits = new Map<string, number>();
  #watch: Timer | undefined;
  /** Opening and closing the disk, which `close` must wait for. */
  #busy: Promise<void> = Promise.resolve();
  #closed = false;

  constructor(node: NodeContext, options: BayOptions) {
    this.#node = node;
    this.#options = options;
  }

  get engine(): ChunkEngine | undefined {
    return this.#engine;
  }

  get failure(): Fault | undefined {
    return this.#failure;
  }

  /** A broken disk is reported as failed. A mistake, such as another node's disk, is thrown. */
  async open(): Promise<void> {
    try {
      await this.#mount(await this.#options.open());
    } catch (error) {
      const fault = expectFault(error);
      if (!["DiskFailed", "Corrupt", "NoSpace"].includes(fault.code)) throw fault;
      this.#fail(fault);
    }
  }

  follow(routing: Routing): void {
    const engine = this.#engine;
    if (engine === undefined) return;
    saveCharter(engine, this.#options.setup, routing).catch(expectFault);
    for (const chain of routing.chains) {
      if (!chain.targets.some(({ node, disk }) => node === this.#node.id && disk === this.#options.place)) continue;
      const replica = this.replicas.get(chain.id) ?? new Replica(this.#node, engine, chain.id);
      this.replicas.set(chain.id, replica);
      replica.follow(chain);
    }
  }

  /** Call it at a steady pace. Counting calls, not time, keeps a pause of this process from looking like a hung disk. */
  checkProgress(): void {
    const before = this.#waits;
    this.#waits = new Map();
    for (const [chain, { unflushed }] of this.replicas) {
      if (unflushed === undefined) continue;
      const what = `${chain} ${unflushed}`;
      this.#waits.set(what, (before.get(what) ?? 0) + 1);
    }
    if (Math.max(0, ...this.#waits.values()) > PROGRESS_CHECKS) {
      this.#node.host.metrics.count("disk_hung");
      const seconds = this.#node.limits.hungDiskMs / 1000;
      const cause = `${this.#options.path} has not finished a write in ${seconds} s; check its device`;
      this.#fail(new Fault("DiskFailed", cause), { sound: true });
    }
  }

  report(): DiskReport {
    const { path, device, capacity: limit } = this.#options;
    const { capacity = 0, used = 0, available = 0 } = this.#engine?.space() ?? {};
    return {
      path,
      incarnation: this.#engine?.incarnation ?? "",
      // A disk with a size of its own does not compete for the device's free space.
      device: limit === undefined ? device : `${device} ${this.#node.id} ${path}`,
      capacity,
      used,
      available,
      failure: this.#failure?.message,
    };
  }

  async close(): Promise<void> {
    this.#closed = true;
    this.#watch?.cancel();
    const unmounted = this.#unmount();
    await this.#busy;
    await unmounted;
    await this.#unmount();
  }

  async #mount({ disk, index }: OpenDisk): Promise<void> {
    const { host, id: node, routing } = this.#node;
    const { cluster, place, capacity, sizes } = this.#options;
    const events: EngineEvents = {
      onDamage: (chain, key) => {
        const replica = this.replicas.get(chain);
        if (replica !== undefined) this.#mender.report(replica, key);
      },
      isReadElsewhere: (chain, key) => usualReader(routing.servingNodes(chain), key)?.id !== node,
      onFailure: (fault) => this.#fail(fault),
    };
    const options = { owner: { cluster, node, disk: place }, capacity, sizes };
    this.#engine = await openEngine(host, disk, index, options, events);
    this.#failure = undefined;
    if (this.#closed) return;
    this.#scrubber = new Scrubber(this.#node, this.replicas);
    this.follow(routing.current);
  }

  /** The targets stop in this very turn, so that the next heartbeat may give them up. */
  async #unmount(): Promise<void> {
    const engine = this.#engine;
    this.#engine = undefined;
    this.#scrubber?.close();
    for (const replica of this.replicas.values()) replica.close();
    this.replicas.clear();
    await engine?.close().catch(expectFault);
  }

  #fail(fault: Fault, { sound = fault.code === "NoSpace" } = {}): void {
    this.#sound = sound && (this.#failure === undefined || this.#sound);
    if (this.#failure !== undefined) return;
    const { log, metrics } = this.#node.host;
    log.error({ disk: this.#options.path, cause: fault.message }, "a disk has failed, and its targets are offline");
    metrics.count("disk_failed");
    this.#failure = fault;
    this.#busy = this.#unmount().then(() => this.#awaitReplacement());
    this.#node.announce();
  }

  /** A sound disk is tried again. A broken one must be blank: what it seems to hold may be in memory alone. */
  #awaitReplacement(): void {
    if (this.#closed) return;
    const { host, limits } = this.#node;
    const check = async (): Promise<void> => {
      const found = await this.#options.open();
      const usable = this.#sound || (await found.disk.list().then(isBlank, () => false));
      if (!usable) return found.index.close().finally(() => found.disk.close());
      await this.#mount(found);
      // The manager may have begun to drop this disk's targets since it granted the lease.
      this.#node.renounceLease();
      host.metrics.count("disk_replaced");
      host.log.info({ disk: this.#options.path }, "a disk is back in service");
    };
    this.#watch = host.clock.after(limits.replacementCheckMs, () => {
      this.#busy = check()
        .catch(expectFault)
        .then(() => (this.#engine === undefined ? this.#awaitReplacement() : undefined));
    });
  }
}

function isBlank(names: readonly string[]): boolean {
  return names.every((name) => name === "lost+found");
}
