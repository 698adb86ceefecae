import { asBuffer } from "../core/bytes.ts";
import { expectFault, FAULTS, Fault, type FaultCode } from "../core/errors.ts";
import type { Path } from "./arguments.ts";

const LONGEST_SHOWN = 300;

/** A failed call of the library. */
export class PathFault extends Fault {
  /** What a program on a mount would see, such as "ENOENT". */
  readonly errno: string;
  /** As it was passed. The first, if the call takes two. */
  readonly path: Path;

  constructor(cause: Fault, action: string, ...paths: [Path, ...Path[]]) {
    super(cause.code, `cannot ${action} ${paths.map(quote).join(" to ")}: ${cause.message}`);
    this.errno = FAULTS[cause.code].errno;
    this.path = paths[0];
  }
}

/** For a system call that failed with the errno of this name. */
export function faultOfErrno(name: string | undefined, message: string): Fault {
  const match = Object.entries(FAULTS).find(([, { errno }]) => errno === name);
  return new Fault((match?.[0] as FaultCode | undefined) ?? "Invalid", message);
}

function quote(path: Path): string {
  if (typeof path !== "string" && !(path instanceof Uint8Array)) return "a file";
  const text = typeof path === "string" ? path : asBuffer(path).toString();
  return JSON.stringify(text.length > LONGEST_SHOWN ? `${text.slice(0, LONGEST_SHOWN)}…` : text);
}

/** Runs `work`, and names the action and paths in its fault, unless a call inside it has named its own. */
export async function naming<T>(action: string, paths: [Path, ...Path[]], work: () => Promise<T>): Promise<T> {
  try {
    return await work();
  } catch (error) {
    if (error instanceof PathFault) throw error;
    const fault = new PathFault(expectFault(error), action, ...paths);
    // A Fault has no stack, but a program wants to know which of its calls this was.
    Error.captureStackTrace(fault, naming);
    throw fault;
  }
}
