import { type ClusterFlags, forEachPath } from "../remote.ts";

export function run(operands: string[], flags: ClusterFlags & { recursive?: boolean; force?: boolean }): Promise<void> {
  const { recursive, force } = flags;
  return forEachPath(operands, flags, (cluster, path) => cluster.rm(path, { recursive, force }));
}
