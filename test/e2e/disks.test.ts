import { randomBytes } from "node:crypto";
import * as fs from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { complaints, startPython } from "../fuse/python.ts";
import { needsFuse, needsRoot, type Sandbox, sandbox, until } from "./harness.ts";
import { countAt } from "./sandbox.ts";

const MiB = 2 ** 20;
const NODES = ["storage-1", "storage-2", "storage-3"];
const READ_BACK = "catena cat catena:/source | cmp - source";

async function clusterWith(content: Buffer) {
  const box = sandbox();
  fs.writeFileSync(box.path("source"), content);
  await box.up();
  await box.catena("cp", "source", "catena:/source");
  return box;
}

async function expectWholeAloneOn(box: Sandbox, survivor: string) {
  const others = await Promise.all(NODES.filter((id) => id !== survivor).map((id) => box.node(id)));
  await box.kill(others.map(({ pid }) => pid));
  await box.sh(READ_BACK);
}

test("a full disk gives ENOSPC, even for a delayed write, while reads and deletes go on, and writes resume", async (t) => {
  needsFuse(t);
  const box = sandbox();
  await box.up("--disk", "one:96M", "--disk", "two:96M", "--disk", "three:96M");
  const script = `
    block = os.urandom(1 << 20)
    put(A + "/kept", block)
    def refused(name):
        fd = os.open(f"{A}/{name}", os.O_CREAT | os.O_WRONLY)
        # One request, which the mount takes before it can know that there is no room.
        same(os.write(fd, block[:1 << 19]), 1 << 19)
        try: os.fsync(fd)
        except OSError as error:
            same(error.errno, errno.ENOSPC)
            fails(errno.ENOSPC, os.close, fd)
            return True
        os.close(fd)
    count = next(i for i in range(400) if refused(i))
    assert count > 40, count
    fails(errno.ENOSPC, put, A + "/large", block * 8)

    same(get(B + "/kept"), block)
    same(get(f"{A}/{count}"), get(f"{B}/{count}"))
    for i in range(count):
        same(get(f"{B}/{i}"), block[:1 << 19])
        os.unlink(f"{B}/{i}")
    # The trash gives up this much by itself, and the rest as writers ask.
    deadline = time.monotonic() + 60
    while os.statvfs(A).f_bavail * 4096 < 4 << 20:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    put(A + "/large", block * 32)
    same(get(B + "/large"), block * 32)`;
  const paths = await Promise.all([box.mount("a"), box.mount("b")]);
  expect(await complaints(startPython(box, script, paths, { timeoutMs: 150_000 }))).toBe("");
  await box.healthy();
});

test("an emptied disk is rebuilt, and status shows how far that has come", async (t) => {
  needsRoot(t);
  const box = await clusterWith(randomBytes(96 * MiB));
  const { pid, dir } = await box.node("storage-1");
  await box.kill([pid]);
  // Too small at first, which holds the rebuild part of the way.
  await box.sh(`rm -r ${dir}/* && mount -t tmpfs -o size=96m none ${dir}`);
  await box.up();
  await until("status shows some of the work done, and some left", async () => {
    const targets = (await box.status()).chains.flatMap(({ targets }) => targets);
    const ours = targets.filter(({ node }) => node === "storage-1");
    const isUnderWay = /^Degraded.*storage-1 syncing \(\d+ chunks? checked, .* copied\)/s;
    return ours.some(({ state }) => state === "serving") && isUnderWay.test(await box.catena("status"));
  });
  await box.sh(`${READ_BACK} && mount -o remount,size=1g ${dir}`);
  await box.healthy();
  await expectWholeAloneOn(box, "storage-1");
});

function flipByteOf(dir: string, sought: Buffer) {
  const places = fs
    .readdirSync(dir)
    .filter((name) => name.startsWith("blocks-"))
    .map((name) => ({ path: join(dir, name), at: fs.readFileSync(join(dir, name)).indexOf(sought) }))
    .filter(({ at }) => at >= 0);
  expect(places).toHaveLength(1);
  const fd = fs.openSync(places[0].path, "r+");
  fs.writeSync(fd, Uint8Array.of(sought[0] ^ 1), 0, 1, places[0].at);
  fs.closeSync(fd);
}

test("a flipped byte is answered from another replica, and mended", async (t) => {
  needsFuse(t);
  const content = randomBytes(4 * MiB);
  const box = await clusterWith(content);
  // Each replica has another page of one chunk damaged, since any of them may be the one that is read.
  const nodes = await Promise.all(NODES.map((id) => box.node(id)));
  for (const [page, { dir }] of nodes.entries()) flipByteOf(dir, content.subarray(MiB + 4096 * page).subarray(0, 64));

  await box.mount();
  let mended = -1;
  await until("a read has met the damage, and it is mended", async () => {
    await box.sh("dd if=mnt/source bs=4K skip=256 count=3 iflag=direct status=none | cmp -n 12K -i 0:1M - source");
    const counts = await Promise.all(nodes.map(({ metrics }) => countAt(metrics, "chunk_mended")));
    mended = counts.findIndex((count) => count > 0);
    return mended >= 0;
  });
  await expectWholeAloneOn(box, NODES[mended]);
});
