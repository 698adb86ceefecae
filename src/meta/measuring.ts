import type { RequestOf, ResponseOf } from "../protocol/meta.ts";
import type * as Trees from "../protocol/trees.ts";
import { quotasOf } from "./quotas.ts";
import { TOTAL } from "./records.ts";
import type { Store } from "./store.ts";
import { readSum } from "./tally.ts";
import { trashTime } from "./trash.ts";
import { sumUsage, weightOf } from "./usage.ts";

/** What a tree holds, and the rules that it is under. */
export async function measure(
  store: Store,
  { inode, exact }: RequestOf<typeof Trees.usage>,
): Promise<ResponseOf<typeof Trees.usage>> {
  if (exact) await sumUsage(store);
  return store.run(async (space) => {
    const record = await space.load(inode);
    const isDirectory = record.inode.type === "directory";
    const directory = isDirectory ? inode : record.home.parent;
    return {
      used: isDirectory ? await readSum(space.kv, inode, TOTAL) : weightOf(record),
      quotas: await quotasOf(space, directory),
      trashMs: await trashTime(space, directory),
    };
  });
}
