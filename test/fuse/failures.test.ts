import { spawnSync } from "node:child_process";
import { mkdirSync, symlinkSync, writeFileSync } from "node:fs";
import { expect, test } from "vitest";
import { checkMountPoint, listMounts, unmountPath } from "../../src/fuse/mount-point.ts";
import { COMMAND, needs, needsFuse, needsRoot, sandbox, until } from "../e2e/harness.ts";

async function mounted(context) {
  needsFuse(context);
  const box = sandbox();
  await box.up();
  const path = await box.mount("the mount");
  const { nodes } = await box.status();
  const pidsOf = (...roles) => nodes.filter(({ role }) => roles.includes(role)).map(({ pid }) => pid);
  return { box, path, pidsOf, isListed: () => listMounts().some((mount) => mount.path === path) };
}

test("a mount point must be a directory", async () => {
  const box = sandbox();
  writeFileSync(box.path("file"), "");
  mkdirSync(box.path("directory"));
  symlinkSync("directory", box.path("link"));
  await expect(checkMountPoint(box.path("missing"))).rejects.toMatchObject({ code: "NotFound" });
  await expect(checkMountPoint(box.path("file"))).rejects.toMatchObject({ code: "NotDirectory" });
  await expect(checkMountPoint("/proc")).rejects.toMatchObject({ code: "InUse" });
  await expect(unmountPath(box.path("directory"))).rejects.toMatchObject({ code: "NotFound" });
  expect(await checkMountPoint(box.path("link"))).toBe(box.path("directory"));
});

test("a live mount is left alone while in use, and a dead one is cleared away", async (context) => {
  const { box, path, pidsOf, isListed } = await mounted(context);
  const user = box.start("bash", ["-c", `cd "${path}"; echo data > f; echo in; exec sleep 60`]);
  await until("a program is inside", () => user.output.stdout);
  await expect(checkMountPoint(path)).rejects.toThrow(/already mounted/);
  await expect(unmountPath(path)).rejects.toThrow(/in use/);
  expect(isListed()).toBe(true);

  await box.kill(pidsOf("mount"));
  expect(await checkMountPoint(path)).toBe(path);
  expect(isListed()).toBe(false);
  await box.mount("the mount");
  expect(await box.sh(`cat "${path}/f"`)).toBe("data\n");
});

test("a mount whose process is stuck can be checked and unmounted", async (context) => {
  const { box, path, pidsOf, isListed } = await mounted(context);
  symlinkSync(path, box.path("link"));
  process.kill(pidsOf("mount")[0], "SIGSTOP");
  await expect(checkMountPoint(path)).rejects.toThrow(/already mounted/);
  await until("it is unmounted", () => unmountPath(box.path("link")).catch(() => false));
  expect(isListed()).toBe(false);
});

test("programs that wait on a dead cluster can be killed or interrupted, but are never misled", async (context) => {
  const { box, path, pidsOf } = await mounted(context);
  // Each has its own directory: a program that waits in the kernel, for a lock that another holds, is out of our reach.
  const waits = {
    lookup: "os.stat('missing')",
    read: "os.read(cached, 4096)",
    direct: "os.readv(direct, [mmap.mmap(-1, 4096)])",
    exit: "os.write(written, b'data'); time.sleep(60)",
    interrupted: "signal.alarm(1); print(libc.access(b'absent', 0), ctypes.get_errno() == errno.EINTR)",
    change: "signal.alarm(1); print(libc.fchmod(cached, 0o600))",
  };
  const programs = {};
  for (const [name, wait] of Object.entries(waits)) {
    const script = `
import ctypes, errno, mmap, os, signal, time
libc = ctypes.CDLL(None, use_errno=True)
os.chdir("${path}")
os.mkdir("${name}"); os.chdir("${name}")
with open("f", "wb") as file: file.write(bytes(500_000))
cached, direct = os.open("f", os.O_RDONLY), os.open("f", os.O_RDONLY | os.O_DIRECT)
os.posix_fadvise(cached, 0, 0, os.POSIX_FADV_DONTNEED)
if "${name}" == "exit": written = os.open("g", os.O_CREAT | os.O_WRONLY)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1]); print("ready"); signal.sigwait([signal.SIGUSR1])
signal.signal(signal.SIGALRM, lambda *_: None); print("waiting")
${wait}`;
    programs[name] = box.start("python3", ["-uc", script], { timeoutMs: 40_000 });
  }
  const { interrupted, change, ...killed } = programs;
  const allSay = (word) =>
    until(`all are ${word}`, () => Object.values(programs).every(({ output }) => output.stdout.includes(word)));
  await allSay("ready");
  const services = pidsOf("manager", "meta", "storage");
  for (const pid of services) process.kill(pid, "SIGSTOP");
  for (const { child } of Object.values(programs)) child.kill("SIGUSR1");
  await allSay("waiting");

  expect((await interrupted.ended).stdout).toMatch(/-1 True\n$/);
  for (const { child } of Object.values(killed)) child.kill("SIGTERM");
  for (const { ended } of Object.values(killed)) expect(await ended).toMatchObject({ code: null, stderr: "" });

  expect(change.child.exitCode).toBeNull();
  for (const pid of services) process.kill(pid, "SIGCONT");
  expect((await change.ended).stdout).toMatch(/\n0\n$/);
});

test("an open file can be read to its end and overwritten while the metadata service is down", async (context) => {
  const { box, path, pidsOf } = await mounted(context);
  const script = `
import os, signal, time
with open("${path}/f", "w") as file: file.write("old data")
fd = os.open("${path}/f", os.O_RDWR)
os.kill(${pidsOf("meta")[0]}, signal.SIGSTOP)
time.sleep(1.1)
os.pwrite(fd, b"new", 0); os.fsync(fd); os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
print(os.read(fd, 4096), os.read(fd, 4096))
os.kill(${pidsOf("meta")[0]}, signal.SIGCONT)`;
  const outcome = await box.start("python3", ["-c", script], { timeoutMs: 30_000 }).ended;
  expect(outcome).toEqual({ code: 0, stdout: "b'new data' b''\n", stderr: "" });
});

test("an ordinary user mounts and unmounts through fusermount3", async (context) => {
  needsFuse(context);
  needsRoot(context);
  const asUser = ["--reuid=65534", "--regid=65534", "--clear-groups"];
  const runs = (...command) => spawnSync("setpriv", [...asUser, ...command]).status === 0;
  needs(context, "fusermount3", runs("fusermount3", "-V"));
  needs(context, "Node and a checkout that other users may read", runs(process.execPath, COMMAND, "--help"));
  const box = sandbox();
  const session = `
    mkdir "m,nt"; catena up --detach --mount "m,nt" > /dev/null
    echo data > m,nt/f; stat -c %u m,nt/f; findmnt -no FSTYPE "$PWD/m,nt"
    (cd m,nt; ! catena umount "$PWD" 2>&1 | grep -o "in use")
    catena umount m,nt; ls m,nt; catena down > /dev/null`;
  // A machine without udev keeps /dev/fuse for root. The test's own mount namespace gets the usual one.
  const script = `
    mkdir dev; mount -t tmpfs none dev; mknod -m 666 dev/fuse c 10 229; mount --bind dev/fuse /dev/fuse
    chown 65534 .; setpriv ${asUser.join(" ")} bash -euo pipefail -c "$SESSION"`;
  const output = await box.sh('unshare -m bash -ec "$SCRIPT"', { env: { SCRIPT: script, SESSION: session } });
  expect(output).toBe("65534\nfuse.catena\nin use\n");
});
