import { Presence } from "../chain/presence.ts";
import { describeService, linkService, type Service, type ServiceOptions } from "../chain/service.ts";
import { every } from "../core/clock.ts";
import { Fault } from "../core/errors.ts";
import { finishAll } from "../core/tasks.ts";
import type { EngineSizes } from "../engine/sizes.ts";
import type { StorageReport } from "../protocol/manager.ts";
import { RpcServer } from "../rpc/server.ts";
import type { Host } from "../sys/host.ts";
import { Bay, type DiskOptions, PROGRESS_CHECKS } from "./bay.ts";
import type { NodeContext } from "./context.ts";
import { handleChains } from "./handlers.ts";
import { DEFAULT_LIMITS, type StorageLimits } from "./limits.ts";
import { Neighbours } from "./neighbours.ts";
import { Peers } from "./peers.ts";
import { Throttle } from "./throttle.ts";

export type { DiskOptions };

export interface StorageOptions extends ServiceOptions {
  /** Chains name a disk by its place here, so the order must stay. */
  readonly disks: readonly DiskOptions[];
  readonly limits?: Partial<StorageLimits>;
  readonly sizes?: EngineSizes;
  /** Kept on every disk, for a rebuild that has nothing else: how the cluster is set up. */
  readonly setup?: string;
}

export interface StorageService extends Service {
  readonly bays: readonly Bay[];
}

export async function startStorage(host: Host, options: StorageOptions): Promise<StorageService> {
  if (options.disks.length === 0) throw new Fault("Invalid", "a storage node needs at least one disk");
  const { id, cluster, sizes, setup = "" } = options;
  const limits = { ...DEFAULT_LIMITS, ...options.limits };
  const link = linkService(host, options, "storage");
  const server = new RpcServer(host, options.secret);
  let presence: Presence | undefined;
  const node: NodeContext = {
    host,
    id,
    limits,
    routing: link.routing,
    replication: new Peers(link),
    control: new Peers(link),
    copying: new Peers(link),
    resyncThrottle: new Throttle(host.clock, limits.resyncBytesPerSecond, limits.resyncCopies),
    admittedBytes: 0,
    isLeased: () => presence?.leased ?? false,
    renounceLease: () => presence?.renounce(),
    announce: () => presence?.hurry(),
  };
  const bays = options.disks.map((disk, place) => new Bay(node, { ...disk, cluster, place, sizes, setup }));
  const replicas = () => bays.flatMap((bay) => [...bay.replicas.values()]);
  const neighbours = new Neighbours(host, id, new Peers(link), node.announce);
  const stopFollowing = link.routing.onChange((routing) => {
    for (const bay of bays) bay.follow(routing);
    neighbours.follow(routing);
    node.announce();
  });
  const upkeep = every(host.clock, limits.hungDiskMs / PROGRESS_CHECKS, () => {
    for (const bay of bays) bay.checkProgress();
    for (const replica of replicas()) {
      replica.post?.head?.age();
      replica.advance();
    }
  });
  const report = (): StorageReport => ({
    disks: bays.map((bay) => bay.report()),
    targets: replicas().flatMap((replica) => replica.report() ?? []),
    suspects: neighbours.suspects,
  });

  const close = async (): Promise<void> => {
    stopFollowing();
    upkeep.cancel();
    neighbours.close();
    const deaf = server.close();
    const farewell = presence?.close();
    for (const peers of [node.replication, node.control, node.copying]) peers.close();
    await Promise.all([deaf, farewell, ...bays.map((bay) => bay.close())]);
    link.close();
  };

  try {
    await finishAll(bays.map((bay) => bay.open()));
    handleChains(server, id, bays);
    const address = await server.listen(options.address);
    const info = { ...describeService(options, "storage", address), dir: options.disks[0]?.path };
    presence = new Presence(link, info, report);
    return { address, bays, close };
  } catch (error) {
    await close();
    throw error;
  }
}
