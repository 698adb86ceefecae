import type { ChunkLoad } from "./chunk-load.ts";
import type { SimClient, SimCluster } from "./cluster.ts";
import type { FileLoad } from "./file-load.ts";
import type { LockLoad } from "./lock-load.ts";
import type { TreeLoad } from "./tree-load.ts";

/** Far longer than any fault lasts, so giving up is a failure of the cluster. */
const PATIENCE_MS = 60_000;
const RUSH_STEPS = 60;

/** Of the steps on files. */
const TREE_SHARE = 0.3;

interface Loads {
  readonly chunks: ChunkLoad;
  readonly files: FileLoad;
  readonly locks: LockLoad;
  readonly trees: TreeLoad;
}

/** The clients and what they run. Most work is done in rushes, so that faults strike while requests are in flight. */
export class Workers {
  readonly clients: SimClient[] = [];
  readonly #cluster: SimCluster;
  readonly #loads: Loads;
  readonly #lockShare: number;
  readonly #loops = new Map<SimClient, Promise<unknown>>();
  readonly #sleepers = new Set<() => void>();
  readonly #fileShare: number;
  readonly #thinkMs: number;
  #rushLeft = RUSH_STEPS;
  #spawned = 0;
  #stopped = false;

  constructor(cluster: SimCluster, loads: Loads) {
    const { random } = cluster.world;
    this.#cluster = cluster;
    this.#loads = loads;
    this.#fileShare = random.pick([0, 0.05, 0.1, 0.1, 0.4]);
    this.#lockShare = random.pick([0, 0, 0.03, 0.15]);
    this.#thinkMs = random.pick([300, 600, 1200]);
    for (let count = 2 + random.below(2); count > 0; count--) this.#spawn();
    cluster.observer.routing.onChange(() => this.rush());
  }

  rush(): void {
    this.#rushLeft = RUSH_STEPS;
    for (const wake of this.#sleepers) wake();
  }

  /** Kills a client in whatever it is doing, and starts another. */
  replace(client: SimClient): void {
    client.process.kill();
    this.clients.splice(this.clients.indexOf(client), 1);
    this.#loops.delete(client);
    this.#spawn();
  }

  /** Resolves once every operation of a living client has returned. */
  async stop(): Promise<void> {
    this.#stopped = true;
    this.rush();
    await Promise.all(this.#loops.values());
  }

  #spawn(): void {
    const { random } = this.#cluster.world;
    const options = { patienceMs: PATIENCE_MS, writeDelayMs: random.pick([1, 50]), dirtyBytes: 32 * 1024 };
    const client = this.#cluster.spawnClient(`client-${++this.#spawned}`, options);
    this.clients.push(client);
    this.#loops.set(client, Promise.all(Array.from({ length: 2 + random.below(3) }, () => this.#work(client))));
  }

  async #work(user: SimClient): Promise<void> {
    const { process, link, client } = user;
    const { chunks, files, locks, trees } = this.#loads;
    const { world } = this.#cluster;
    while (!this.#stopped) {
      await new Promise<void>((resolve) => {
        const start = () => process.host.clock.after(world.random.between(0, 1), resolve);
        if (this.#rushLeft-- > 0) return void start();
        const wake = (): void => {
          timer.cancel();
          this.#sleepers.delete(wake);
          start();
        };
        const timer = world.after(world.random.between(0, this.#thinkMs), wake);
        this.#sleepers.add(wake);
      });
      if (world.random.chance(this.#lockShare)) await locks.step(client);
      else if (!world.random.chance(this.#fileShare)) await chunks.step(link);
      else await (world.random.chance(TREE_SHARE) ? trees.step(user) : files.step(user.files));
    }
  }
}
