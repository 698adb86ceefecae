import { expectFault, type Fault, isRetryable, must } from "../core/errors.ts";
import type { Caller, Method } from "../rpc/method.ts";
import type { Address } from "../sys/network.ts";

const CALL_TIMEOUT_MS = 5000;

/** Asks every manager at once. Only the primary says yes, so there is no failover to get wrong. */
export class ManagerClient {
  readonly addresses: readonly Address[];
  readonly #caller: Caller;

  constructor(caller: Caller, addresses: readonly Address[]) {
    this.#caller = caller;
    this.addresses = addresses;
  }

  /** One attempt. Wrap it in `retry` to ride out an election. */
  async call<Request, Response>(
    method: Method<Request, Response>,
    request: Request,
    timeoutMs = CALL_TIMEOUT_MS,
  ): Promise<Response> {
    try {
      return await Promise.any(this.addresses.map((to) => this.#caller.call(to, method, request, { timeoutMs })));
    } catch (error) {
      throw mostTelling((error as AggregateError).errors.map(expectFault));
    }
  }
}

/** A refusal says more than an election, and an election more than silence. */
function mostTelling(faults: readonly Fault[]): Fault {
  return (
    faults.find((fault) => !isRetryable(fault)) ?? faults.find(({ code }) => code === "NotPrimary") ?? must(faults[0])
  );
}
