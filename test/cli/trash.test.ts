import { expect, test } from "vitest";
import { needsFuse, sandbox, until } from "../e2e/harness.ts";
import { manyUsers, TEAM } from "./users.ts";

const { here, root, alice, bob, eve } = manyUsers();
const TREE = "find . -mindepth 1 -printf '%p %y %m %u %i\\n' | sort";
const trashOf = async (user, path = ".") =>
  (await user.json(`catena trash list --json ${path}`)).map((entry) => entry.path.replace(`${here()}/`, ""));

test("what rm -rf deleted comes back for its owner, though a shell sat in it, and is hidden from others", async () => {
  await alice.sh(`mkdir -p run/logs; echo weights > run/best; echo line > run/logs/$'\\xff\\n'; ln -s best run/link`);
  const before = await alice.sh(TREE);
  const script = `
    exec 3< run/logs; rm -rf run; catena trash list --json; catena trash restore run > /dev/null
    touch run/logs/new; rm run/logs/new`;
  const [listed, ...others] = await alice.json(script);
  expect(listed).toMatchObject({ path: `${here()}/run`, type: "directory", bytes: 13, inodes: 5, uid: 1001 });
  expect([others, Date.parse(listed.expires) - Date.parse(listed.deleted)]).toEqual([[], 86_400_000]);
  expect(await alice.sh(`${TREE}; cat run/link run/logs/*`)).toBe(`${before}weights\nline\n`);

  expect([await trashOf(bob), await trashOf(root)]).toEqual([[], ["run/logs/new"]]);
  await bob.refused("catena trash restore run/logs/new", /nothing of yours/);
  expect(await bob.sh("catena trash empty .")).toMatch(/^Removed 0 names/);
  expect(await alice.sh("catena trash")).toMatch(
    /^Deleted +Kept until.*\n.* file +0 B +1 +1001 +\d+ +\/.*logs\/new\n$/,
  );
  expect(await alice.sh("catena trash empty run; catena trash ls")).toMatch(/^Removed 1 name for good.*\n$/);
});

test("a program's threads delete as one", async () => {
  const script = `import os, threading
for call, path in [(os.unlink, "d/a"), (os.unlink, "d/b"), (os.rmdir, "d")]:
    thread = threading.Thread(target=call, args=[path]); thread.start(); thread.join()`;
  await alice.sh(`mkdir d; touch d/a d/b d/earlier; rm d/earlier; python3 -c '${script}'`);
  expect(await alice.sh("catena trash restore d; ls d")).toMatch(
    /^Restored 3 names.*\n.* still has 1 name .*\na\nb\n$/,
  );
});

test("a restore replaces nothing, and can choose a version, a place and a time", async () => {
  await alice.sh("mkdir d; for i in 1 2 3; do echo $i > new; mv new d/$'\\xfe'; done; touch d/a d/b; rm d/a; rm d/b");
  await alice.refused("catena trash restore d/$'\\xfe'", /already exists/);
  await alice.refused("catena trash restore d", /since/);
  await alice.refused("catena trash restore d/a --to /tmp/a", /no Catena mount/);
  const [first] = await alice.json("ln -s d link; catena trash list --json link/$'\\xfe'");
  expect(Buffer.from(first.pathBase64, "base64").toString("latin1")).toBe(`${here()}/d/\xfe`);
  const script = `
    cd d; catena trash restore $'\\xfe' --inode ${first.ino} --to ../one; catena trash restore $'\\xfe' --to two
    catena trash restore . --since 10m`;
  await alice.sh(script);
  expect(await alice.sh("cat one d/two d/$'\\xfe'; ls d/[ab]")).toBe("1\n2\n3\nd/a\nd/b\n");
});

test("the time is set per directory, by its owner", async () => {
  await alice.sh("mkdir -p scratch/below kept; catena trash time scratch 0; catena trash time kept 2h");
  await bob.refused("catena trash time kept 0", /owner or root/);
  await alice.refused("catena trash time kept soon", /such as 0, 2h/);
  await alice.sh("touch scratch/below/f kept/f; rm scratch/below/f kept/f");
  expect(await trashOf(alice)).toEqual(["kept/f"]);
  const shown = await root.json("catena trash time --json $REMOTE/kept; catena trash time --json scratch/below");
  expect(shown).toMatchObject([
    { ms: 7_200_000, inherited: false },
    { ms: 0, inherited: true },
  ]);
  expect(await alice.sh("catena trash time scratch inherit")).toMatch(/\n1d +above +scratch\n$/);
  await alice.sh("catena trash time scratch 1ms; touch scratch/f; rm scratch/f");
  await until("its time is up", async () => (await trashOf(alice, "scratch")).length === 0);
});

test("rm -r has the caller's rights, shows at once and can be undone", async () => {
  await alice.sh(`mkdir -p team/a/b; echo data > team/a/b/f; chgrp -R ${TEAM} team; chmod -R 770 team`);
  await eve.refused("catena rm -r team", /may not remove/);
  await bob.refused("catena rm team", /is a directory/);
  const script = `
    links=$(stat -c %h .); stat team/a/b/f > /dev/null; catena rm -R team
    test ! -e team/a/b/f; test ! -e team; test $(stat -c %h .) = $((links - 1))
    catena trash restore team > /dev/null; test $(stat -c %h .) = $links; cat team/a/b/f`;
  expect(await bob.sh(script)).toBe("data\n");

  await alice.sh("mkdir -m 1777 sticky; mkdir sticky/d; touch $'\\xff'; ln -s sticky link; catena rm -r link $'\\xff'");
  await bob.refused("catena rm -rf sticky/d", /may not remove/);
  expect(await alice.sh("catena rm -rf missing/too; ls; ls sticky")).toBe("sticky\nteam\nd\n");
});

test("rm refuses what is not on a mount", async () => {
  await root.sh('mkdir "$BOX/local"; ln -s "$HERE" "$BOX/local/in"; ln -s "$BOX/local" out');
  for (const path of ["$BOX/local", "$BOX/local/in", "out/in", "$BOX/missing"]) {
    await root.refused(`catena rm -rf ${path}`, /no Catena mount; .* catena:\//);
  }
  await root.refused("catena rm -r $BOX/mnt", /mount point/);
  await root.refused("catena rm -r .", /cannot be removed/);
  expect(await root.sh("ls out/in/")).toBe("out\n");
});

test("the trash gives way on a full disk", async (context) => {
  needsFuse(context);
  const box = sandbox();
  await box.up("--nodes", "1", "--disk", "disk:160M", "--mount", "mnt");
  await box.sh("head -c 50M /dev/urandom > big; for i in 1 2 3 4 5; do cp big mnt/$i; cmp big mnt/$i; rm mnt/$i; done");
  expect(await box.catena("trash", "list", "mnt")).not.toMatch(/mnt\/1$/m);
});
