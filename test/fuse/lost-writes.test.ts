import { expect, test } from "vitest";
import { DEFAULT_PATIENCE_MS } from "../../src/core/retry.ts";
import { COMMAND, expectRefusal, needsFuse, sandbox, until, untilPrinted } from "../e2e/harness.ts";
import { complaints, startPython } from "./python.ts";

const PATIENCE_S = DEFAULT_PATIENCE_MS / 1000;
const SLOW = { timeoutMs: 3 * DEFAULT_PATIENCE_MS };

test("with no replica left, programs get EIO after the stated time, and lost writes are never hidden", {
  timeout: 5 * DEFAULT_PATIENCE_MS,
}, async (t) => {
  needsFuse(t);
  const box = sandbox();
  await box.up();
  await box.sh("mkdir b");
  const foreground = box.start(process.execPath, [COMMAND, "mount", "b"], SLOW);
  const paths = [await box.mount("a"), box.path("b")];
  await untilPrinted(foreground, "Ctrl-C");
  const storage = (await box.status()).nodes.filter(({ role }) => role === "storage").map(({ pid }) => pid);

  const script = `
    from concurrent.futures import ThreadPoolExecutor
    OLD = b"old." * 50000
    for name in ["read", "synced", "closed", "killed"]: put(f"{A}/{name}", OLD)
    cached, direct = os.open(A + "/read", os.O_RDONLY), os.open(A + "/read", os.O_RDONLY | os.O_DIRECT)
    os.posix_fadvise(cached, 0, 0, os.POSIX_FADV_DONTNEED)
    synced, closed = os.open(A + "/synced", os.O_WRONLY), os.open(A + "/closed", os.O_WRONLY)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1]); print("ready"); signal.sigwait([signal.SIGUSR1])

    def timed(call, *args):
        began = time.monotonic()
        fails(errno.EIO, call, *args)
        return time.monotonic() - began
    die = "import os, sys; os.write(os.open(sys.argv[1], os.O_WRONLY), b'lost'); os.kill(os.getpid(), 9)"
    for mount in [A, B]: same(subprocess.run([sys.executable, "-c", die, mount + "/killed"]).returncode, -9)
    for fd in [synced, closed]: same(os.write(fd, b"lost" * 2048), 8192)
    calls = [(os.read, cached, 4096), (os.readv, direct, [mmap.mmap(-1, 4096)]), (os.fsync, synced), (os.close, closed)]
    with ThreadPoolExecutor(len(calls)) as pool: waits = list(pool.map(lambda call: timed(*call), calls))
    assert all(${PATIENCE_S / 2} < wait < ${2 * PATIENCE_S - 1} for wait in waits), waits
    fails(errno.EIO, os.fsync, synced)
    fails(errno.EIO, os.close, synced)
    print("failed"); signal.sigwait([signal.SIGUSR1])

    for name in ["read", "synced", "closed"]: same(get(f"{A}/{name}"), OLD)
    same(os.read(cached, 4), b"old.")
    put(A + "/closed", b"new"); same(get(B + "/closed"), b"new")`;
  const program = startPython(box, script, paths, SLOW);
  await untilPrinted(program, "ready");
  await box.kill(storage);
  program.child.kill("SIGUSR1");
  await untilPrinted(program, "failed", SLOW.timeoutMs);
  await until("the killed program's write is given up", () => foreground.output.stderr.includes("a write was lost"));
  await box.up();
  program.child.kill("SIGUSR1");
  expect(await complaints(program)).toBe("");

  expectRefusal(await box.attempt(["umount", paths[0]]), /no program was told/);
  foreground.child.kill("SIGINT");
  expect(await foreground.ended).toMatchObject({ code: 1, stderr: expect.stringMatching(/no program was told/) });
});
