import { pump } from "../pump.ts";
import { type ClusterFlags, forEachPath } from "../remote.ts";
import { emit } from "../terminal.ts";

export function run(operands: string[], flags: ClusterFlags): Promise<void> {
  return forEachPath(operands, flags, async (cluster, path) => {
    const file = await cluster.open(path);
    await pump(file, emit).finally(() => file.close());
  });
}
