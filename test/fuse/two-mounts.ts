import { afterAll, beforeEach } from "vitest";
import { needsFuse, Sandbox } from "../e2e/harness.ts";

const PRELUDE = `
import ctypes, errno, fcntl, mmap, os, signal, stat, subprocess, sys, threading, time
A, B = sys.argv[1:]
libc = ctypes.CDLL(None, use_errno=True)
def put(path, data, mode="wb"):
    with open(path, mode) as file: file.write(data)
def get(path):
    with open(path, "rb") as file: return file.read()
def fails(code, call, *args):
    try: call(*args)
    except OSError as error: assert error.errno == code, error
    else: assert False, "it succeeded"
def same(got, wanted): assert got == wanted, f"{got!r:.200} is not {wanted!r:.200}"
`;

/** One cluster for a whole test file. Each test gets an empty directory, which is A on one mount and B on the other. */
export function twoMounts() {
  let box: Sandbox | undefined;
  let tests = 0;
  const views = () => ["a", "b"].map((mount) => box.path(`${mount}/${tests}`));

  beforeEach(async (context) => {
    needsFuse(context);
    if (box === undefined) {
      box = new Sandbox();
      await box.up();
      await Promise.all([box.mount("a"), box.mount("b")]);
    }
    await box.sh(`mkdir a/${++tests}`);
  });
  afterAll(() => box?.close());

  return {
    box: () => box,
    sh: (script: string) => box.sh(script, { env: { A: views()[0], B: views()[1] } }),
    /** Gives the script's complaints, which are "" if all its assertions held. */
    async python(script: string) {
      const indent = /^\n?( *)/.exec(script)[1];
      const program = PRELUDE + script.replaceAll(`\n${indent}`, "\n");
      const { code, stderr } = await box.start("python3", ["-c", program, ...views()]).ended;
      return code === 0 ? stderr : `exit ${code}: ${stderr}`;
    },
  };
}
