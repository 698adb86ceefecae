/** The entry point of each process that `spawnJob` starts. */
import { once } from "node:events";
import { KiB } from "../core/bytes.ts";
import { type Job, type Outcome, onStopSignal, type Running } from "./job.ts";
import { openLog } from "./log-file.ts";
import { explain } from "./terminal.ts";

// A small Buffer that is kept, such as a patch or a KV value, pins its whole slab. Node's default is eight times this.
Buffer.poolSize = 8 * KiB;

const [{ job, log: logPath }] = (await once(process, "message")) as [{ job: Job; log: string }];
const log = openLog(process.stderr.fd, logPath);

async function start(): Promise<Running> {
  if (job.role === "mount") return (await import("./run-mount.ts")).runMount(job, log);
  return (await import("./run-service.ts")).runService(job, log);
}

/** The command may have gone, which is no reason to stop. */
function tell(outcome: Outcome): Promise<unknown> {
  return new Promise((resolve) => process.send?.(outcome, resolve));
}

const running = await start().catch(async (error) => {
  const failure = explain(error);
  log.error({ cause: failure }, "did not start");
  await tell({ failure });
  process.exit(1);
});
onStopSignal(running.stop);
await tell({});
await running.ended.catch(async (error) => {
  const failure = explain(error);
  log.error({ cause: failure }, "did not stop cleanly");
  if (job.role === "mount") (await import("./mounts.ts")).leaveLastWords(job.path, failure);
  process.exit(1);
});
log.info({}, "stopped");
process.exit(0);
