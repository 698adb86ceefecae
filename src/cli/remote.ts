/** What the file verbs share: `catena:/path` operands, and the connection. */
import { posix } from "node:path";
import { Fault, isFault } from "../core/errors.ts";
import type { Cluster } from "../index.ts";
import { pathOf } from "./operands.ts";
import { complain, quoted } from "./terminal.ts";

export const PREFIX = "catena:";

export interface ClusterFlags {
  readonly cluster?: string;
}

export function isRemote(operand: string): boolean {
  return operand.startsWith(PREFIX);
}

/** The prefix is required, so that a local name which the shell expanded never removes a file in the cluster. */
export function remotePath(operand: string): string {
  if (isRemote(operand)) return operand.slice(PREFIX.length) || "/";
  throw new Fault("Invalid", `${quoted(operand)} is a local path; ${remoteHint(operand)}`);
}

export function remoteHint(operand: string): string {
  return `write a path in the cluster as ${quoted(PREFIX + posix.join("/", operand))}`;
}

export async function withCluster(flags: ClusterFlags, action: (cluster: Cluster) => Promise<void>): Promise<void> {
  const { connect } = await import("../index.ts");
  const cluster = await connect({ cluster: flags.cluster });
  try {
    await action(cluster);
  } finally {
    await cluster.close();
  }
}

/** Whether every later operand would fail in the same way. */
export function isHopeless(error: unknown): boolean {
  return (["Unavailable", "Unauthorized", "NoSpace", "Closed"] as const).some((code) => isFault(error, code));
}

/** Reports a failure on one path, so that the command may go on to the next. */
export function complainOrGiveUp(error: unknown): void {
  if (isHopeless(error)) throw error;
  complain(error);
}

export async function forEachPath(
  operands: readonly string[],
  flags: ClusterFlags,
  action: (cluster: Cluster, path: string | Buffer) => Promise<void>,
): Promise<void> {
  const paths = operands.map(remotePath).map(pathOf);
  await withCluster(flags, async (cluster) => {
    for (const path of paths) await action(cluster, path).catch(complainOrGiveUp);
  });
}

/** For `.catch`: a missing path becomes undefined. */
export function absent(error: unknown): undefined {
  if (!isFault(error, "NotFound")) throw error;
  return undefined;
}

/**
 * Where each source of `cp` or `mv` goes: into the destination if that is a directory, else onto it.
 * A source with no name of its own, such as `dir/.`, stands for its content.
 */
export function destinationsOf(sources: readonly string[], destination: string, isDirectory: boolean): string[] {
  if (!isDirectory) {
    if (sources.length === 1) return [destination];
    throw new Fault("NotDirectory", `${quoted(destination)} is not a directory; make it first, or give one source`);
  }
  const names = sources.map((source) => posix.basename(source).replace(/^\.{0,2}$/, "."));
  const seen = new Set<string>();
  for (const name of names) {
    if (seen.has(name)) throw new Fault("Exists", `two sources are named ${quoted(name)}; give them one at a time`);
    if (name !== ".") seen.add(name);
  }
  return names.map((name) => `${destination.replace(/\/+$/, "")}/${name}`);
}

export function splitOperands(operands: readonly string[]): { sources: string[]; destination: string } {
  const destination = operands.at(-1);
  if (destination !== undefined && operands.length > 1) return { sources: operands.slice(0, -1), destination };
  throw new Fault("Invalid", "the destination is missing; give it after the sources");
}
