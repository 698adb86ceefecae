import type { Running, RunOptions, Sandbox } from "../e2e/sandbox.ts";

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

/** Starts an indented script, in which A and B are the two `paths`. */
export function startPython(box: Sandbox, script: string, paths: string[], options?: RunOptions) {
  const indent = /^\n?( *)/.exec(script)[1];
  return box.start("python3", ["-uc", PRELUDE + script.replaceAll(`\n${indent}`, "\n"), ...paths], options);
}

/** Gives "" if all of a script's assertions held. */
export async function complaints({ ended }: Running) {
  const { code, stderr } = await ended;
  return code === 0 ? stderr : `exit ${code}: ${stderr}`;
}
