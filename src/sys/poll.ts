/**
 * Readiness of a descriptor, through Node's own epoll set. This is the one user of `koffi.node.poll`,
 * which is undocumented. As of the pinned version:
 * - its callback gets a status first, whatever its types say;
 * - an exception from the callback is lost, and silences every handle;
 * - promises and ticks do not run after the callback, so `Loop.onEvent` runs them once for all that is ready;
 * - a handle that is collected closes, and one that is used after `close` crashes the process.
 */
import koffi from "koffi";
import { crash, type Loop } from "./loop.ts";

export const READABLE = 1;
export const WRITABLE = 2;

interface Events {
  readonly readable: boolean;
  readonly writable: boolean;
}
type Callback = (status: number, events: Events) => void;
interface Handle {
  start(events: Events, callback: Callback): void;
  stop(): void;
  ref(): void;
  unref(): void;
  close(): void;
}
const openHandle = koffi.node.poll as unknown as (fd: number, events: Events, callback: Callback) => Handle;

function toEvents(interest: number): Events {
  return { readable: (interest & READABLE) !== 0, writable: (interest & WRITABLE) !== 0 };
}

const reachable = new Set<Handle>();

/** Level-triggered. Makes the descriptor non-blocking, and by default keeps the process alive while it has interest. */
export class Poll {
  private readonly loop: Loop;
  private readonly onReady: (ready: number) => void;
  private handle: Handle | undefined;
  private wanted: number;

  /** An error on the descriptor counts as ready for everything. */
  constructor(loop: Loop, fd: number, interest: number, onReady: (ready: number) => void) {
    this.loop = loop;
    this.onReady = onReady;
    this.wanted = interest;
    this.handle = openHandle(fd, toEvents(interest), this.dispatch);
    reachable.add(this.handle);
  }

  get interest(): number {
    return this.wanted;
  }

  /** A change costs up to three system calls. */
  want(interest: number): void {
    if (interest === this.wanted) return;
    this.wanted = interest;
    this.restart();
  }

  keepAlive(alive: boolean): void {
    if (alive) this.handle?.ref();
    else this.handle?.unref();
  }

  /** Call it before closing the descriptor. */
  close(): void {
    if (!this.handle) return;
    this.handle.close();
    reachable.delete(this.handle);
    this.handle = undefined;
  }

  private restart(): void {
    if (this.wanted === 0) this.handle?.stop();
    else this.handle?.start(toEvents(this.wanted), this.dispatch);
  }

  private readonly dispatch: Callback = (status, events) => {
    try {
      this.loop.onEvent();
      const failed = status < 0;
      // libuv stops a handle whose descriptor has an error.
      if (failed) this.restart();
      this.onReady((failed || events.readable ? READABLE : 0) | (failed || events.writable ? WRITABLE : 0));
    } catch (error) {
      crash(error);
    }
  };
}
