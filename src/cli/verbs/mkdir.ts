import { type ClusterFlags, forEachPath } from "../remote.ts";

export function run(operands: string[], flags: ClusterFlags & { parents?: boolean }): Promise<void> {
  return forEachPath(operands, flags, (cluster, path) => cluster.mkdir(path, { recursive: flags.parents }));
}
