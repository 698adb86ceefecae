import type { ClusterLink } from "../chain/link.ts";
import type { RoutingView } from "../chain/routing-view.ts";
import { must } from "../core/errors.ts";
import { RpcClient } from "../rpc/client.ts";
import type { CallOptions, Method } from "../rpc/method.ts";
import type { Address } from "../sys/network.ts";

/** Calls other storage nodes by id, on connections of its own. */
export class Peers {
  readonly #caller: RpcClient;
  readonly #routing: RoutingView;

  constructor({ host, credentials, routing }: ClusterLink) {
    this.#caller = new RpcClient(host, credentials);
    this.#routing = routing;
    routing.onNodeDown(({ address }) => this.#caller.disconnect(address));
  }

  call<Request, Response>(
    node: string,
    method: Method<Request, Response>,
    request: Request,
    options: CallOptions,
  ): Promise<Response> {
    return this.#caller.call(this.#address(node), method, request, options);
  }

  notify<Request>(
    node: string,
    method: Method<Request, undefined>,
    request: Request,
    send: readonly Uint8Array[],
  ): Promise<void> {
    return this.#caller.notify(this.#address(node), method, request, send);
  }

  disconnect(node: string): void {
    this.#caller.disconnect(this.#address(node));
  }

  close(): void {
    this.#caller.close();
  }

  #address(node: string): Address {
    return must(this.#routing.node(node), "the routing lists the node of every target").address;
  }
}
