/** Real clusters, joined to the test runner. */
import * as fs from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, type TestContext } from "vitest";
import { type Environment, type Outcome, type Running, Sandbox, until } from "./sandbox.ts";

export { COMMAND, isAlive, REPOSITORY, Sandbox, until } from "./sandbox.ts";

export const DRIVERS = ["uring", "plain"] as const;

export const GIT = "git -c user.name=Test -c user.email=test@example.invalid -c commit.gpgsign=false";

/** Skips the test on a machine that lacks something, saying why. CI must have everything. */
export function needs(context: TestContext, what: string, present: boolean) {
  if (present) return;
  if (process.env.CI === "true") throw new Error(`CI must have ${what}`);
  context.skip(`needs ${what}`);
}

export function needsFuse(context: TestContext) {
  let usable = true;
  try {
    fs.closeSync(fs.openSync("/dev/fuse", "r+"));
  } catch {
    usable = false;
  }
  needs(context, "access to /dev/fuse", usable);
}

export function needsProgram(context: TestContext, name: string) {
  const folders = (process.env.PATH ?? "").split(":");
  needs(
    context,
    name,
    folders.some((folder) => fs.existsSync(join(folder, name))),
  );
}

export function needsRoot(context: TestContext) {
  needs(context, "root", process.getuid?.() === 0);
}

/** Waits for a process to print `text`, and fails at once if it ends first. */
export async function untilPrinted({ child, output }: Running, text: string, timeoutMs?: number) {
  await until(`"${text}" is printed`, () => output.stdout.includes(text) || child.stdout?.closed, timeoutMs);
  expect(output.stdout, output.stderr).toContain(text);
}

/** What a user's mistake must get: a non-zero exit and one line, so no stack trace. */
export function expectRefusal(outcome: Outcome, message: RegExp) {
  expect(outcome.stderr).toMatch(message);
  expect(outcome.stderr).toMatch(/^catena: [^\n]+\n$/);
  expect(outcome.code).toBeGreaterThan(0);
}

/** A sandbox that is cleared away when the current test ends. If that failed, the logs are shown first. */
export function sandbox(env?: Environment) {
  const box = new Sandbox(env);
  onTestFinished(async ({ task }) => {
    const logs = join(box.dir, "logs");
    if (task.result?.state === "fail" && fs.existsSync(logs)) {
      for (const name of fs.readdirSync(logs)) {
        console.error(`${name}:\n${fs.readFileSync(join(logs, name), "utf8").slice(-2000)}`);
      }
    }
    await box.close();
  });
  return box;
}
