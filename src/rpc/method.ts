import type { ByteString } from "../core/bytes.ts";
import type { Layout } from "../core/layout.ts";
import type { Address } from "../sys/network.ts";

export const ROLES = ["admin", "manager", "meta", "storage", "client"] as const;
export type Role = (typeof ROLES)[number];

export interface Identity {
  readonly role: Role;
  readonly id: string;
}

/** The key is an HMAC of the identity under the cluster's secret. It never crosses the network. */
export interface Credentials extends Identity {
  readonly key: ByteString;
}

export interface Method<Request, Response> {
  /** A u16, unique in the protocol. */
  readonly id: number;
  readonly name: string;
  /** Who may call it. The server checks on each request. */
  readonly roles: readonly Role[];
  readonly request: Layout<Request>;
  readonly response: Layout<Response>;
}

export function method<Request, Response>(declared: Method<Request, Response>): Method<Request, Response> {
  return declared;
}

/** Bulk data travels beside a message as numbered segments, so a transport may move it any way it likes. */
export interface CallOptions {
  /** Counted from the call, so it covers connecting and waiting for the window. */
  readonly timeoutMs: number;
  /** The request's segments. */
  readonly send?: readonly Uint8Array[];
  /** Segment i of the reply is placed at the start of `receive[i]`, and may be shorter. */
  readonly receive?: readonly Uint8Array[];
}

/**
 * Calls servers, over one connection for each address, made when first needed and again after it
 * breaks. Messages to one address leave in order, bar notices passing calls that wait for the window.
 * Buffers are borrowed until the promise settles and never touched after. Nothing is retried here.
 */
export interface Caller {
  /** Fails with the handler's fault, `Unreachable`, `Timeout`, or what the handshake found. */
  call<Request, Response>(
    address: Address,
    method: Method<Request, Response>,
    request: Request,
    options: CallOptions,
  ): Promise<Response>;
  /**
   * Sends a message that gets no reply and ignores the window, so the sender must bound these.
   * Resolves when `send` is free again, whether or not it arrived. Never rejects.
   */
  notify<Request>(
    address: Address,
    method: Method<Request, undefined>,
    request: Request,
    send?: readonly Uint8Array[],
  ): Promise<void>;
  /** Breaks the connection, if any, so that all its calls fail with `Unreachable`. */
  disconnect(address: Address): void;
  /** Fails present and later calls with `Closed`. */
  close(): void;
}

/** One request, as its handler sees it. */
export interface Call {
  readonly peer: Identity;
  /** The request's segments, valid until the handler settles. */
  readonly bulk: readonly Buffer[];
  /** Keeps `bulk` valid past the handler, until the returned function is called, once. */
  keep(): () => void;
  /** Sets the reply's segments. `release` runs once they are sent, or never will be. */
  attach(segments: readonly Uint8Array[], release: () => void): void;
}

/**
 * Handlers start in the order that requests arrive on a connection. A Fault goes back to the caller.
 * Any other error is a bug: it is left uncaught, and crashes the process.
 */
export type Handler<Request, Response> = (request: Request, call: Call) => Response | Promise<Response>;
