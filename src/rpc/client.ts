import { totalLength } from "../core/bytes.ts";
import { Fault } from "../core/errors.ts";
import { encode } from "../core/layout.ts";
import type { Host } from "../sys/host.ts";
import type { Address } from "../sys/network.ts";
import { excessOf, NO_SEGMENTS, tooLarge } from "./channel.ts";
import { Connection } from "./connection.ts";
import type { Caller, CallOptions, Credentials, Method } from "./method.ts";
import { Notice, PendingCall } from "./outgoing.ts";

export class RpcClient implements Caller {
  readonly #host: Host;
  readonly #credentials: Credentials;
  readonly #connections = new Map<Address, Connection>();
  #closed = false;

  constructor(host: Host, credentials: Credentials) {
    this.#host = host;
    this.#credentials = credentials;
  }

  call<Request, Response>(
    address: Address,
    method: Method<Request, Response>,
    request: Request,
    options: CallOptions,
  ): Promise<Response> {
    return new Promise((resolve, reject) => {
      if (this.#closed) throw closedFault();
      const call = new PendingCall(method, request, options, this.#host.clock.now(), resolve, reject);
      this.#connectionTo(address).call(call);
    });
  }

  notify<Request>(
    address: Address,
    method: Method<Request, undefined>,
    request: Request,
    send: readonly Uint8Array[] = NO_SEGMENTS,
  ): Promise<void> {
    if (this.#closed) return Promise.resolve();
    const message = encode(method.request, request);
    const excess = excessOf(message.length, send.length, totalLength(send));
    if (excess !== undefined) {
      this.#host.log.error({ address }, tooLarge(`a ${method.name} notice`, excess).message);
      return Promise.resolve();
    }
    return new Promise((resolve) => this.#connectionTo(address).notify(new Notice(method.id, message, send, resolve)));
  }

  disconnect(address: Address): void {
    this.#connections.get(address)?.close(new Fault("Unreachable", `the connection to ${address} was given up`));
  }

  close(): void {
    this.#closed = true;
    for (const connection of this.#connections.values()) connection.close(closedFault());
  }

  #connectionTo(address: Address): Connection {
    const known = this.#connections.get(address);
    if (known?.open) return known;
    const connection: Connection = new Connection(this.#host, address, this.#credentials, () => {
      if (this.#connections.get(address) === connection) this.#connections.delete(address);
    });
    this.#connections.set(address, connection);
    return connection;
  }
}

function closedFault(): Fault {
  return new Fault("Closed", "the client is closed: connect again");
}
