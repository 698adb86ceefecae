import { spawnSync } from "node:child_process";
import { chmodSync } from "node:fs";
import { afterAll, beforeEach } from "vitest";
import { COMMAND, expectRefusal, needs, needsFuse, needsRoot, Sandbox } from "../e2e/harness.ts";

/** Alice and Bob share the group `TEAM`, which is neither's primary one. */
export const TEAM = 500;
const USERS = {
  root: [],
  alice: ["setpriv", "--reuid=1001", "--regid=1001", `--groups=${TEAM}`],
  bob: ["setpriv", "--reuid=1002", "--regid=1002", `--groups=${TEAM}`],
  eve: ["setpriv", "--reuid=1003", "--regid=1003", "--clear-groups"],
};

export const jsonLines = (text: string) =>
  text
    .split("\n")
    .filter(Boolean)
    .map((line) => JSON.parse(line));

/** One cluster and one mount for a whole test file. Each test starts in a directory of its own, open to all. */
export function manyUsers(...upFlags: string[]) {
  const box = new Sandbox();
  let tests = 0;
  const here = () => box.path(`mnt/${tests}`);

  beforeEach(async (context) => {
    needsFuse(context);
    needsRoot(context);
    const readable = spawnSync("setpriv", [...USERS.eve.slice(1), process.execPath, COMMAND, "-V"]).status === 0;
    needs(context, "setpriv, and Node and a checkout that other users may read", readable);
    chmodSync(box.root, 0o755);
    if (tests === 0) await box.up("--mount", "mnt", ...upFlags);
    await box.sh(`mkdir -m 777 mnt/${++tests}`);
  });
  afterAll(() => box.close());

  const user = (name: keyof typeof USERS) => {
    // The runner must not enter the mount itself. Only root can read the cluster's file.
    const env = (script: string) => ({ SCRIPT: script, HERE: here(), REMOTE: `catena:/${tests}`, BOX: box.root });
    const line = `cd "$HERE"; exec ${USERS[name].join(" ")} bash -euo pipefail -c "$SCRIPT"`;
    const sh = (script: string) => box.sh(line, { env: env(script) });
    const attempt = (script: string) => box.start("bash", ["-c", line], { env: env(script) }).ended;
    return {
      sh,
      attempt,
      json: async (script: string) => jsonLines(await sh(script)),
      refused: async (script: string, message: RegExp) => expectRefusal(await attempt(script), message),
    };
  };
  return { box, here, root: user("root"), alice: user("alice"), bob: user("bob"), eve: user("eve") };
}
