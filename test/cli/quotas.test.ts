import { expect, test } from "vitest";
import { manyUsers } from "./users.ts";

const { root, alice, bob } = manyUsers();
const MiB = 2 ** 20;
const df = async (path: string) =>
  (await alice.sh(`df -B1 --output=size,used,avail,itotal,iavail ${path} | tail -1`)).trim().split(/ +/).map(Number);

test("a quota on inodes holds, and only root sets or lifts it", async () => {
  await alice.sh("mkdir q");
  await alice.refused("catena quota set q --inodes 3", /only root or the user who made the mount/);
  await root.refused("catena quota set q", /--bytes or --inodes/);
  await root.refused("catena quota set q --bytes lots", /such as 500M/);
  await root.sh("catena quota set q --inodes 3");
  expect((await alice.attempt("mkdir q/d; touch q/d/a q/b; touch q/c")).stderr).toMatch(/q\/c.*quota exceeded/);
  expect(await alice.sh("catena quota q/d")).toMatch(/\n0 B +none +3 +3 +q\n$/);
  await alice.refused("rm q/b; touch q/c; catena trash restore q/b", /limited to 3 inodes/);
  await root.sh("catena quota clear $REMOTE/q");
  expect(await alice.json("touch q/e; catena quota --json q")).toEqual([{ path: "q", quotas: [] }]);
});

test("a quota on bytes stops a writer, and a delete makes room", async () => {
  await root.sh("mkdir -m 777 q; catena quota q --bytes 8M");
  expect((await alice.attempt("head -c 20M /dev/zero > q/f")).stderr).toMatch(/quota exceeded/);
  expect(Number(await alice.sh("stat -c %s q/f"))).toBeLessThanOrEqual(8 * MiB);
  expect((await bob.attempt("truncate -s 9M q/sparse")).stderr).toMatch(/quota exceeded/);
  expect(await alice.sh("rm q/f; head -c 8M /dev/zero > q/f; stat -c %s q/f")).toBe(`${8 * MiB}\n`);
});

test("names do not cross a quota, but mv copies them over", async () => {
  await root.sh("mkdir -m 777 q; catena quota set q --bytes 1M");
  const { stderr } = await alice.attempt(`echo data > f; python3 -c 'import os; os.rename("f", "q/f")'`);
  expect(stderr + (await alice.attempt("ln f q/f")).stderr).toMatch(/cross-device.*cross-device/s);
  expect(await alice.sh("mv f q; ls; cat q/f")).toBe("q\ndata\n");
});

test("df shows the quota that leaves the least, and du counts all below", async () => {
  await root.sh(`
    mkdir -p outer/inner vast; truncate -s 6M outer/f; truncate -s 1M outer/inner/f
    catena quota set outer --bytes 10M --inodes 1k; catena quota set $REMOTE/outer/inner --size 8MiB --files 10
    catena quota set vast --bytes 4P`);
  expect(await df("outer/inner/f")).toEqual([10 * MiB, 7 * MiB, 3 * MiB, 10, 9]);
  const [[size, used, available], [capacity]] = [await df("vast"), await df(".")];
  expect([size, used, available <= capacity]).toEqual([4 * 2 ** 50, 0, true]);
  expect((await root.json("catena quota show --json $REMOTE/outer/inner"))[0].quotas).toMatchObject([
    { directory: expect.stringMatching(/^catena:.*inner$/), limit: { bytes: 8 * MiB, inodes: 10 } },
    { directory: expect.stringMatching(/^catena:.*outer$/), used: { bytes: 7 * MiB, inodes: 3 } },
  ]);
  expect(await alice.sh("catena du -sh outer outer/f")).toBe(
    "Size     Inodes  Path\n7.0 MiB  3       outer\n6.0 MiB  1       outer/f\n",
  );
  await root.sh("chmod 711 outer");
  await alice.refused("catena du outer", /permission denied/);
});

test("a layout is its directory's owner's to set, and what is made later inherits it", async () => {
  await alice.sh("mkdir d; touch d/old; catena layout set d --chunk-size 64K; catena layout d --stripe 2; mkdir d/sub");
  await bob.refused("catena layout d --stripe 1", /owner or root/);
  await alice.refused("catena layout d --chunk-size 5K", /power of two/);
  await alice.refused("catena layout d --table 9", /no chain table 9/);
  await alice.refused("catena layout d/old --stripe 1", /only a directory/);
  expect(
    await alice.json("seq 99999 > d/sub/new; seq 99999 | cmp - d/sub/new; catena layout --json d/old d/sub/new"),
  ).toEqual([
    { path: "d/old", table: 1, chunkSize: MiB, stripe: 16 },
    { path: "d/sub/new", table: 1, chunkSize: 65536, stripe: 2 },
  ]);
});
