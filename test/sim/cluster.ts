/**
 * A whole cluster of the shipped services, in a fake world.
 *
 *   const cluster = await SimCluster.start(new World(seed));
 *   const { files } = await cluster.connect("client-1");
 *   await cluster.world.run(files.writeFile("/a", "text"));
 */
import { ClusterLink } from "../../src/chain/link.ts";
import type { Service } from "../../src/chain/service.ts";
import { KiB, MiB } from "../../src/core/bytes.ts";
import { isFault, must } from "../../src/core/errors.ts";
import type { EngineSizes } from "../../src/engine/sizes.ts";
import { FileClient, type FileOptions } from "../../src/files/client.ts";
import { Cluster } from "../../src/files/cluster.ts";
import type { Kv } from "../../src/kv/kv.ts";
import { startManager } from "../../src/manager/service.ts";
import type { MetaSettings } from "../../src/meta/metadata.ts";
import type { MirrorSettings } from "../../src/meta/mirror.ts";
import { startMeta } from "../../src/meta/service.ts";
import { type ClusterStatus, clusterStatus } from "../../src/protocol/manager.ts";
import { DEFAULT_TABLE, type Routing } from "../../src/protocol/routing.ts";
import { deriveCredentials } from "../../src/rpc/credentials.ts";
import type { Role } from "../../src/rpc/method.ts";
import type { StorageLimits } from "../../src/storage/limits.ts";
import type { Replica } from "../../src/storage/replica.ts";
import { type StorageService, startStorage } from "../../src/storage/service.ts";
import { FakeDevice, TINY_SIZES } from "./disk.ts";
import { FakeKv } from "./kv.ts";
import type { ProcessOptions, SimProcess, World } from "./world.ts";

export const SECRET = "a secret for simulated clusters.";
export const CLUSTER = "simulated";
const PORT = 7400;
const POLL_MS = 100;

export interface Shape {
  readonly nodes: number;
  readonly disksPerNode: number;
  readonly replicas: number;
  readonly chainsPerDisk: number;
  readonly managers: number;
  readonly metas: number;
  readonly chunkSize: number;
  readonly diskBytes: number;
  readonly limits: Partial<StorageLimits>;
  readonly sizes: Partial<EngineSizes>;
  readonly meta: Partial<MetaSettings>;
  /** Undefined for no second copy of the metadata. */
  readonly mirror: Partial<MirrorSettings> | undefined;
}

const DEFAULT_SHAPE: Shape = {
  nodes: 3,
  disksPerNode: 1,
  replicas: 3,
  chainsPerDisk: 1,
  managers: 1,
  metas: 1,
  chunkSize: 16 * KiB,
  diskBytes: 256 * MiB,
  limits: {},
  sizes: {},
  meta: {},
  mirror: { pieceBytes: 4 * KiB, minLogBytes: 64 * KiB },
};

/** One service on a machine of its own, which has its name. It outlives the processes that run it. */
export class SimNode {
  readonly id: string;
  readonly role: "manager" | "meta" | "storage";
  readonly devices: FakeDevice[] = [];
  /** For the next process. */
  clock: ProcessOptions = {};
  process: SimProcess | undefined;
  /** Set once the process has started up. */
  service: Service | undefined;
  readonly #cluster: SimCluster;

  constructor(cluster: SimCluster, role: SimNode["role"], number: number) {
    this.#cluster = cluster;
    this.role = role;
    this.id = `${role}-${number}`;
  }

  get address(): string {
    return `${this.id}:${PORT}`;
  }

  get replicas(): Replica[] {
    return this.bays.flatMap((bay) => [...bay.replicas.values()]);
  }

  get bays(): StorageService["bays"] {
    return (this.service as StorageService | undefined)?.bays ?? [];
  }

  replica(chain: number): Replica {
    return must(this.bays.map((bay) => bay.replicas.get(chain)).find(Boolean), `${this.id} has chain ${chain}`);
  }

  /** Does nothing if it runs. It comes up as the world's time moves, and dies if its KV stays down meanwhile. */
  start(): void {
    if (this.process !== undefined) return;
    const process = this.#cluster.world.spawn(this.id, this.id, this.clock);
    this.process = process;
    process.onKill(() => {
      for (const device of this.devices) device.crash();
      this.process = this.service = undefined;
    });
    this.#serve(process).then(
      (service) => {
        if (this.process === process) this.service = service;
      },
      (error) => (isFault(error, "Unavailable") ? process.kill() : this.#cluster.world.fail(error)),
    );
  }

  kill(): void {
    this.process?.kill();
  }

  /** What was not flushed is dropped, kept or torn, as `fate` or the seed says. */
  cutPower(fate?: "drop" | "keep" | "tear"): void {
    this.#cluster.world.cutPower(this.id);
    for (const device of this.devices) device.powerCut(fate && (() => fate));
  }

  /** As SIGTERM. The world must be running. */
  async stop(): Promise<void> {
    const { process, service } = this;
    await service?.close();
    process?.kill();
  }

