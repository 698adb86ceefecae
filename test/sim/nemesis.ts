/** Injects faults. They overlap freely, but never destroy more copies than the cluster promises to survive. */
import { MiB } from "../../src/core/bytes.ts";
import { isSettled } from "./checks.ts";
import type { SimCluster, SimNode } from "./cluster.ts";
import type { FakeDevice, Operation } from "./disk.ts";
import { rotEveryCopy } from "./rot.ts";
import type { Workers } from "./workers.ts";
import type { World } from "./world.ts";

/** Makes trouble, and returns what ends it. Undefined if it cannot strike now. */
type Fault = () => (() => void) | undefined;

const nothingToUndo = () => {};
/** Shorter than the default, so that a dead client costs less waiting. */
export const SESSION_EXPIRY_MS = 12_000;
const MAX_DRIFT = 0.02;
const HARMS = ["emptied_disk", "failing_disk", "hung_disk", "rolled_back_disk", "rot"];
const HUNG_MS = 1e8;
const PROLONG_MS = 6000;

export class Nemesis {
  injected = 0;
  /** A device was rotted, so damage may lie unread until a scrub. */
  rotted = false;
  rolledBack = false;
  /** A client is away for longer than its session lasts. */
  lostClient = false;
  readonly #cluster: SimCluster;
  readonly #world: World;
  readonly #workers: Workers;
  readonly #faults: [string, Fault][];
  readonly #undos = new Set<() => void>();
  readonly #log: (line: string) => void;
  /** While a node has damage that the cluster has not noticed, the other copies are left alone. */
  #hidden: { node: SimNode; noticed(): boolean } | undefined;
  readonly #doomed = new Set<FakeDevice>();
  #storageFaults = 0;
  #calmSince = 0;
  #script: Promise<void> | undefined;
  #calm = false;

