import assert from "node:assert/strict";
import { PAGE_SIZE } from "../../src/core/checksum.ts";
import { expectFault } from "../../src/core/errors.ts";
import type { SimCluster } from "./cluster.ts";

const KEY = "rotten";
const PAGES = 3;
/** Rot in a write that is not yet sealed would pass for a tear. */
const SEALED_MS = 1000;

/** Spoils a page of one chunk on every replica. That may be past mending, so a read may fail, but it may not lie. */
export async function rotEveryCopy(cluster: SimCluster): Promise<void> {
  const { world, observer, routing } = cluster;
  const chain = world.random.pick(routing.chains).id;
  const data = world.random.buffer(PAGES * PAGE_SIZE);
  const excusing =
    (...codes: string[]) =>
    (error: unknown) => {
      assert(codes.includes(expectFault(error).code), String(error));
    };

  await observer.chains
    .update(chain, [{ kind: "write", key: KEY, offset: 0, data }])
    .catch(excusing("NoSpace", "OutcomeUnknown"));
  await world.sleep(SEALED_MS);
  for (const { devices, process, replicas } of cluster.members(chain)) {
    if (process?.state !== "running" || !replicas.some(({ post }) => post?.chain.id === chain && post.serving))
      continue;
    const at = world.random.below(PAGES) * PAGE_SIZE;
    for (const device of devices) {
      for (const { name, position } of device.find(data.subarray(at, at + 16))) {
        if (name.startsWith("blocks")) device.flip(name, position);
      }
    }
  }

  const into = Buffer.alloc(data.length);
  const lengths = await observer.chains.read([{ chain, key: KEY, offset: 0, into }]).catch(excusing("BadChecksum"));
  assert(lengths?.[0] !== data.length || into.equals(data), "a read returned rot");
  await world.sleep(SEALED_MS / 4);
  const remove = (): Promise<unknown> =>
    observer.chains.update(chain, [{ kind: "remove", key: KEY }]).catch((error) => {
      excusing("OutcomeUnknown")(error);
      return remove();
    });
  await remove();
}