  #watched(kv: Kv): Kv {
    const begin = () => {
      const attempt = kv.begin();
      const set = attempt.set.bind(attempt);
      attempt.set = (key, value) => {
        if (key.startsWith("CHAN")) this.#cluster.onPublish?.(this);
        set(key, value);
      };
      return attempt;
    };
    return { ...kv, begin };
  }

  #serve({ host }: SimProcess): Promise<Service> {
    const { shape, managerAddresses: managers, managerKv, metaKv } = this.#cluster;
    const { id, address } = this;
    const options = { cluster: CLUSTER, secret: SECRET, managers, id, address, pid: 0, metrics: "" };
    if (this.role === "manager") {
      const plan = { storageNodes: shape.nodes, replicas: shape.replicas, chainsPerDisk: shape.chainsPerDisk };
      return startManager(host, { ...options, kv: this.#watched(managerKv.connect(host)), plan });
    }
    if (this.role === "meta") {
      const settings = { layout: { table: DEFAULT_TABLE, chunkSize: shape.chunkSize, stripe: 16 }, ...shape.meta };
      return startMeta(host, { ...options, kv: metaKv.connect(host), settings, mirror: shape.mirror });
    }
    const disks = this.devices.map((device) => ({
      path: device.path,
      device: device.path,
      open: async () => device.attach(host),
    }));
    return startStorage(host, { ...options, disks, limits: shape.limits, sizes: { ...TINY_SIZES, ...shape.sizes } });
  }
}

export interface SimClient {
  readonly process: SimProcess;
  readonly link: ClusterLink;
  /** By inode. */
  readonly client: FileClient;
  /** By path, as the public library. */
  readonly files: Cluster;
}

export interface ClientOptions extends FileOptions {
  readonly patienceMs?: number;
  readonly role?: Role;
  readonly id?: string;
}

export class SimCluster {
  readonly world: World;
  readonly shape: Shape;
  /** Replace one to lose it. */
  managerKv = new FakeKv();
  metaKv = new FakeKv();
  readonly managers: SimNode[];
  readonly metas: SimNode[];
  readonly storage: SimNode[];
  /** An administrator's link, from a machine that no fault touches. */
  readonly observer: ClusterLink;
  /** Runs when a manager is about to commit a change to a chain. */
  onPublish: ((manager: SimNode) => void) | undefined;

  /** Starts nothing. */
  constructor(world: World, shape: Partial<Shape> = {}) {
    this.world = world;
    this.shape = { ...DEFAULT_SHAPE, ...shape };
    const make = (role: SimNode["role"], length: number) =>
      Array.from({ length }, (_, i) => new SimNode(this, role, i + 1));
    this.managers = make("manager", this.shape.managers);
    this.metas = make("meta", this.shape.metas);
    this.storage = make("storage", this.shape.nodes);
    for (const node of this.storage) {
      for (let disk = 0; disk < this.shape.disksPerNode; disk++) {
        node.devices.push(
          new FakeDevice(world.random, { path: `/${node.id}/${disk}`, capacity: this.shape.diskBytes }),
        );
      }
    }
    this.observer = this.spawnClient("observer", { role: "admin" }).link;
  }

  /** Resolves once every target serves. */
  static async start(world: World, shape: Partial<Shape> = {}): Promise<SimCluster> {
    const cluster = new SimCluster(world, shape);
    for (const node of cluster.nodes) node.start();
    await cluster.healthy();
    return cluster;
  }

  get nodes(): SimNode[] {
    return [...this.managers, ...this.metas, ...this.storage];
  }

  get managerAddresses(): string[] {
    return this.managers.map(({ address }) => address);
  }

  /** The newest that the observer has heard. */
  get routing(): Routing {
    return this.observer.routing.current;
  }

  node(id: string): SimNode {
    return must(this.nodes.find((node) => node.id === id));
  }

  /** The nodes of a chain's targets, head first. */
  members(chain: number): SimNode[] {
    return must(this.observer.routing.chain(chain)).targets.map(({ node }) => this.node(node));
  }

  /** A client on a machine of its own. It has no routing until the world's time moves. */
  spawnClient(name: string, { patienceMs, role = "client", id = name, ...options }: ClientOptions = {}): SimClient {
    const process = this.world.spawn(name);
    const credentials = deriveCredentials(SECRET, { role, id });
    const link = new ClusterLink(process.host, { managers: this.managerAddresses, credentials, patienceMs });
    const client = new FileClient(link, options);
    return { process, link, client, files: new Cluster(client, { uid: 0, gid: 0, umask: 0o022 }, () => link.close()) };
  }

  /** A client that has the routing. */
  async connect(name: string, options: ClientOptions = {}): Promise<SimClient> {
    const client = this.spawnClient(name, options);
    await this.until(() => client.link.routing.current.version >= this.routing.version, 60_000, 1);
    return client;
  }

  /** Undefined while no manager answers. The world must be running. */
  status(): Promise<ClusterStatus | undefined> {
    return this.observer.manager.call(clusterStatus, undefined, 1000).catch(() => undefined);
  }

  /** Runs the world until every target serves, and every metadata service is known to be up. */
  healthy(limitMs = 120_000): Promise<void> {
    return this.until(async () => {
      const status = await this.status();
      // The manager may not have noticed a restart yet.
      const serves = ({ replicas }: SimNode) => replicas.length > 0 && replicas.every(({ post }) => post?.serving);
      if (!status?.healthy || !this.storage.every(serves)) return false;
      this.observer.routing.accept(status.routing);
      return this.metas.every(({ id, process }) => !process || this.observer.routing.node(id)?.state === "up");
    }, limitMs);
  }

  /** Runs the world until `check` holds. */
  until(check: () => boolean | Promise<boolean>, limitMs = 120_000, pollMs = POLL_MS): Promise<void> {
    return this.world.run(async () => {
      while (!(await check())) await this.world.sleep(pollMs);
    }, limitMs);
  }
}
