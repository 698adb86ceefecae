import { formatBytes } from "../../dashboard/report.ts";
import { type FactFlags, report } from "../targets.ts";

export function run(operands: string[], flags: FactFlags & { bytes?: boolean }): Promise<void> {
  return report(operands, flags, ["Size", "Inodes"], async ({ files, path }) => {
    const facts = await files.usage(path);
    return { facts, cells: [flags.bytes ? facts.bytes : formatBytes(facts.bytes), facts.inodes] };
  });
}
