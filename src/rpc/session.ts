import { NO_BYTES, totalLength } from "../core/bytes.ts";
import { assert, expectFault, Fault, must } from "../core/errors.ts";
import { decode, encode } from "../core/layout.ts";
import type { BufferPool, Host } from "../sys/host.ts";
import {
  type Channel,
  type ChannelOwner,
  encodeFault,
  excessOf,
  type IncomingFrame,
  NO_SEGMENTS,
  type OutgoingFrame,
  protocolBreach,
  tooLarge,
} from "./channel.ts";
import type { Call, Identity, Method } from "./method.ts";
import { Window, type WindowSize } from "./window.ts";

export interface Route {
  readonly method: Method<unknown, unknown>;
  handler(request: unknown, call: Call): unknown;
}

export interface SessionOptions {
  readonly peer: Identity;
  readonly routes: ReadonlyMap<number, Route>;
  readonly window: WindowSize;
  readonly openChannel: (owner: ChannelOwner) => Channel;
  readonly onClosed: (reason: Fault) => void;
}

/** A server's end of one connection, once the client has proved who it is. */
export class Session implements ChannelOwner {
  readonly #host: Host;
  readonly #options: SessionOptions;
  readonly #window: Window;
  readonly #channel: Channel;
  #arriving: Exchange | undefined;
  /** Answers count against the window until they start to leave, so a client that does not read cannot pile them up. */
  #queuedAnswers = 0;
  #queuedWeight = 0;

  constructor(host: Host, options: SessionOptions) {
    this.#host = host;
    this.#options = options;
    this.#window = new Window(options.window);
    this.#channel = options.openChannel(this);
  }

  close(reason: Fault): void {
    this.#channel.close(reason);
  }

  place(frame: IncomingFrame): readonly Uint8Array[] | undefined {
    const { peer } = this.#options;
    const exchange = new Exchange(this.#host.pool, peer, frame);
    if (frame.kind !== "notice" && !(frame.kind === "request" && this.#window.admit(exchange.weight))) {
      const deed = frame.kind === "request" ? "more requests than its window allows" : "an answer to a server";
      this.close(protocolBreach(`${peer.role} ${peer.id}`, deed));
      return undefined;
    }
    this.#arriving = exchange;
    try {
      exchange.route = this.#routeFor(frame.method);
      exchange.request = decode(exchange.route.method.request, frame.buffer, frame.messageStart, frame.messageEnd);
    } catch (error) {
      exchange.refusal = expectFault(error);
      return undefined;
    }
    return exchange.makeRoom(frame);
  }

  arrived(): void {
    const exchange = must(this.#arriving);
    this.#arriving = undefined;
    if (exchange.refusal === undefined) {
      this.#serve(exchange);
    } else {
      this.#host.metrics.count("rpc_request_refused");
      // Nobody else will hear of a notice that was refused.
      if (exchange.isNotice) this.#host.log.warn({ peer: exchange.peer }, exchange.refusal.message);
      this.#fail(exchange, exchange.refusal);
    }
  }

  flushing(): void {
    this.#window.release(this.#queuedAnswers, this.#queuedWeight);
    this.#queuedAnswers = 0;
    this.#queuedWeight = 0;
  }

  closed(reason: Fault): void {
    this.#arriving?.letGoOfBulk();
    this.#options.onClosed(reason);
  }

  #routeFor(id: number): Route {
    const { routes, peer } = this.#options;
    const route = routes.get(id);
    if (route === undefined) {
      throw new Fault("Unsupported", `this server has no method 0x${id.toString(16)}: check its address and version`);
    }
    const { roles, name } = route.method;
    if (!roles.includes(peer.role)) {
      throw new Fault(
        "Unauthorized",
        `the ${peer.role} role may not call ${name}: use a key for ${roles.join(" or ")}`,
      );
    }
    return route;
  }

  #serve(exchange: Exchange): void {
    let result: unknown;
    try {
      result = must(exchange.route).handler(exchange.request, exchange);
    } catch (error) {
      this.#fail(exchange, expectFault(error));
      return;
    }
    if (result instanceof Promise) {
      result.then(
        (response: unknown) => this.#reply(exchange, response),
        (error: unknown) => this.#fail(exchange, expectFault(error)),
      );
    } else {
      this.#reply(exchange, result);
    }
  }

  #reply(exchange: Exchange, response: unknown): void {
    const { method } = must(exchange.route);
    exchange.message = encode(method.response, response);
    const excess = exchange.replyExcess();
    if (excess === undefined) this.#finish(exchange);
    else this.#fail(exchange, tooLarge(`a ${method.name} reply`, excess));
  }