  constructor(cluster: SimCluster, workers: Workers, log: (line: string) => void) {
    this.#cluster = cluster;
    this.#world = cluster.world;
    this.#workers = workers;
    this.#log = log;
    const all = Object.entries(this.#catalogue());
    const chosen = all.filter(() => this.#world.random.chance(0.4));
    this.#faults = [...chosen, ...all.slice(0, 3).filter(() => this.#world.random.chance(0.7)), all[0]];
  }

  /** Strikes `count` times, each time in the middle of a rush of work. */
  async run(count: number): Promise<void> {
    const { random } = this.#world;
    while (this.injected < count) {
      // Some come on the heels of the last, and some just as its node is being taken back.
      await this.#world.sleep(random.pick([random.between(0, 30), random.between(0, 700), random.between(1500, 3000)]));
      this.#workers.rush();
      await this.#world.sleep(random.between(0, 8));
      // Harm to a disk needs a calm cluster, which is rare, so it gets the first turn.
      const harms = this.#faults.filter(([name]) => HARMS.includes(name));
      if (harms.length > 0 && random.chance(0.4) && this.#strike(...random.pick(harms))) continue;
      for (let tries = 0; tries < 10 && !this.#strike(...random.pick(this.#faults)); tries++);
    }
    await this.#world.sleep(random.between(0, 3000));
  }

  /** Some faults are scripts with checks of their own. */
  finished(): Promise<unknown> {
    return this.#script ?? Promise.resolve();
  }

  /** Ends every fault, as time and an operator would. */
  relent(): void {
    this.#calm = true;
    this.#cluster.onPublish = undefined;
    for (const undo of this.#undos) undo();
    for (const device of this.#doomed) device.failing = () => false;
    this.repair();
  }

  /** Swaps each disk that has failed for a blank one, and restarts what has died. */
  repair(): void {
    for (const node of this.#cluster.nodes) {
      this.#revive(node);
      node.bays.forEach((bay, i) => {
        if (bay.failure === undefined || bay.failure.code === "NoSpace" || node.devices[i].usedBytes === 0) return;
        if (!this.#doomed.has(node.devices[i])) throw new Error(`a sound disk failed: ${bay.failure.message}`);
        if (node.devices[i].latencyMs === HUNG_MS || node.devices[i].inUse) return;
        node.devices[i].empty();
      });
    }
  }

  #strike(name: string, fault: Fault): boolean {
    const { random, metrics } = this.#world;
    if (this.#hidden?.noticed()) this.#hidden = undefined;
    const end = fault();
    if (end === undefined) return false;
    this.injected++;
    metrics.count(`fault_${name}`);
    const undo = (): void => {
      if (!this.#undos.delete(undo)) return;
      this.#log(`${name} ends`);
      end();
      this.#workers.rush();
    };
    this.#undos.add(undo);
    // Shorter than a lease, about as long, or well past it.
    const lasts = random.pick([random.between(0, 300), random.between(1700, 2500), random.between(2500, 6000)]);
    this.#log(`${name} for ${lasts.toFixed(0)} ms`);
    this.#world.after(lasts, undo);
    return true;
  }

  /** Makes a fault outlast every timeout that waits for it to pass. */
  #prolong(end: () => void, lastsMs = PROLONG_MS): () => void {
    const undo = (): void => void (this.#undos.delete(undo) && end());
    this.#undos.add(undo);
    return () => this.#world.after(lastsMs, undo);
  }

  #revive(node: SimNode): void {
    const { random } = this.#world;
    if (node.process !== undefined) return;
    node.clock = {
      clockRate: random.between(1 - MAX_DRIFT, 1 + MAX_DRIFT),
      clockOriginMs: random.below(1e9),
      wallOffsetMs: random.between(-2000, 2000),
    };
    node.start();
  }

  /** Troubles some nodes, unless that would touch a copy that hidden damage leaves the cluster relying on. */
  #trouble(nodes: readonly SimNode[], begin: () => void, end: () => void): (() => void) | undefined {
    const storage = nodes.filter(({ role }) => role === "storage");
    if (this.#hidden && storage.some((node) => node !== this.#hidden?.node)) return undefined;
    this.#log(`striking ${nodes.map(({ id }) => id)}`);
    this.#storageFaults += storage.length;
    begin();
    return () => {
      this.#storageFaults -= storage.length;
      if (storage.length > 0) this.#calmSince = this.#world.now;
      end();
    };
  }

  #stop(nodes: readonly SimNode[], how: (node: SimNode) => void): (() => void) | undefined {
    const { random } = this.#world;
    const restart = () => nodes.map((node) => this.#world.after(random.pick([0, 0, 400]), () => this.#revive(node)));
    return this.#trouble(nodes, () => nodes.map(how), restart);
  }

  #cut(nodes: readonly SimNode[], links: readonly (readonly [string, string])[]): (() => void) | undefined {
    const { network } = this.#world;
    const cut = () => {
      this.#log(`cutting ${links.map((link) => link.join(">"))}`);
      for (const [from, to] of links) network.partition(from, to);
    };
    return this.#trouble(nodes, cut, () => links.map(([from, to]) => network.heal(from, to)));
  }

  /** Damages one disk, only while every other copy is whole and serving, and in no danger of being dropped. */
  #damage(harm: (node: SimNode, device: FakeDevice) => (() => boolean) | undefined): (() => void) | undefined {
    const { storage, shape } = this.#cluster;
    const calm = this.#storageFaults === 0 && this.#world.now - this.#calmSince > 700 && this.#hidden === undefined;
    if (shape.replicas < 2 || !calm || !isSettled(this.#cluster)) return undefined;
    const node = this.#world.random.pick(storage);
    const device = this.#world.random.pick(node.devices);
    const noticed = harm(node, device);
    if (noticed === undefined) return undefined;
    this.#log(`damaging ${device.path}`);
    this.#hidden = { node, noticed };
    return () => this.repair();
  }

  /** Holds once the routing has dropped every target that the device now has. */
  #dropped(node: SimNode, device: FakeDevice): () => boolean {
    const disk = node.devices.indexOf(device);
    const { incarnation } = node.bays[disk].report();
    this.#doomed.add(device);
    const reliedOn = ({ state, ...target }: { state: string; incarnation: string }) =>
      target.incarnation === incarnation && state !== "offline" && state !== "waiting";
    return () => !this.#cluster.routing.chains.some(({ targets }) => targets.some(reliedOn));
  }

  #catalogue(): Record<string, Fault> {
    const { random, network } = this.#world;
    const cluster = this.#cluster;
    const { storage, managers, nodes } = cluster;
    const anyNode = () => random.pick(random.chance(0.7) ? storage : nodes);
    const some = <T>(all: readonly T[]) => all.filter(() => random.chance(0.5));
    const clients = () => this.#workers.clients.map(({ process }) => process.machine);
    const bothWays = (inside: string[], outside: string[]) =>
      inside.flatMap((a) => outside.flatMap((b) => [[a, b] as const, [b, a] as const]));

    return {
      crash: () => this.#stop([anyNode()], (node) => node.kill()),
      power_cut: () => this.#stop([anyNode()], (node) => node.cutPower()),
      island: () => {
        // A client that shares a node's fate keeps the old routing, and so goes on reading from that node.
        const node = anyNode();
        const inside = [node.id, random.pick(clients())];
        const outside = [...nodes.map(({ id }) => id), ...clients()].filter((name) => !inside.includes(name));
        return this.#cut([node], bothWays(inside, outside));
      },
      blackout: () => this.#stop(random.chance(0.5) ? nodes : storage, (node) => node.cutPower()),
      partial_blackout: () => this.#stop(some(nodes), (node) => node.cutPower()),
      // A stop can outlast the storm: a metadata service first ships its log, which waits for the KV.
      shutdown: () => this.#stop([anyNode()], (node) => void node.stop().then(() => this.#calm && this.#revive(node))),
      pause: () => {
        const node = anyNode();
        const { process } = node;
        return this.#trouble(
          [node],
          () => process?.pause(),
          () => process?.resume(),
        );
      },
      manager_pause: () => {
        const { process } = random.pick(managers);
        process?.pause();
        return () => process?.resume();
      },
      manager_outage: () => this.#stop(managers, (node) => node.kill()),
      one_way_partition: () => {
        const pair = [anyNode(), anyNode()];
        return pair[0] === pair[1] ? undefined : this.#cut(pair, [[pair[0].id, pair[1].id]]);
      },
      cut_from_siblings: () => {
        const node = random.pick(storage);
        return this.#cut(
          storage,
          bothWays(
            [node.id],
            storage.filter((other) => other !== node).map(({ id }) => id),
          ),
        );
      },
      cut_from_managers: () => {
        const cut = some(storage);
        return this.#cut(
          cut,
          bothWays(
            cut.map(({ id }) => id),
            managers.map(({ id }) => id),
          ),
        );
      },
      client_partition: () => {
        const link = [random.pick(clients()), anyNode().id] as const;
        return this.#cut([], [random.chance(0.5) ? link : [link[1], link[0]]]);
      },
      broken_connections: () => {
        const node = anyNode();
        const reset = () => network.breakConnections(node.id);
        const resets = Array.from({ length: 4 }, (_, i) => this.#world.after(i * random.between(0, 4), reset));
        return () => resets.map((timer) => timer.cancel());
      },
      late_packets: () => {
        // What an abandoned connection still holds arrives after what its successor carried.
        const held = [...network.streams].filter(({ owner }) => owner.name === random.pick(storage).id);
        const end = this.#trouble(
          storage,
          () => held.map((stream) => stream.hold()),
          () => held.map((stream) => stream.letGo()),
        );
        return end && this.#prolong(end);
      },
      slow_network: () => {
        network.options.maxDelayMs = random.pick([5, 30]);
        return () => Object.assign(network.options, { maxDelayMs: 0.5 });
      },
      slow_disk: () => {
        const device = random.pick(random.pick(storage).devices);
        if (device.latencyMs === HUNG_MS) return undefined;
        device.latencyMs = random.pick([5, 40]);
        return () => Object.assign(device, { latencyMs: 0.5 });
      },
      client_crash: () => {
        this.#workers.replace(random.pick(this.#workers.clients));
        return nothingToUndo;
      },
      client_pause: () => {
        const { process } = random.pick(this.#workers.clients);
        process.pause();
        return () => process.resume();
      },
      kv_unknown_commits: () => {
        const { faults } = random.pick([cluster.managerKv, cluster.metaKv]);
        Object.assign(faults, { unknownChance: 0.3, conflictChance: 0.1, maxDelayMs: random.pick([0.2, 300]) });
        return () => Object.assign(faults, { unknownChance: 0, conflictChance: 0, maxDelayMs: 0.2 });
      },
      kv_outage: () => {
        const { faults } = random.pick([cluster.managerKv, cluster.metaKv]);
        faults.down = true;
        return () => Object.assign(faults, { down: false });
      },
      spoiled_packets: () => {
        let left = 3;
        network.tamper = (bytes) => {
          // Only payloads repeat like this. The rest of a frame has no checksum but TCP's own.
          const at = bytes.length >>> 1;
          const isPayload = bytes.length > 200 && bytes.compare(bytes, at, at + 70, at + 7, at + 77) === 0;
          if (isPayload && bytes[at] !== bytes[at + 1] && random.chance(0.1) && left-- > 0) bytes[at + 35] ^= 1;
        };
        return () => Object.assign(network, { tamper: undefined });
      },
      long_partition: () => {
        const pair = [random.pick(storage), random.pick(storage)];
        const end = pair[0] === pair[1] ? undefined : this.#cut(pair, bothWays([pair[0].id], [pair[1].id]));
        return end && this.#prolong(end);
      },
      stall_while_publishing: () => {
        const { faults } = cluster.managerKv;
        cluster.onPublish = ({ process }) => {
          cluster.onPublish = undefined;
          const pause = random.chance(0.6);
          if (pause) process?.pause();
          else faults.down = true;
          this.#prolong(() => (pause ? process?.resume() : Object.assign(faults, { down: false })))();
        };
        return this.#stop([random.pick(storage)], (node) => node.kill());
      },
      lost_client: () => {
        if (this.lostClient || random.chance(0.5)) return undefined;
        this.lostClient = true;
        const { process } = random.pick(this.#workers.clients);
        process.pause();
        this.#world.after(SESSION_EXPIRY_MS + 3000, () => process.resume());
        return nothingToUndo;
      },
      full_disk: () => {
        const device = random.pick(random.pick(storage).devices);
        device.fill(random.pick([0, MiB / 8]));
        return () => Object.assign(device, { foreignBytes: 0 });
      },
      emptied_disk: () =>
        this.#damage((node, device) => {
          this.#dropped(node, device);
          node.kill();
          device.empty();
          return () => true;
        }),
      failing_disk: () =>
        this.#damage((node, device) => {
          const broken = random.pick<Operation | undefined>(["read", "write", "flush", "index", undefined]);
          device.failing = (operation) => broken === undefined || operation === broken;
          return this.#dropped(node, device);
        }),
      hung_disk: () =>
        this.#damage((node, device) => {
          device.latencyMs = HUNG_MS;
          // Only a restart gets rid of the calls that never return.
          this.#prolong(() => {
            node.kill();
            device.latencyMs = 0.5;
            this.#revive(node);
          }, 2 * PROLONG_MS)();
          this.#doomed.add(device);
          return () => device.latencyMs !== HUNG_MS;
        }),
      rolled_back_disk: () =>
        this.#damage((node, device) => {
          const restore = device.snapshot();
          let checked = () => false;
          this.#world.after(random.between(0, 50), () => {
            node.kill();
            restore();
            this.#revive(node);
            checked = () => node.replicas.length > 0 && node.replicas.every(({ post }) => post?.serving);
          });
          this.rolledBack = true;
          return () => checked();
        }),
      rot_in_every_copy: () => {
        if (this.#script !== undefined) return undefined;
        this.#script = rotEveryCopy(cluster).catch(this.#world.fail);
        return nothingToUndo;
      },
      rot: () =>
        this.#damage((_, device) => {
          const spoil = () => Array.from({ length: 1 + random.below(30) }, () => device.rot()).includes(true);
          if (!spoil()) return undefined;
          this.rotted = true;
          return () => false;
        }),
    };
  }
}
