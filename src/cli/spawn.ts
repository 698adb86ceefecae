/** Starting a service or a mount as a process that outlives the command. */
import { spawn } from "node:child_process";
import { closeSync, openSync } from "node:fs";
import { join } from "node:path";
import { Fault } from "../core/errors.ts";
import type { Job, Outcome } from "./job.ts";

/** The folder for logs, in a cluster's directory. */
export const LOGS_NAME = "logs";

const DAEMON = join(import.meta.dirname, "daemon.js");
const START_TIMEOUT_MS = 120_000;

/** Resolves once the job runs. If it cannot, rejects with its own one-line cause, after its process has gone. */
export function spawnJob(job: Job, log: string): Promise<void> {
  const [name, place] = job.role === "mount" ? ["the mount", job.path] : [job.id, job.dir];
  const output = openSync(log, "a", 0o600);
  // The arguments are only for `ps`. The job holds the secret, so it goes by a private channel.
  const child = spawn(process.execPath, [DAEMON, job.role === "mount" ? job.role : job.id, place], {
    cwd: "/",
    detached: true,
    stdio: ["ignore", output, output, "ipc"],
  });
  closeSync(output);
  return new Promise((resolve, reject) => {
    let cause: string | undefined;
    const timer = setTimeout(() => {
      cause = `it took over ${START_TIMEOUT_MS / 1000} s; see ${log}`;
      child.kill("SIGKILL");
    }, START_TIMEOUT_MS);
    child.on("message", ({ failure }: Outcome) => {
      cause = failure;
      if (failure !== undefined) return;
      clearTimeout(timer);
      child.disconnect();
      child.unref();
      resolve();
    });
    child.on("error", (error) => {
      cause ??= error.message;
    });
    child.on("close", (code, signal) => {
      clearTimeout(timer);
      cause ??= `it ended with ${signal ?? `status ${code}`}; see ${log}`;
      reject(new Fault("Unavailable", `${name} did not start: ${cause}`));
    });
    child.send({ job, log });
  });
}
