/** Calls whose cached paths cannot be confirmed, and which must succeed all the same. */
import { describe, expect, test } from "vitest";
import { twoMounts } from "./two-mounts.ts";

const { python } = twoMounts();

const PLACES = {
  "a directory that another mount has moved": `
    os.makedirs(B + "/top/in"); os.chdir(B + "/top/in"); os.rename(A + "/top", A + "/moved")`,
  "a very deep directory": `
    os.chdir(B)
    for _ in range(260): os.mkdir("d"); os.chdir("d")`,
};

const CALLS = {
  "a rename into a sibling": `
    os.mkdir("a"); os.mkdir("b"); os.chdir("a"); put("f", b""); os.symlink("f", "s")
    os.rename("f", "../b/f")
    os.rename("s", "../b/s")
    same(sorted(os.listdir("../b")), ["f", "s"])`,
  "a socket's bind": `
    import socket
    socket.socket(socket.AF_UNIX).bind("s")`,
  "a chown that drops capabilities": `
    if os.geteuid() == 0:
        os.mknod("f"); os.setxattr("f", "security.capability", bytes([0, 0, 0, 2, 1] + [0] * 15))
        os.chown("f", 1, 1)
        same((os.stat("f").st_uid, os.listxattr("f")), (1, []))`,
  "a symlink that leads up to another": `
    os.makedirs("a/b"); put("f", b"data"); os.symlink("f", "up"); os.symlink("../../up", "a/b/s"); os.chdir("a/b")
    same(get("s"), b"data")`,
  "a create through a symlink that leads up": `
    os.makedirs("a/b"); os.symlink("../../f", "a/b/s"); os.chdir("a/b")
    put("s", b"data")`,
  "a change through O_PATH, of a file without a name": `
    os.mknod("f"); fd = os.open("f", os.O_PATH); os.link("f", "g"); os.unlink("f")
    os.chmod(f"/proc/self/fd/{fd}", 0o640); os.truncate(f"/proc/self/fd/{fd}", 3)
    same(get(f"/proc/self/fd/{fd}"), bytes(3))`,
};

describe.each(Object.entries(PLACES))("in %s", (_, enter) => {
  test.each(Object.entries(CALLS))("%s succeeds", async (_, call) => {
    expect(await python(enter + call)).toBe("");
  });
});

test("many threads link a file that has many names, though each waits long for its turn", async () => {
  const script = `
    os.chdir(A); put("f", b"")
    for i in range(260): os.link("f", f"first{i}")
    barrier = threading.Barrier(1500)
    def link(name): barrier.wait(); os.link("f", name)
    threads = [threading.Thread(target=link, args=[str(i)]) for i in range(barrier.parties)]
    for thread in threads: thread.start()
    for thread in threads: thread.join()
    same(len(os.listdir()), 1761)`;
  expect(await python(script)).toBe("");
}, 60_000);