  #fail(exchange: Exchange, fault: Fault): void {
    exchange.released();
    exchange.kind = "fault";
    exchange.message = encodeFault(fault);
    this.#finish(exchange);
  }

  #finish(exchange: Exchange): void {
    exchange.letGoOfBulk();
    if (exchange.isNotice || !this.#channel.open) {
      exchange.released();
    } else {
      this.#queuedAnswers++;
      this.#queuedWeight += exchange.weight;
      this.#channel.send(exchange);
    }
  }
}

/** One request or notice: first the call that its handler sees, then the frame that answers it. */
class Exchange implements Call, OutgoingFrame {
  readonly peer: Identity;
  readonly isNotice: boolean;
  readonly weight: number;
  route: Route | undefined;
  request: unknown;
  /** Why the handler will not run. */
  refusal: Fault | undefined;
  bulk = NO_SEGMENTS;

  kind: "reply" | "fault" = "reply";
  readonly method: number;
  readonly id: number;
  readonly replyRoom: number;
  message = NO_BYTES;
  segments: readonly Uint8Array[] = NO_SEGMENTS;

  readonly #pool: BufferPool;
  /** Holds all of `bulk`, and goes back to the pool with its last holder. */
  #storage: Buffer | undefined;
  #holders = 1;
  #releaseSegments: (() => void) | undefined;

  constructor(pool: BufferPool, peer: Identity, frame: IncomingFrame) {
    this.#pool = pool;
    this.peer = peer;
    this.isNotice = frame.kind === "notice";
    this.weight = frame.messageEnd - frame.messageStart + frame.bulkLength + frame.replyRoom;
    this.method = frame.method;
    this.id = frame.id;
    this.replyRoom = frame.replyRoom;
  }

  makeRoom({ segmentLengths, bulkLength }: IncomingFrame): readonly Buffer[] {
    if (segmentLengths.length === 0) return this.bulk;
    if (bulkLength > 0) this.#storage = this.#pool.take(bulkLength);
    const storage = this.#storage ?? NO_BYTES;
    let end = 0;
    this.bulk = segmentLengths.map((length) => {
      end += length;
      return storage.subarray(end - length, end);
    });
    return this.bulk;
  }

  keep(): () => void {
    assert(this.#holders++ > 0, "bulk data is kept while it is still valid");
    let kept = true;
    return () => {
      assert(kept, "kept bulk data is let go once");
      kept = false;
      this.letGoOfBulk();
    };
  }

  letGoOfBulk(): void {
    if (--this.#holders === 0 && this.#storage !== undefined) this.#pool.give(this.#storage);
  }

  attach(segments: readonly Uint8Array[], release: () => void): void {
    assert(this.#releaseSegments === undefined, "a reply's segments are attached once");
    this.segments = segments;
    this.#releaseSegments = release;
  }

  replyExcess(): string | undefined {
    const bulkLength = totalLength(this.segments);
    if (bulkLength > this.replyRoom) return `${bulkLength} bytes of data, over the ${this.replyRoom} asked for`;
    return excessOf(this.message.length, this.segments.length, bulkLength);
  }

  released(): void {
    const release = this.#releaseSegments;
    this.#releaseSegments = undefined;
    this.segments = NO_SEGMENTS;
    release?.();
  }
}
