import { formatBytes, plural } from "../../dashboard/report.ts";
import { formatMode, formatTime } from "../attributes.ts";
import { type ClusterFlags, forEachPath } from "../remote.ts";
import { emit, sayColumns } from "../terminal.ts";

export function run(operands: string[], flags: ClusterFlags & { json?: boolean }): Promise<void> {
  return forEachPath(operands, flags, async (cluster, path) => {
    const stats = await cluster.lstat(path);
    const target = stats.isSymbolicLink() ? await cluster.readlink(path) : undefined;
    if (flags.json) return emit(`${JSON.stringify({ path: String(path), ...stats, target })}\n`);

    const { layout } = stats;
    const facts = {
      Path: path,
      Type: stats.type,
      Target: target,
      Size: stats.size,
      Mode: `${stats.mode.toString(8).padStart(4, "0")} ${formatMode(stats)}`,
      Owner: `${stats.uid}:${stats.gid}`,
      Inode: stats.ino,
      Links: stats.nlink,
      Modified: formatTime(stats.mtime),
      Changed: formatTime(stats.ctime),
      Layout: layout && `chunks of ${formatBytes(layout.chunkSize)} over ${plural(layout.stripe, "chain")}`,
    };
    sayColumns(Object.entries(facts).flatMap(([name, value]) => (value === undefined ? [] : [[name, String(value)]])));
  });
}
