/**
 * Looks at a path from a child process. A call into a stuck mount can be neither timed out nor, at times, killed,
 * so the process that makes it has to be one that we can leave behind.
 */
import { spawn } from "node:child_process";

export const PROBE_TIMEOUT_MS = 5000;

/** The value, or the name of an errno. ETIMEDOUT means that no answer came. */
export type Probed = { readonly value: string } | { readonly error: string };

const QUESTIONS = {
  /** Reads links and nothing else, so it does not call into a mount that is at the path itself. */
  realPath: "fs.realpathSync.native(path)",
  /** No cache answers statfs, so it also shows whether a mount's process lives. */
  kind: `(fs.statfsSync(path), fs.statSync(path).isDirectory() ? "directory" : "other")`,
};

export function probe(question: keyof typeof QUESTIONS, path: string, timeoutMs = PROBE_TIMEOUT_MS): Promise<Probed> {
  const script = `const path = process.argv[1]; let answer;
    try { answer = { value: ${QUESTIONS[question]} } } catch (error) { answer = { error: error.code } }
    fs.writeSync(1, JSON.stringify(answer))`;
  const child = spawn(process.execPath, ["-e", script, "--", path], {
    cwd: "/",
    env: { ...process.env, NODE_OPTIONS: "" },
    stdio: ["ignore", "pipe", "ignore"],
  });
  return new Promise((resolve, reject) => {
    const timer = setTimeout(() => {
      child.kill("SIGKILL");
      child.stdout.destroy();
      child.unref();
      resolve({ error: "ETIMEDOUT" });
    }, timeoutMs);
    let output = "";
    child.stdout.setEncoding("utf8").on("data", (text: string) => {
      output += text;
    });
    child.on("error", reject).on("close", (status) => {
      clearTimeout(timer);
      resolve(status === 0 ? JSON.parse(output) : { error: "EINTR" });
    });
  });
}
