import { checksum } from "../../src/core/checksum.ts";
import { Fault } from "../../src/core/errors.ts";
import { makeVersion, NO_VERSION } from "../../src/core/version.ts";
import type { AuditedEngine, Edit, EngineOptions, TargetStore, Update } from "../../src/engine/contract.ts";
import { openEngine } from "../../src/engine/engine.ts";
import { type DeviceOptions, FakeDevice, TINY_SIZES } from "../sim/disk.ts";
import { type SimProcess, World } from "../sim/world.ts";

export const OWNER = { cluster: "test", node: "storage-1", disk: 0 };
export const ALL_KEYS = ["", "\xff\xff"] as const;

let counter = 0;

export function updateOf(target: TargetStore, changes: Record<string, Edit[]>): Update {
  return {
    version: makeVersion(1, 1, ++counter),
    changes: Object.entries(changes).map(([key, edits]) => ({
      key,
      base: target.get(key)?.version ?? NO_VERSION,
      edits,
    })),
  };
}

export async function put(target: TargetStore, changes: Record<string, Edit[]>): Promise<Update> {
  const update = updateOf(target, changes);
  await target.prepare(update);
  target.commit(update.version);
  return update;
}

/** As a client would: bytes that do not match their checksum count as `Corrupt`. */
export function read(target: TargetStore, key: string, offset = 0, length = 2 ** 30, verify = false) {
  return new Promise<Buffer | string>((resolve) =>
    target.read(key, offset, length, verify, (result) => {
      if (result instanceof Fault) return resolve(result.code);
      resolve(checksum(result.data) === result.checksum ? Buffer.from(result.data) : "Corrupt");
      result.release();
    }),
  );
}

/** An engine on a fake device, in a process that can be killed and started again. */
export class Rig {
  readonly world: World;
  readonly device: FakeDevice;
  readonly damage: string[] = [];
  readonly failures: Fault[] = [];
  options: EngineOptions;
  process!: SimProcess;
  engine!: AuditedEngine;

  constructor(seed = 1, options: Partial<EngineOptions> = {}, device: DeviceOptions = {}) {
    this.world = new World(seed);
    this.device = new FakeDevice(this.world.random, device);
    this.options = { owner: OWNER, sizes: TINY_SIZES, ...options };
  }

  get target(): TargetStore {
    return this.engine.target(1);
  }

  async open(): Promise<void> {
    this.process = this.world.spawn("storage");
    const { host } = this.process;
    const { disk, index } = this.device.attach(host);
    this.engine = await openEngine(host, disk, index, this.options, {
      onDamage: (_chain, key) => this.damage.push(key),
      onFailure: (fault) => this.failures.push(fault),
    });
  }

  crash(): void {
    this.process.kill();
    this.device.crash();
  }

  powerCut(fate?: Parameters<FakeDevice["powerCut"]>[0]): void {
    this.process.kill();
    this.device.powerCut(fate);
  }

  async reopen(): Promise<void> {
    await this.engine.close();
    await this.open();
  }

  /** Long enough for commit marks and their seal. */
  quiet(): Promise<void> {
    return this.world.sleep(100);
  }

  bytes(length: number): Buffer {
    return this.world.random.buffer(length);
  }

  count(event: string): number {
    return this.world.metrics.counts.get(event) ?? 0;
  }

  /** Flips a bit in each stored copy of these bytes, in files whose names start so. */
  spoil(bytes: Uint8Array, prefix = "blocks"): void {
    const places = this.device.find(bytes.subarray(0, 32)).filter(({ name }) => name.startsWith(prefix));
    if (places.length === 0) throw new Error("the bytes to spoil are not on the device");
    for (const { name, position } of places) this.device.flip(name, position);
  }

  run(script: (rig: Rig) => Promise<void>): Promise<void> {
    return this.world.run(async () => {
      await this.open();
      await script(this);
    });
  }
}
