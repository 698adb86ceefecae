/**
 * Drops the kernel's pages and names, from a process of its own. That waits for requests which the mount must answer,
 * and a thread caught in such a wait would keep a killed mount from ever dying. The process starts on first use.
 */
import { type ChildProcess, spawn } from "node:child_process";
import { closeSync, constants, openSync } from "node:fs";
import { extname, join } from "node:path";
import { toByteString } from "../core/bytes.ts";
import { Fault } from "../core/errors.ts";
import * as libc from "../sys/libc.ts";
import { DEV_IOC } from "./abi.ts";
import type { Drop } from "./dropper-main.ts";

const MAIN = join(import.meta.dirname, `dropper-main${extname(import.meta.filename)}`);
/** Drops that may wait side by side. */
const THREADS = 32;

const ioctl = libc.declare("int ioctl(int fd, unsigned long request, void *argument)");

const cannotDrop = (cause: string): Fault => new Fault("Internal", `cannot drop the kernel's cached pages: ${cause}`);

/** Takes over `device`. */
function spawnWith(device: number): ChildProcess {
  try {
    return spawn(process.execPath, [MAIN], {
      cwd: "/",
      // A signal to the mount's group must not take both.
      detached: true,
      env: { ...process.env, NODE_OPTIONS: "", UV_THREADPOOL_SIZE: String(THREADS) },
      stdio: ["ignore", "ignore", "inherit", device, "ipc"],
    });
  } catch (error) {
    // Some failures, such as ENOMEM, are thrown and not sent as events.
    throw cannotDrop((error as Error).message);
  } finally {
    closeSync(device);
  }
}

export class Dropper {
  readonly #device: number;
  readonly #underWay = new Map<number, PromiseWithResolvers<void>>();
  #child: ChildProcess | undefined;
  #lastId = 0;

  constructor(device: number) {
    this.#device = device;
  }

  async drop(notice: DataView): Promise<void> {
    this.#child ??= this.#start();
    const drop: Drop = { id: ++this.#lastId, notice: toByteString(new Uint8Array(notice.buffer)) };
    const done = Promise.withResolvers<void>();
    this.#underWay.set(drop.id, done);
    // One that could not start says so with an event.
    if (this.#child.connected) this.#child.send(drop);
    await done.promise.finally(() => this.#underWay.delete(drop.id));
  }

  close(): void {
    if (this.#child?.connected) this.#child.disconnect();
    this.#child?.unref();
  }

  #start(): ChildProcess {
    const child = spawnWith(this.#clone());
    const end = (cause: string): void => {
      if (this.#child !== child) return;
      this.#child = undefined;
      for (const { reject } of this.#underWay.values()) reject(cannotDrop(cause));
    };
    return child
      .on("message", (id) => this.#underWay.get(id as number)?.resolve())
      .on("error", ({ message }) => end(message))
      .on("disconnect", () => end("its process has ended"));
  }

  /** With a descriptor of its own, the requests that the mount has read still end when the mount does. */
  #clone(): number {
    let device: number;
    try {
      device = openSync("/dev/fuse", constants.O_RDWR | constants.O_NONBLOCK);
    } catch (error) {
      throw cannotDrop((error as Error).message);
    }
    const result = libc.checked(ioctl(device, DEV_IOC.CLONE, Uint32Array.of(this.#device)));
    if (result === 0) return device;
    closeSync(device);
    throw cannotDrop(libc.errnoName(result));
  }
}
