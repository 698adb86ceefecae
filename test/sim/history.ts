import { expectFault, type Fault } from "../../src/core/errors.ts";
import { findViolation, type Operation, type State } from "./linearizability.ts";
import type { World } from "./world.ts";

export const ABSENT_STATE: State = "absent";

/** After these, a change may or may not have been made. */
const UNSURE = new Set(["Unavailable", "OutcomeUnknown"]);

export type Step = (state: State) => State | undefined;

export interface Effects<T> {
  /** What a change does if it is carried out and nobody learns how it ended. A read has none. */
  blind?: Step;
  returned(result: T): Step;
  /** Undefined for a fault that the operation must never meet. */
  failed?(fault: Fault): Step | undefined;
}

export const unchanged: Step = (state) => state;
export const seeing =
  (expected: State): Step =>
  (state) =>
    state === expected ? state : undefined;

/** What clients asked and saw, for each object. Every object starts absent. */
export class History {
  /** Those that have returned. */
  operations = 0;
  readonly #world: World;
  readonly #objects = new Map<string, Operation[]>();
  #order = 0;

  constructor(world: World) {
    this.#world = world;
  }

  /** Runs one operation on `object`. It stays open for ever if its client is killed. */
  async record<T>(object: string, what: string, call: () => Promise<T>, effects: Effects<T>): Promise<T | undefined> {
    const operations = this.#objects.get(object) ?? [];
    this.#objects.set(object, operations);
    const label = `${this.#world.now.toFixed(2)} ms: ${what}`;
    const step = effects.blind ?? unchanged;
    const operation = { label, calledAt: ++this.#order, returnedAt: Infinity, step, isRead: !effects.blind };
    if (effects.blind) operations.push(operation);
    const end = (step: Step, outcome: string): void => {
      Object.assign(operation, { step, returnedAt: ++this.#order, label: `${label} -> ${outcome}` });
      if (!effects.blind) operations.push(operation);
      this.operations++;
    };

    let result: T;
    try {
      result = await call();
    } catch (error) {
      const fault = expectFault(error);
      const step = effects.failed?.(fault);
      if (step === unchanged && !effects.blind) return undefined;
      if (step !== undefined) end(step, fault.code);
      else if (UNSURE.has(fault.code)) this.#world.metrics.count("client_gave_up");
      else throw new Error(`${object}, ${label}: ${fault.code}: ${fault.message}`);
      return undefined;
    }
    end(effects.returned(result), typeof result === "object" ? JSON.stringify(result) : String(result));
    return result;
  }

  check(): void {
    for (const [object, operations] of this.#objects) {
      const violation = findViolation(ABSENT_STATE, operations);
      if (violation !== undefined) throw new Error(`${object} is not linearizable: ${violation}`);
    }
  }
}
