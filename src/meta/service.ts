import { Presence } from "../chain/presence.ts";
import { describeService, linkService, type Service, type ServiceOptions } from "../chain/service.ts";
import type { Kv } from "../kv/kv.ts";
import { clusterSpace } from "../protocol/manager.ts";
import type { Routing } from "../protocol/routing.ts";
import { RpcServer } from "../rpc/server.ts";
import type { Host } from "../sys/host.ts";
import { Metadata, type MetaSettings } from "./metadata.ts";
import { Mirror, type MirrorSettings } from "./mirror.ts";
import { Shelf } from "./mirror-shelf.ts";

/** Outlasts a failover. Past it, a client asks again and the collector moves on to other chains. */
const CHAIN_PATIENCE_MS = 5000;
/** Any other chain will do for the mirror, so it hardly waits out a failover. */
const MIRROR_PATIENCE_MS = 2500;

export interface MetaOptions extends ServiceOptions {
  /** Shared by all of the cluster's metadata services. */
  readonly kv: Kv;
  readonly settings?: Partial<MetaSettings>;
  /** For an embedded store, which is a single copy: keeps a second one on the chains. */
  readonly mirror?: Partial<MirrorSettings>;
}

export async function startMeta(host: Host, options: MetaOptions): Promise<Service> {
  const link = linkService(host, options, "meta");
  const server = new RpcServer(host, options.secret);
  let metadata: Metadata | undefined;
  let mirror: Mirror | undefined;
  const stop = async (): Promise<void> => {
    metadata?.close();
    await server.close();
    await mirror?.close();
    link.close();
  };
  try {
    const onDuty = () => firstMeta(link.routing.current) === options.id;
    const shelf = new Shelf(link.chainsWith(MIRROR_PATIENCE_MS), link.routing);
    mirror = options.mirror && (await Mirror.open(host, options.kv, shelf, onDuty, options.mirror));
    const around = {
      cluster: options.cluster,
      chains: link.chainsWith(CHAIN_PATIENCE_MS),
      table: (id: number) => link.routing.table(id),
      onDuty,
      space: () => link.manager.call(clusterSpace, undefined),
      secured: async () => mirror?.secured(),
    };
    metadata = await Metadata.open(host, mirror?.kv ?? options.kv, around, options.settings);
    metadata.serve((method, handler) => server.handle(method, handler));
    const address = await server.listen(options.address);
    const presence = new Presence(link, {
      ...describeService(options, "meta", address),
      get warning() {
        return mirror?.warning;
      },
    });
    return { address, close: () => presence.close().then(stop) };
  } catch (error) {
    await stop();
    throw error;
  }
}

function firstMeta(routing: Routing): string | undefined {
  return routing.nodes.find(({ role, state }) => role === "meta" && state === "up")?.id;
}
