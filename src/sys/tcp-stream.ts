/**
 * A TCP connection, on readiness and direct system calls under either driver. Frames are already
 * batches, so a ring would save few calls here, and a reply would wait for the end of the round.
 * The kernel never holds a buffer between calls, so closing needs no cancellation.
 */
import { MiB, totalLength } from "../core/bytes.ts";
import { assert } from "../core/errors.ts";
import { close, ERRNO, receive, send } from "./libc.ts";
import type { Loop } from "./loop.ts";
import { Unwritten } from "./memory.ts";
import type { Stream } from "./network.ts";
import { Poll, READABLE, WRITABLE } from "./poll.ts";

/** How much one busy stream may take in before the others get their turn. */
const MAX_RECEIVES_PER_TURN = 32;
const MAX_RECEIVED_PER_TURN = MiB;

interface Receiving {
  readonly into: readonly Uint8Array[];
  readonly room: number;
  readonly done: (length: number) => void;
}

interface Sending {
  readonly unsent: Unwritten;
  readonly done: (sent: boolean) => void;
}

export class TcpStream implements Stream {
  private readonly loop: Loop;
  private readonly fd: number;
  private readonly poll: Poll;
  private receiving: Receiving | undefined;
  private sending: Sending | undefined;
  private closed = false;

  constructor(loop: Loop, fd: number) {
    this.loop = loop;
    this.fd = fd;
    this.poll = new Poll(loop, fd, READABLE, (ready) => this.onReady(ready));
    loop.resources.add(this);
  }

  receive(into: readonly Uint8Array[], done: (length: number) => void): void {
    assert(!this.receiving, "a stream has one receive at a time");
    if (this.closed) {
      this.loop.complete(() => done(0));
      return;
    }
    const room = totalLength(into);
    assert(room > 0, "a receive has room for a byte");
    this.receiving = { into, room, done };
    this.poll.want(this.poll.interest | READABLE);
  }

  send(parts: readonly Uint8Array[], done: (sent: boolean) => void): void {
    assert(!this.sending, "a stream has one send at a time");
    const unsent = new Unwritten(parts);
    const sent = this.closed ? false : this.push(unsent);
    if (sent !== undefined) {
      this.loop.complete(() => done(sent));
      return;
    }
    this.sending = { unsent, done };
    this.poll.want(this.poll.interest | WRITABLE);
  }

  close(): void {
    if (this.closed) return;
    this.closed = true;
    this.loop.resources.delete(this);
    this.poll.close();
    close(this.fd);
    const { receiving, sending } = this;
    this.receiving = this.sending = undefined;
    if (receiving) this.loop.complete(() => receiving.done(0));
    if (sending) this.loop.complete(() => sending.done(false));
  }

  private onReady(ready: number): void {
    // Changing interest costs system calls, so it is dropped only when an event finds nobody waiting.
    const unwanted = ready & ~((this.receiving ? READABLE : 0) | (this.sending ? WRITABLE : 0));
    this.poll.want(this.poll.interest & ~unwanted);
    if (ready & WRITABLE) this.resumeSending();
    if (ready & READABLE) this.pull();
  }

  private pull(): void {
    let received = 0;
    for (let i = 0; this.receiving && i < MAX_RECEIVES_PER_TURN && received < MAX_RECEIVED_PER_TURN; i++) {
      const { into, room, done } = this.receiving;
      const length = receive(this.fd, into);
      if (length === -ERRNO.EAGAIN) return;
      this.receiving = undefined;
      done(Math.max(length, 0));
      // After a short count the socket is empty, and asking again would waste a call.
      if (length < room) return;
      received += length;
    }
  }

  private resumeSending(): void {
    if (!this.sending) return;
    const { unsent, done } = this.sending;
    const sent = this.push(unsent);
    if (sent === undefined) return;
    this.sending = undefined;
    done(sent);
  }

  /** Whether all was sent, or undefined if the socket is full. */
  private push(unsent: Unwritten): boolean | undefined {
    while (!unsent.isEmpty) {
      const length = send(this.fd, unsent.next());
      if (length === -ERRNO.EAGAIN) return undefined;
      if (length < 0) return false;
      unsent.advance(length);
    }
    return true;
  }
}
