import type { ClusterLink } from "../chain/link.ts";
import { retry } from "../core/retry.ts";
import type { Method } from "../rpc/method.ts";

/** Rides out an election. */
export function askManager<Request, Response>(
  { host, manager, patienceMs }: ClusterLink,
  method: Method<Request, Response>,
  request: Request,
): Promise<Response> {
  return retry(host.clock, patienceMs, "the cluster's manager", () => manager.call(method, request));
}
