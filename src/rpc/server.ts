import { type ByteString, MiB } from "../core/bytes.ts";
import { assert, expectFault, FAULTS, Fault } from "../core/errors.ts";
import type { Host } from "../sys/host.ts";
import type { Address, Listener, Stream } from "../sys/network.ts";
import { admit } from "./handshake.ts";
import type { Handler, Identity, Method } from "./method.ts";
import { type Route, Session } from "./session.ts";
import { StreamChannel } from "./stream-channel.ts";
import type { WindowSize } from "./window.ts";

export interface ServerOptions {
  /** For each connection. Clients learn it in the handshake. */
  readonly window?: WindowSize;
  /** How many connections may be in their handshake. Past that, the oldest is dropped. */
  readonly maxStrangers?: number;
}

const DEFAULT_WINDOW: WindowSize = { requests: 1024, bytes: 32 * MiB };
const DEFAULT_MAX_STRANGERS = 4096;
/** Strangers must not be able to fill the log. */
const WARNING_GAP_MS = 1000;

export class RpcServer {
  readonly #host: Host;
  readonly #secret: ByteString;
  readonly #window: WindowSize;
  readonly #maxStrangers: number;
  readonly #routes = new Map<number, Route>();
  readonly #listeners: Listener[] = [];
  readonly #strangers = new Set<Stream>();
  /** Each with a promise that it has closed. */
  readonly #sessions = new Map<Session, Promise<void>>();
  #closed = false;
  #quietUntil = -Infinity;

  constructor(host: Host, secret: ByteString, options: ServerOptions = {}) {
    this.#host = host;
    this.#secret = secret;
    this.#window = options.window ?? DEFAULT_WINDOW;
    this.#maxStrangers = options.maxStrangers ?? DEFAULT_MAX_STRANGERS;
  }

  /** The handler serves the method's calls and its notices. */
  handle<Request, Response>(method: Method<Request, Response>, handler: Handler<Request, NoInfer<Response>>): void {
    assert(!this.#routes.has(method.id), `the id of ${method.name} has one handler`);
    this.#routes.set(method.id, { method, handler });
  }

  /** Resolves with the address, its port filled in if 0 was asked for. */
  async listen(address: Address): Promise<Address> {
    const listener = await this.#host.network.listen(address, (stream) => void this.#accept(stream));
    if (this.#closed) {
      listener.close();
      throw closedFault();
    }
    this.#listeners.push(listener);
    return listener.address;
  }

  /**
   * Stops listening and breaks every connection at once: no handler starts after this.
   * Resolves when the replies on their way have been released. It does not wait for handlers.
   */
  async close(): Promise<void> {
    this.#closed = true;
    for (const listener of this.#listeners.splice(0)) listener.close();
    for (const stream of this.#strangers) stream.close();
    for (const session of this.#sessions.keys()) session.close(closedFault());
    await Promise.all(this.#sessions.values());
  }

  async #accept(stream: Stream): Promise<void> {
    const [oldest] = this.#strangers;
    if (oldest !== undefined && this.#strangers.size >= this.#maxStrangers) {
      this.#host.metrics.count("rpc_stranger_evicted");
      this.#strangers.delete(oldest);
      oldest.close();
    }
    this.#strangers.add(stream);
    try {
      const peer = await admit(this.#host, stream, this.#secret, this.#window);
      if (this.#closed) throw closedFault();
      this.#startSession(stream, peer);
    } catch (error) {
      stream.close();
      this.#report("rpc_handshake_refused", expectFault(error));
    } finally {
      this.#strangers.delete(stream);
    }
  }

  #startSession(stream: Stream, peer: Identity): void {
    const { promise: closed, resolve: markClosed } = Promise.withResolvers<void>();
    const session: Session = new Session(this.#host, {
      peer,
      routes: this.#routes,
      window: this.#window,
      openChannel: (owner) => new StreamChannel(this.#host, stream, `${peer.role} ${peer.id}`, owner),
      onClosed: (reason) => {
        this.#sessions.delete(session);
        this.#report("rpc_protocol_breach", reason);
        markClosed();
      },
    });
    this.#sessions.set(session, closed);
  }

  /** A client that merely went away is no news. */
  #report(event: string, reason: Fault): void {
    if (this.#closed || FAULTS[reason.code].retry) return;
    this.#host.metrics.count(event);
    const now = this.#host.clock.now();
    if (now < this.#quietUntil) return;
    this.#quietUntil = now + WARNING_GAP_MS;
    this.#host.log.warn({ code: reason.code }, reason.message);
  }
}

function closedFault(): Fault {
  return new Fault("Closed", "the server is closed");
}
