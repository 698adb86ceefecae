import { assert, Fault, must } from "../core/errors.ts";
import type { Host } from "../sys/host.ts";
import type { Stream } from "../sys/network.ts";
import type { Channel, ChannelOwner, OutgoingFrame } from "./channel.ts";
import { FrameBatch } from "./frame-batch.ts";
import { FrameParser } from "./frame-parser.ts";

/** A channel over a byte stream. It never stops receiving, so neither side can block the other's sends. */
export class StreamChannel implements Channel {
  readonly #host: Host;
  readonly #stream: Stream;
  readonly #peer: string;
  readonly #owner: ChannelOwner;
  readonly #parser: FrameParser;

  #queue: OutgoingFrame[] = [];
  #batch: FrameBatch | undefined;
  /** From when a flush is deferred until the queue is empty and the last send is done. */
  #sending = false;
  #receiving = true;
  #reason: Fault | undefined;

  /** `peer` is for messages. */
  constructor(host: Host, stream: Stream, peer: string, owner: ChannelOwner) {
    this.#host = host;
    this.#stream = stream;
    this.#peer = peer;
    this.#owner = owner;
    this.#parser = new FrameParser(host.pool, peer, this, owner);
    stream.receive(this.#parser.room(), this.#received);
  }

  get open(): boolean {
    return this.#reason === undefined;
  }

  send(frame: OutgoingFrame): void {
    assert(this.open, "frames are sent on an open channel");
    this.#queue.push(frame);
    if (this.#sending) return;
    this.#sending = true;
    this.#host.clock.defer(this.#flush);
  }

  close(reason: Fault): void {
    if (!this.open) return;
    this.#reason = reason;
    this.#stream.close();
  }

  readonly #flush = (): void => {
    const frames = this.#queue;
    this.#queue = [];
    if (this.open) {
      this.#owner.flushing?.();
      this.#batch = new FrameBatch(this.#host.pool, frames);
      this.#stream.send(this.#batch.parts, this.#sent);
    } else {
      for (const frame of frames) frame.released();
      this.#stopSending();
    }
  };

  readonly #sent = (sent: boolean): void => {
    if (!sent) this.#broke();
    must(this.#batch).release();
    this.#batch = undefined;
    if (this.#queue.length > 0) this.#host.clock.defer(this.#flush);
    else this.#stopSending();
  };

  #stopSending(): void {
    this.#sending = false;
    this.#finishIfIdle();
  }

  readonly #received = (length: number): void => {
    if (length === 0) this.#broke();
    if (this.open) this.#parser.received(length);
    if (this.open) {
      this.#stream.receive(this.#parser.room(), this.#received);
    } else {
      this.#receiving = false;
      this.#finishIfIdle();
    }
  };

  #broke(): void {
    this.close(new Fault("Unreachable", `the connection to ${this.#peer} broke`));
  }

  #finishIfIdle(): void {
    if (this.#receiving || this.#sending) return;
    this.#parser.release();
    this.#owner.closed(must(this.#reason));
  }
}
