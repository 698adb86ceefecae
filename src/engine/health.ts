import { expectFault, Fault } from "../core/errors.ts";
import type { Host } from "../sys/host.ts";

/** An engine fails once and for good: after a failed flush, nobody knows what the disk holds. */
export class Health {
  fault: Fault | undefined;
  onFailure: (fault: Fault) => void = () => {};

  readonly #host: Host;
  readonly #path: string;

  constructor(host: Host, path: string) {
    this.#host = host;
    this.#path = path;
  }

  /** Returns the fault that failed the engine, which may be an earlier one. */
  fail(error: unknown): Fault {
    const cause = expectFault(error);
    if (this.fault) return this.fault;
    this.fault = cause.code === "Corrupt" ? damagedDisk(this.#path, cause.message) : cause;
    this.#host.metrics.count("engine_failed");
    this.onFailure(this.fault);
    return this.fault;
  }

  check(): void {
    if (this.fault) throw this.fault;
  }
}

export function damagedDisk(path: string, cause: string): Fault {
  return new Fault("DiskFailed", `${path} is damaged: ${cause}. Replace or empty it, and its chains will rebuild it`);
}
