/** What the kernel's requests do not say about the threads that make them. */
import { readFile } from "node:fs/promises";
import { constants } from "node:os";

/** Fields of proc_pid_stat(5), counted from the one after the command's name. */
const STAT = { flags: 6, pendingSignals: 28, exitStatus: 49 };
const PF_EXITING = 0x4;
const KILL_BIT = 1 << (constants.signals.SIGKILL - 1);
const EXIT_SIGNAL_MASK = 0x7f;

type Calls = Partial<Record<NodeJS.Architecture, Record<string, number>>>;

export const MAKING_NAMES: Calls = {
  x64: {
    bind: 49,
    mkdir: 83,
    link: 86,
    symlink: 88,
    mknod: 133,
    mkdirat: 258,
    mknodat: 259,
    linkat: 265,
    symlinkat: 266,
  },
  arm64: { mknodat: 33, mkdirat: 34, symlinkat: 36, linkat: 37, bind: 200 },
};
export const RENAMING: Calls = {
  x64: { rename: 82, renameat: 264, renameat2: 316 },
  arm64: { renameat: 38, renameat2: 276 },
};

/** Any fatal signal shows as a pending SIGKILL, and then as the exit status. A stopped thread has such a status too. */
export async function isDying(thread: number): Promise<boolean> {
  const stat = await readAbout(thread, "stat");
  const fields = stat.slice(stat.lastIndexOf(")") + 2).split(" ");
  const killed = Number(fields[STAT.pendingSignals]) & KILL_BIT;
  const exiting = Number(fields[STAT.flags]) & PF_EXITING;
  return killed !== 0 || (exiting !== 0 && (Number(fields[STAT.exitStatus]) & EXIT_SIGNAL_MASK) !== 0);
}

/** False too where this process may not trace the thread. */
export async function isCalling(thread: number, calls: Calls): Promise<boolean> {
  const call = Number.parseInt(await readAbout(thread, "syscall"), 10);
  return Object.values(calls[process.arch] ?? {}).includes(call);
}

/** Off the loop: such a read waits for an exec, which may be waiting for us to flush a file. */
function readAbout(thread: number, name: string): Promise<string> {
  return readFile(`/proc/${thread}/${name}`, "latin1").catch(() => "");
}
