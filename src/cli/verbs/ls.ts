import type { Cluster, Path, Stats } from "../../index.ts";
import { formatMode, formatTime, showName } from "../attributes.ts";
import { absent, type ClusterFlags, forEachPath } from "../remote.ts";
import { emit, say } from "../terminal.ts";

const LINES_PER_WRITE = 256;

interface Flags extends ClusterFlags {
  readonly long?: boolean;
  readonly all?: boolean;
}

export function run(operands: string[], flags: Flags): Promise<void> {
  return forEachPath(operands.length > 0 ? operands : ["catena:/"], flags, async (cluster, path) => {
    if (!(await cluster.stat(path).catch(absent))?.isDirectory()) {
      return emit(await line(cluster, path, Buffer.from(path), await cluster.lstat(path), flags));
    }
    if (operands.length > 1) say(`${path}:`);
    const lines: Buffer[] = [];
    for await (const entry of cluster.readdir(path)) {
      if (!flags.all && entry.name.startsWith(".")) continue;
      lines.push(await line(cluster, entry.path, entry.nameBytes, entry, flags));
      if (lines.length === LINES_PER_WRITE) await emit(Buffer.concat(lines.splice(0)));
    }
    await emit(Buffer.concat(lines));
  });
}

/** Columns have fixed widths, so that a directory of any size is listed as it arrives. */
async function line(cluster: Cluster, path: Path, name: Buffer, stats: Stats, { long }: Flags): Promise<Buffer> {
  const parts = [showName(name)];
  if (long) {
    const pad = (value: number, width: number) => String(value).padStart(width);
    const numbers = [pad(stats.nlink, 3), pad(stats.uid, 5), pad(stats.gid, 5), pad(stats.size, 13)];
    parts.unshift(Buffer.from(`${formatMode(stats)} ${numbers.join(" ")} ${formatTime(stats.mtime)} `));
    const target = stats.isSymbolicLink() ? await cluster.readlink(path, "buffer").catch(absent) : undefined;
    if (target !== undefined) parts.push(Buffer.from(" -> "), showName(target));
  }
  return Buffer.concat([...parts, Buffer.from("\n")]);
}
