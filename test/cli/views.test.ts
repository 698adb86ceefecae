import { expect, test } from "vitest";
import { needsProgram } from "../e2e/harness.ts";
import { manyUsers } from "./users.ts";

const { box, root, alice } = manyUsers();
const CHANGES = [
  "rm -r d",
  "trash restore gone",
  "trash empty .",
  "trash time d 0",
  "quota d --bytes 1G",
  "layout d --stripe 1",
];

async function expectOnlyQueries(view: string) {
  for (const change of CHANGES) await root.refused(`cd ${view}; catena ${change}`, /read-only/);
  expect((await root.attempt(`touch ${view}/new`)).stderr).toMatch(/Read-only/);
  expect(
    await root.json(`cd ${view}; catena du --json; catena trash list --json; catena layout --json d`),
  ).toMatchObject([{ inodes: 1 }, { path: `${view}/gone` }, { stripe: 16 }]);
}

test("a read-only mount of one directory shows that alone, and changes nothing", async () => {
  await root.sh(`
    mkdir -p sub/d $BOX/view; touch sub/gone beside; rm sub/gone beside; catena quota sub --bytes 1G
    catena mount $REMOTE/sub $BOX/view --read-only --detach`);
  const view = box.path("view");
  await expectOnlyQueries(view);
  const dots = `import ctypes, os
buffer = ctypes.create_string_buffer(4096); ctypes.CDLL(None).getdents64(os.open("${view}", 0), buffer, 4096)
print(buffer[:8] == buffer[24:32] == os.stat("sub").st_ino.to_bytes(8, "little"))`;
  expect(await root.sh(`python3 -c '${dots}'; ls ${view}; df -h --output=size ${view} | tail -1`)).toBe(
    "True\nd\n 1.0G\n",
  );
  expect((await box.status()).nodes).toContainEqual(expect.objectContaining({ role: "mount", dir: view }));
  await root.sh(`catena umount ${view}`);
  await root.refused(`catena mount $REMOTE/nothing ${view} --detach`, /nothing.*no such/);
  await root.refused(`touch f; catena mount --subdir $REMOTE/f ${view}`, /not a directory/);
  await root.refused(`catena mount sub ${view}`, /catena:\/sub/);
});

test("a bind mount bounds the verbs, and one that is read-only protects what it shows", async () => {
  const view = box.path("bound");
  await alice.sh("mkdir -p sub/d; touch sub/gone beside; rm sub/gone beside");
  await root.sh(`mkdir ${view}; mount --bind sub ${view}`);
  expect(await alice.json(`catena trash list --json ${view}`)).toMatchObject([{ path: `${view}/gone` }]);
  await alice.refused(`catena trash restore ${view}/missing/../../beside`, /"\.\."/);
  await root.sh(`mount -o remount,ro,bind ${view}`);
  await expectOnlyQueries(view);
  await root.sh(`catena umount ${view}; mount --bind -o ro sub/d sub/d`);
  for (const change of ["rm -r sub", "rm -r sub/d", "trash empty ."]) {
    await alice.refused(`catena ${change}`, /something is mounted/);
  }
  await alice.sh("catena trash restore sub/gone");
  await root.sh("umount sub/d");
});

test("root without its capabilities gets no more than the kernel would give it", async () => {
  await alice.sh("mkdir -p own/d");
  await root.refused("setpriv --bounding-set=-dac_override,-fowner catena rm -r own/d", /CAP_DAC_OVERRIDE/);
});

test("an ordinary user has every verb on their own mounts, and down ends them all", async (context) => {
  needsProgram(context, "fusermount3");
  const session = `
    export XDG_DATA_HOME=$PWD/data XDG_STATE_HOME=$PWD/state; mkdir sub; catena up --nodes 1 --detach --mount mnt > log
    mkdir -p mnt/d/e; echo data > mnt/d/e/f; catena mount --subdir d --ro sub --detach
    { catena quota mnt/d --inodes 9; catena layout mnt/d --stripe 1; catena rm -r mnt/d/e; } > log
    catena trash restore sub/e 2>&1 | grep -o read-only || true; catena trash restore mnt/d/e > log
    cat sub/e/f; df --output=itotal sub | tail -1 | tr -d ' '; catena down > log; ls mnt sub`;
  // A machine without udev keeps /dev/fuse for root. The test's own mount namespace gets the usual one.
  const script = `
    mkdir dev home; mount -t tmpfs none dev; mknod -m 666 dev/fuse c 10 229; mount --bind dev/fuse /dev/fuse
    chown 65534 home; cd home; setpriv --reuid=65534 --regid=65534 --clear-groups bash -euo pipefail -c "$SESSION"`;
  const output = await box.sh('unshare -m bash -ec "$SCRIPT"', { env: { SCRIPT: script, SESSION: session } });
  expect(output).toBe("read-only\ndata\n9\nmnt:\n\nsub:\n");
});
