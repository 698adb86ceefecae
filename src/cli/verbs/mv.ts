import { Fault, must } from "../../core/errors.ts";
import { pathOf } from "../operands.ts";
import {
  absent,
  type ClusterFlags,
  complainOrGiveUp,
  destinationsOf,
  isRemote,
  remotePath,
  splitOperands,
  withCluster,
} from "../remote.ts";

export function run(operands: string[], flags: ClusterFlags): Promise<void> {
  if (operands.some(isRemote) && !operands.every(isRemote)) {
    throw new Fault(
      "Invalid",
      'mv renames within the cluster; to move files in or out, use "catena cp" and then remove',
    );
  }
  const { sources, destination } = splitOperands(operands.map(remotePath));
  return withCluster(flags, async (cluster) => {
    const found = await cluster.stat(pathOf(destination)).catch(absent);
    for (const [i, to] of destinationsOf(sources, destination, found?.type === "directory").entries()) {
      await cluster.rename(pathOf(must(sources[i])), pathOf(to)).catch(complainOrGiveUp);
    }
  });
}
