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
/** A disk in use has more updates under way, so its ballast grows by this share of its data, or of its headroom. */
const GROWTH_SHARE = 1 / 4;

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
    await this.#refill(BALLAST_STEPS);
    await this.#trim(BALLAST_STEPS, Math.ceil(this.#ballast.initialLength / this.#stepBytes));
    await this.#measure();
  }

  get deviceCapacity(): number {
    return this.#device.capacity;
  }

  /** What new data may take of the device, at the last look. Negative while the reserve is drawn on. */
  get spareBytes(): number {
    // Ballast beyond the first steps is headroom that we hold, so it counts the other way.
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
  refresh(usedBytes: number): void {
    if (this.#host.clock.now() - this.#measuredAt < SPACE_FRESH_MS) return;
    this.#measuredAt = Infinity;
    this.#inTurn(async () => {
      await this.#measure();
      const extraBytes = GROWTH_SHARE * Math.min(usedBytes, this.headroom(this.#device.capacity));
      const wanted = BALLAST_STEPS + Math.floor(extraBytes / this.#stepBytes);
      if (this.#steps > wanted) await this.#trim(wanted, this.#steps);
      else if (this.#steps < wanted && this.spareBytes >= 0) {
        this.#host.metrics.count("engine_ballast_refilled");
        await this.#refill(wanted);
      }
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

  write({ file, parts, position, unread }: Omit<FileWrite, "length">): Promise<void> {
    return this.withRoom(() => file.write(parts, position, unread));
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
      await this.#trim(this.#steps - 1, this.#steps);
      // Some file systems hand out freed space only once its release is durable.
      await this.#ballast.flush();
    }
    this.#roomsMade++;
    await this.#measure();
    return true;
  }

  async #trim(steps: number, from: number): Promise<void> {
    if (from <= steps) return;
    await this.#ballast.deallocate(steps * this.#stepBytes, (from - steps) * this.#stepBytes);
    this.spend((steps - from) * this.#stepBytes);
    this.#steps = Math.min(this.#steps, steps);
  }

  async #refill(steps: number): Promise<void> {
    try {
      for (; this.#steps < steps; this.#steps++) {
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
