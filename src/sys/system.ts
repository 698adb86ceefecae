import { randomBytes } from "node:crypto";
import { Fault } from "../core/errors.ts";
import { type Log, SILENT } from "../core/log.ts";
import { Metrics } from "../core/metrics.ts";
import type { Random } from "../core/random.ts";
import { openDirectory } from "./directory.ts";
import type { Disk } from "./disk.ts";
import type { Driver, DriverName } from "./driver.ts";
import type { Host } from "./host.ts";
import { describeErrno } from "./libc.ts";
import { Loop } from "./loop.ts";
import { PLAIN_DRIVER } from "./plain-driver.ts";
import { Poll, READABLE } from "./poll.ts";
import { SizeClassPool } from "./pool.ts";
import { TcpNetwork } from "./tcp.ts";
import { Ring } from "./uring.ts";
import { UringDriver } from "./uring-driver.ts";

export type { DriverName };

export interface HostOptions {
  readonly log?: Log;
  /** By default CATENA_DRIVER, else io_uring where the kernel allows it. */
  readonly driver?: DriverName;
}

/** The real machine. */
export interface SystemHost extends Host {
  readonly driver: DriverName;
  /** Creates the directory if it is missing. Fails with `InUse` while another process has it. */
  openDisk(path: string): Promise<Disk>;
  /**
   * Calls `onReadable` on each turn of the loop in which `fd` has input or an error, and makes `fd`
   * non-blocking. Keeps the process alive until closed. Close the watch before the descriptor.
   */
  watch(fd: number, onReadable: () => void): { close(): void };
  /** Ends every stream, listener and watch. Timers no longer keep the process alive. Disks stay open. */
  close(): void;
}

const RANDOM: Random = {
  bytes: (length) => randomBytes(length).toString("latin1"),
  below: (bound) => Math.floor(Math.random() * bound),
};

export function createHost(options: HostOptions = {}): SystemHost {
  const log = options.log ?? SILENT;
  const metrics = new Metrics();
  const loop = new Loop({ busyPoll: process.env.CATENA_BUSY_POLL !== "0" });
  const pool = new SizeClassPool();
  const driver = chooseDriver(loop, options.driver ?? process.env.CATENA_DRIVER);
  // The driver outlives the host for as long as a disk is open, so that its last writes finish.
  let driverUsers = 1;
  const releaseDriver = (): void => {
    if (--driverUsers === 0) driver.close();
  };
  return {
    clock: loop,
    random: RANDOM,
    network: new TcpNetwork(loop, log, metrics),
    pool,
    log,
    metrics,
    driver: driver.name,
    async openDisk(path) {
      if (loop.closed) throw new Fault("Closed", `cannot open ${path}: this process is shutting down`);
      driverUsers++;
      try {
        return await openDirectory(path, { loop, driver, metrics, pool }, releaseDriver);
      } catch (error) {
        releaseDriver();
        throw error;
      }
    },
    watch(fd, onReadable) {
      const poll = new Poll(loop, fd, READABLE, onReadable);
      const watch = {
        close() {
          loop.resources.delete(watch);
          poll.close();
        },
      };
      loop.resources.add(watch);
      return watch;
    },
    close() {
      if (loop.closed) return;
      loop.close();
      pool.close();
      releaseDriver();
    },
  };
}

function chooseDriver(loop: Loop, wanted: string | undefined): Driver {
  if (wanted === "plain") return PLAIN_DRIVER;
  if (wanted && wanted !== "uring") {
    throw new Fault("Invalid", `"${wanted}" is not a driver: set CATENA_DRIVER to uring or plain, or unset it`);
  }
  const ring = Ring.open();
  if (ring instanceof Ring) return new UringDriver(loop, ring);
  if (!wanted) return PLAIN_DRIVER;
  throw new Fault("Unsupported", `cannot use io_uring here: ${describeErrno(ring)}; unset CATENA_DRIVER to do without`);
}
