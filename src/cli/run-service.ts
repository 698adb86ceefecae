/** Puts a service on the real machine. A process loads the code of its own role only. */
import { readFileSync } from "node:fs";
import { hostname } from "node:os";
import { join } from "node:path";
import type { Service, ServiceOptions } from "../chain/service.ts";
import { Fault } from "../core/errors.ts";
import type { Log } from "../core/log.ts";
import { serveDashboard } from "../dashboard/server.ts";
import type { Kv } from "../kv/kv.ts";
import { createHost, type SystemHost } from "../sys/system.ts";
import { kvDir, type Running, type ServiceJob } from "./job.ts";
import { tryLock } from "./lock.ts";
import { deviceOf, PLAN_NAME } from "./places.ts";
import type { ServiceRole } from "./plan.ts";
import { openStore } from "./stores.ts";

type Start = (host: SystemHost, options: ServiceOptions, job: ServiceJob) => Promise<Service>;

const STARTS: Record<ServiceRole, Start> = {
  async manager(host, options, { dir, nodes, replicas }) {
    const { startManager } = await import("../manager/service.ts");
    const plan = { storageNodes: nodes, replicas };
    return withKv(kvDir(dir, "manager"), (kv) => startManager(host, { ...options, kv, plan }));
  },
  async meta(host, options, { dir }) {
    const { startMeta } = await import("../meta/service.ts");
    return withKv(kvDir(dir, "meta"), (kv) => startMeta(host, { ...options, kv, mirror: {} }));
  },
  async storage(host, options, job) {
    const { startStorage } = await import("../storage/service.ts");
    const { openLmdbIndex } = await import("../kv/lmdb-index.ts");
    const disks = job.disks.map(({ path, capacity }) => ({
      path,
      capacity,
      device: `${hostname()} ${deviceOf(path)}`,
      open: async () => ({ disk: await host.openDisk(path), index: openLmdbIndex(join(path, "index")) }),
    }));
    return startStorage(host, { ...options, disks, setup: readFileSync(join(job.dir, PLAN_NAME), "utf8") });
  },
};

async function withKv(dir: string, start: (kv: Kv) => Promise<Service>): Promise<Service> {
  const kv = await openStore(dir);
  const service = await start(kv);
  return { address: service.address, close: () => service.close().finally(() => kv.close()) };
}

/** Makes this process a service. If that fails, the process must exit. */
export async function runService(job: ServiceJob, log: Log): Promise<Running> {
  const { cluster, id, address, role } = job;
  if (tryLock(job.lock) === undefined) throw new Fault("InUse", `another process holds ${job.lock}; stop it first`);
  const host = createHost({ log });
  const page = { secret: cluster.secret, read: async () => (await import("./admin.ts")).readStatus(host, cluster) };
  const metrics = await serveDashboard(job.metricsPort, host.metrics, role === "manager" ? page : undefined);
  const { secret, managers } = cluster;
  const options = { cluster: cluster.id, secret, managers, id, address, pid: process.pid, metrics };
  const service = await STARTS[role](host, options, job);
  log.info({ id, address, metrics, driver: host.driver }, "started");

  const { promise: asked, resolve: stop } = Promise.withResolvers<void>();
  return { ended: asked.then(() => service.close()), stop };
}
