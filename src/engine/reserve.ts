import { PAGE_SIZE } from "../core/checksum.ts";
import { isFault } from "../core/errors.ts";
import type { Disk, DiskFile, DiskSpace } from "../sys/disk.ts";
import type { Host } from "../sys/host.ts";
import type { FileWrite } from "./blocks.ts";
import type { Health } from "./health.ts";
import type { EngineSizes } from "./sizes.ts";

const BALLAST_STEPS = 8;
const SPACE_FRESH_MS = 200;
const HEADROOM_SHARE = 1 / 16;

/**
 * Keeps the engine going on a full device. New data is refused well before that, but other programs may
 * take the rest. So a ballast file holds space, and gives it up to whatever finds none.
 */
export class Reserve {
  /** Gives back space that the engine holds and does not use, and says whether there was any. */
  reclaim: () => Promise<boolean> = async () => false;

  readonly #host: Host;
  readonly #disk: Disk;
  readonly #ballast: DiskFile;
  readonly #sizes: EngineSizes;
  readonly #health: Health;
  readonly #stepBytes: number;
  #steps = 0;
  #device: DiskSpace = { capacity: 0, available: 0 };
  #measuredAt = -Infinity;
  /** Changes to the ballast go one at a time. */
  #work: Promise<unknown> = Promise.resolve();
  #roomsMade = 0;

  constructor(host: Host, disk: Disk, ballast: DiskFile, sizes: EngineSizes, health: Health) {
    this.#host = host;
    this.#disk = disk;
    this.#ballast = ballast;
    this.#sizes = sizes;
    this.#health = health;
    this.#stepBytes = PAGE_SIZE * Math.ceil(sizes.ballastBytes / BALLAST_STEPS / PAGE_SIZE);
  }

  /** Takes as much ballast as the device allows. What an earlier run held costs nothing to take again. */
  async open(): Promise<void> {
    await this.#refill();
    await this.#measure();
  }

  get deviceCapacity(): number {
    return this.#device.capacity;
  }

  /** What new data may take of the device, at the last look. Negative while the reserve is drawn on. */
  get spareBytes(): number {
    const owed = (BALLAST_STEPS - this.#steps) * this.#stepBytes;
    return this.#device.available - owed - this.headroom(this.#device.capacity);
  }

  headroom(capacity: number): number {
    return Math.min(this.#sizes.headroomBytes, Math.floor(capacity * HEADROOM_SHARE));
  }

  /** Keeps the estimate true between looks. Negative for space given back. */
  spend(bytes: number): void {
    this.#device = { capacity: this.#device.capacity, available: this.#device.available - bytes };
  }

  /** Looks at the device again in the background, unless the last look is recent. */
  refresh(): void {
    if (this.#host.clock.now() - this.#measuredAt < SPACE_FRESH_MS) return;
    this.#measuredAt = Infinity;
    this.#inTurn(async () => {
      await this.#measure();
      if (this.#steps === BALLAST_STEPS || this.spareBytes < 0) return;
      this.#host.metrics.count("engine_ballast_refilled");
      await this.#refill();
    }).catch((error) => this.#health.fail(error));
  }

  /** Repeats `attempt` for as long as it finds no space and some can be made. Never use it for a flush. */
  async withRoom(attempt: () => Promise<void>): Promise<void> {
    for (;;) {
      this.#health.check();
      const roomsMade = this.#roomsMade;
      try {
        return await attempt();
      } catch (error) {
        if (!isFault(error, "NoSpace")) throw error;
        if (!(await this.#inTurn(async () => this.#roomsMade > roomsMade || this.#makeRoom()))) throw error;
      }
    }
  }

  write({ file, parts, position }: Omit<FileWrite, "length">): Promise<void> {
    return this.withRoom(() => file.write(parts, position));
  }

  async settled(): Promise<void> {
    await this.#work;
  }

  #inTurn<T>(action: () => Promise<T>): Promise<T> {
    const result = this.#work.then(action);
    this.#work = Promise.allSettled([result]);
    return result;
  }

  async #makeRoom(): Promise<boolean> {
    if (!(await this.reclaim())) {
      if (this.#steps === 0) return false;
      this.#host.metrics.count("engine_ballast_released");
      await this.#ballast.deallocate(--this.#steps * this.#stepBytes, this.#stepBytes);
      // Some file systems hand out freed space only once its release is durable.
      await this.#ballast.flush();
    }
    this.#roomsMade++;
    await this.#measure();
    return true;
  }

  async #refill(): Promise<void> {
    try {
      for (; this.#steps < BALLAST_STEPS; this.#steps++) {
        await this.#ballast.allocate(this.#steps * this.#stepBytes, this.#stepBytes);
        this.spend(this.#stepBytes);
      }
    } catch (error) {
      if (!isFault(error, "NoSpace")) throw error;
    }
  }

  async #measure(): Promise<void> {
    this.#device = await this.#disk.space();
    this.#measuredAt = this.#host.clock.now();
  }
}
