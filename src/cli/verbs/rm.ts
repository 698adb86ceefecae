import type { ClusterFlags } from "../remote.ts";
import { forEachTarget } from "../targets.ts";

interface Flags extends ClusterFlags {
  readonly recursive?: boolean;
  readonly R?: boolean;
  readonly force?: boolean;
}

export function run(operands: string[], flags: Flags): Promise<void> {
  const options = { recursive: flags.recursive ?? flags.R, force: flags.force };
  return forEachTarget(operands, flags, ({ files, path }) => files.rm(path, options));
}
