/** What `df` shows: the cluster's space, or the quota that leaves the least. */
import { isFault } from "../core/errors.ts";
import type { QuotaUsage, Usage } from "../protocol/trees.ts";
import type { Context } from "./context.ts";
import type { Room } from "./reply.ts";
import type { Request } from "./request.ts";

/** Inodes have no limit but space. Some programs take zero free ones for a full disk. */
const UNLIMITED_INODES: Room = { total: 2 ** 40, free: 2 ** 40 };

export async function statfs({ files, channel, body }: Context, { header }: Request<"statfs">): Promise<void> {
  const [{ capacity, available }, { quotas }] = await Promise.all([
    files.statfs(),
    files.trees.measure(header.node, false).catch(noneIfRemoved),
  ]);
  const bytes = tightest(quotas, "bytes") ?? { total: capacity, free: available };
  const inodes = tightest(quotas, "inodes") ?? UNLIMITED_INODES;
  channel.reply(header, body.space(bytes, Math.min(bytes.free, available), inodes).take());
}

function tightest(quotas: readonly QuotaUsage[], measure: keyof Usage): Room | undefined {
  const rooms = quotas.flatMap(({ limit: { [measure]: total }, used }) =>
    total === undefined ? [] : [{ total, free: Math.max(0, total - used[measure]) }],
  );
  return rooms.sort((a, b) => a.free - b.free)[0];
}

function noneIfRemoved(error: unknown): { quotas: readonly QuotaUsage[] } {
  if (isFault(error, "StaleFile")) return { quotas: [] };
  throw error;
}
