/** Usage, quotas, the removal of trees, the trash and extended attributes. */
import { expect, test } from "vitest";
import { KiB, MiB } from "../../src/core/bytes.ts";
import { ROOT_INODE } from "../../src/protocol/meta.ts";
import { MAX_TRASH_BATCH, ROOT_CALLER } from "../../src/protocol/trees.ts";
import { auditNamespace, isAtRest } from "./audit.ts";
import { AGES_MS, Client, EMPTIED, onRig, outcome } from "./rig.ts";

const KEPT_MS = 60_000;
const ANN = { uid: 1000, groups: [1000] };
const BOB = { uid: 1001, groups: [1001, 50] };

/** Runs `story` with the trash on, and then audits what it left. */
const withTrash = (story, settings = {}) =>
  onRig(
    async (rig, client) => {
      await story(rig, client, helpers(client));
      await rig.world.sleep(4000);
      expect(isAtRest(rig.store.dump())).toBe(true);
      auditNamespace(rig.store.dump());
    },
    1,
    { trashMs: KEPT_MS, ...settings },
  );

function helpers(client) {
  const resolve = (path) => client.call("resolve", { path, followLast: false });
  const place = async (path) => {
    const { parent, name } = await resolve(path);
    return { parent, name };
  };
  const id = async (path) => (await resolve(path)).inode?.id;
  const at = async (method, path, fields = {}) => client.call(method, { ...(await place(path)), ...fields });
  const items = async (caller = ROOT_CALLER, scope = ROOT_INODE) =>
    (await client.call("listTrash", { scope, caller, from: "" })).items;
  return {
    id,
    at,
    items,
    place,
    mkdir: (path, fields) => at("mkdir", path, { mode: 0o755, ...fields }),
    async put(path, text, fields) {
      const { name, parent } = await place(path);
      const writer = await client.create(name, { parent, ...fields });
      writer.write(0, text);
      return (await writer.sync({ close: true })).id;
    },
    set: async (path, fields) =>
      client.call("setattr", {
        inode: (await id(path)) ?? 0,
        mode: undefined,
        uid: undefined,
        gid: undefined,
        ...fields,
      }),
    move: async (a, b) => client.call("rename", { from: await place(a), to: await place(b), mode: "replace" }),
    used: async (path) => Object.values((await client.call("usage", { inode: await id(path), exact: true })).used),
    paths: async (caller, scope) => (await items(caller, scope)).map(({ path }) => path).sort(),
    /** The code of the refusal, or "ok". */
    async restore(path, { caller = ROOT_CALLER, to, scope = ROOT_INODE } = {}) {
      const { key } = (await items()).findLast((item) => item.path === path);
      const wanted = [{ key, to: to && (await place(to)) }];
      return (await client.call("restore", { scope, caller, items: wanted }))[0].refusal?.code ?? "ok";
    },
  };
}

test("usage follows writes, truncates, moves and links, and counts a file once", () =>
  withTrash(async (_, client, { mkdir, put, used, move, at, id }) => {
    for (const path of ["a", "a/b", "c"]) await mkdir(path);
    const file = await put("a/b/f", "0123456789");
    expect([await used("/"), await used("a"), await used("a/b/f")]).toEqual([
      [10, 4],
      [10, 2],
      [10, 1],
    ]);
    await at("link", "c/g", { inode: file });
    await client.call("truncate", { inode: file, length: 4 });
    expect([await used("a"), await used("c")]).toEqual([
      [4, 2],
      [0, 0],
    ]);
    await put("a/b/pending", "xyz");
    await move("a/b", "c/b");
    expect([await used("a"), await used("c")]).toEqual([
      [0, 0],
      [7, 3],
    ]);
    await at("unlink", "c/b/f");
    expect([await used("c/b"), await used("c"), await id("c/g")]).toEqual([[3, 1], [7, 3], file]);
  }));

test("creates in one directory under a quota do not conflict", () =>
  withTrash(async (rig, client, { mkdir, set, id, used }) => {
    await mkdir("q");
    await set("q", { quota: { inodes: 1000 } });
    const parent = await id("q");
    await Promise.all(Array.from({ length: 200 }, (_, i) => client.call("create", { parent, name: `f${i}` })));
    expect([rig.counted("kv_conflict"), await used("q")]).toEqual([0, [0, 200]]);
  }));

test("a quota counts what is already there, holds at every depth at once, and a delete makes room", () =>
  withTrash(async (_, client, { mkdir, put, set, at, restore }) => {
    for (const path of ["q", "q/deep"]) await mkdir(path);
    const file = await put("q/deep/f", "0123456789");
    await set("q", { quota: { inodes: 3, bytes: 20 } });
    await set("q/deep", { quota: { inodes: 100 } });
    await put("q/deep/g", "");
    expect(await outcome(mkdir("q/deep/more"))).toBe("QuotaExceeded");
    expect(await outcome(at("link", "q/deep/h", { inode: file }))).toBe("ok");
    expect(await outcome(client.call("truncate", { inode: file, length: 21 }))).toBe("QuotaExceeded");
    expect(await outcome(client.call("truncate", { inode: file, length: 20 }))).toBe("ok");
    await at("unlink", "q/deep/g");
    await mkdir("q/deep/more");
    expect(await outcome(restore("q/deep/g"))).toBe("QuotaExceeded");
    await set("q", { quota: {} });
    expect(await restore("q/deep/g")).toBe("ok");
  }));

test("a quota stays exact while a tree is removed name by name and restored", () =>
  withTrash(async ({ world }, client, { mkdir, put, set, at, restore, id }) => {
    for (const path of ["q", "q/d"]) await mkdir(path);
    for (const path of ["q/kept", "q/d/f"]) await put(path, "data");
    await set("q", { quota: { bytes: 8 } });
    await world.sleep(2100);
    const used = async () => (await client.call("usage", { inode: await id("q"), exact: false })).quotas[0].used;
    await at("unlink", "q/d/f");
    await at("rmdir", "q/d");
    expect(await used()).toEqual({ bytes: 4, inodes: 1 });
    expect([await restore("q/d"), await restore("q/d/f"), await used()]).toEqual(["ok", "ok", { bytes: 8, inodes: 3 }]);
  }));

test("a writer is allowed a part of what is left, and its length is taken even past the quota", () =>
  withTrash(async (_, client, { mkdir, set, id, used }) => {
    expect((await client.create("free")).inode.allowance).toBeUndefined();
    await mkdir("q");
    await set("q", { quota: { bytes: 800 * MiB } });
    const writer = await client.create("f", { parent: await id("q") });
    expect(writer.inode.allowance).toBe(100 * MiB);
    expect((await writer.sync({ wanted: 300 * MiB })).allowance).toBe(400 * MiB);
    expect((await writer.sync({ wanted: 900 * MiB })).allowance).toBe(800 * MiB);
    await set("q", { quota: { bytes: 5 } });
    writer.write(0, "0123456789");
    expect(await writer.sync({ wanted: 11 })).toMatchObject({ length: 10, allowance: 10 });
    expect(await used("q")).toEqual([10, 1]);
  }));

test("moves and links stay under one quota", () =>
  withTrash(async (_, __, { mkdir, put, set, move, at }) => {
    for (const path of ["q", "q/a", "q/b", "other"]) await mkdir(path);
    const inode = await put("q/a/f", "data");
    await set("q", { quota: { bytes: 4, inodes: 3 } });
    const attempts = [move("q/a/f", "f"), move("other", "q/other"), at("link", "f", { inode })].map(outcome);
    expect(await Promise.all(attempts)).toEqual(["CrossesQuota", "CrossesQuota", "CrossesQuota"]);
    await move("q/a/f", "q/b/f");
    await move("q", "other/q");
  }));

test("a deleted or replaced file is gone at once, comes back whole, and ends when its time is up", () =>
  withTrash(async (rig, client, { put, at, move, paths, restore, id }) => {
    const old = await put("f", "old data");
    await client.call("setXattr", { inode: old, name: "user.a", value: Buffer.from("b"), mode: "any" });
    await put("new", "new data");
    await move("new", "f");
    expect(await outcome(client.call("open", { inode: old }))).toBe("StaleFile");
    await rig.world.sleep(KEPT_MS - 2000);
    expect([await restore("f"), await restore("f", { to: "g" })]).toEqual(["Exists", "ok"]);
    expect([await id("g"), await client.read(old)]).toEqual([old, "old data"]);
    expect(await client.call("listXattrs", { inode: old })).toEqual(["user.a"]);
    for (const name of ["f", "g"]) await at("unlink", name);
    expect(await paths()).toEqual(["f", "g"]);
    await rig.world.sleep(KEPT_MS + 3000);
    expect([await paths(), rig.chains.size]).toEqual([[], 0]);
  }));

test("a delete into the trash is one commit, and touches no chain", () =>
  withTrash(async ({ store, chains, world }, _, { put, at }) => {
    await put("f", "data");
    await world.sleep(3000);
    const before = store.commits;
    await at("unlink", "f");
    expect(store.commits).toBe(before + 1);
    await world.sleep(3000);
    expect(chains.log).toEqual([]);
  }));

test("each directory may keep things for its own time, and a parent outlasts what was in it", () =>
  withTrash(async (rig, _, { mkdir, put, set, at, paths }) => {
    for (const path of ["top", "top/long", "top/long/deep", "top/none"]) await mkdir(path);
    for (const path of ["top/f", "top/long/deep/f", "top/none/f"]) await put(path, "data");
    await set("top/long", { trash: { ms: 3 * KEPT_MS } });
    await set("top/none", { trash: { ms: 0 } });
    await at("removeTree", "top", { caller: ROOT_CALLER });
    await rig.world.sleep(3000);
    const long = ["top/long", "top/long/deep", "top/long/deep/f"];
    expect(await paths()).toEqual(["top", "top/f", ...long]);
    await rig.world.sleep(KEPT_MS);
    expect(await paths()).toEqual(["top", ...long]);
    await rig.world.sleep(2 * KEPT_MS + AGES_MS);
    expect([rig.census(), rig.chains.size]).toEqual([EMPTIED, 0]);
  }));

test("an item is for its owner, its directory's owner and whoever deleted it, within the scope", () =>
  withTrash(async (_, client, { mkdir, put, at, paths, restore, id, items }) => {
    await mkdir("ann", { uid: ANN.uid, mode: 0o777 });
    await mkdir("bob", { uid: BOB.uid, mode: 0o700 });
    await mkdir("shared", { mode: 0o777 });
    for (const path of ["ann/bobs", "bob/bobs", "shared/bobs"]) {
      await put(path, "secret", { uid: BOB.uid });
      await at("unlink", path, { remover: { uid: BOB.uid, process: 1 } });
    }
    expect([await paths(ANN), await paths(BOB, await id("bob"))]).toEqual([["ann/bobs"], ["bobs"]]);
    expect(await restore("shared/bobs", { caller: ANN })).toBe("NotFound");
    expect(await restore("ann/bobs", { caller: ANN, to: "shared/taken" })).toBe("NotPermitted");
    expect(await restore("bob/bobs", { caller: BOB, to: "in-root" })).toBe("ok");
    expect(await restore("shared/bobs", { scope: await id("shared"), to: "outside" })).toBe("AccessDenied");
    const keys = (await items()).map(({ key }) => key);
    const purge = (caller) => client.call("purge", { scope: ROOT_INODE, caller, keys: [...keys, "INOD"] });
    expect([await purge(ANN), await purge(BOB), await paths()]).toEqual([{ purged: 0 }, { purged: 2 }, []]);
  }));

test("the trash gives way, oldest first, to a writer and to a cluster that is short of space", () =>
  withTrash(async (rig, client, { put, at, paths }) => {
    for (const name of ["a", "b", "c", "d"]) {
      await client.call("truncate", { inode: await put(name, "data"), length: 20 * MiB });
      await at("unlink", name);
      await rig.world.sleep(10);
    }
    expect([await client.call("makeRoom"), await paths()]).toEqual([{ freed: true }, ["b", "c", "d"]]);
    rig.space = () => ({ capacity: 100 * MiB, used: 0, available: (4 - rig.chains.size) * 6 * MiB });
    await rig.world.sleep(5000);
    expect([await paths(), rig.chains.size]).toEqual([["c", "d"], 2]);
    const more = [await client.call("makeRoom"), await client.call("makeRoom"), await client.call("makeRoom")];
    expect(more.map(({ freed }) => freed)).toEqual([true, true, false]);
  }));

test("a tree goes in one commit, takes no change from then on, and frees its hard links", () =>
  withTrash(async (rig, client, { mkdir, put, at, id, used, place }) => {
    for (const path of ["top", "top/deep"]) await mkdir(path);
    const parent = await id("top/deep");
    await Promise.all(Array.from({ length: 1000 }, (_, i) => client.call("create", { parent, name: `f${i}` })));
    const inode = await put("top/deep/linked", "data");
    await at("link", "outside", { inode });
    await rig.world.sleep(2500);
    const before = rig.store.commits;
    await at("removeTree", "top", { caller: ROOT_CALLER });
    expect(rig.store.commits).toBe(before + 1);
    const into = { from: await place("outside"), to: { parent, name: "lost" }, mode: "replace" };
    const attempts = [client.call("create", { parent, name: "lost" }), client.call("rename", into)].map(outcome);
    expect(await Promise.all(attempts)).toEqual(["StaleFile", "StaleFile"]);
    await rig.world.sleep(2000);
    expect([(await client.call("getattr", { inode })).nlink, await used("/")]).toEqual([1, [4, 1]]);
  }));

test("a tree with something that the caller may not remove is refused, or that part is put back", () =>
  withTrash(async (rig, client, { mkdir, put, at, id, used, set }) => {
    const anns = { uid: ANN.uid };
    for (const path of ["top", "top/many", "top/z"]) await mkdir(path, anns);
    await mkdir("top/z/bobs", { uid: BOB.uid, gid: 50, mode: 0o1775 });
    await put("top/z/bobs/f", "data", { uid: BOB.uid });
    const remove = (caller) => outcome(at("removeTree", "top", { caller }));
    expect([await remove(BOB), await remove(ANN)]).toEqual(["AccessDenied", "AccessDenied"]);
    // The group may write there, but the directory is sticky.
    expect(await remove({ ...ANN, groups: [50] })).toBe("AccessDenied");

    const parent = await id("top/many");
    await Promise.all(Array.from({ length: 1100 }, (_, i) => client.call("create", { parent, name: `f${i}` })));
    expect(await remove(ANN)).toBe("ok");
    await mkdir("top");
    await rig.world.sleep(2000);
    expect(await client.read(await id("top.not-removed-1/z/bobs/f"))).toBe("data");
    expect(await used("top.not-removed-1")).toEqual([4, 3]);
    await set("top.not-removed-1/z/bobs", { mode: 0o775 });
    await at("removeTree", "top.not-removed-1", { caller: { ...ANN, groups: [50] } });
  }));

test("extended attributes obey their modes and limits", () =>
  withTrash(async (_, client, { put }) => {
    const inode = await put("f", "");
    const set = (name, length, mode = "any") =>
      outcome(client.call("setXattr", { inode, name, value: length >= 0 ? Buffer.alloc(length, 7) : undefined, mode }));
    expect([await set("a", 1, "replace"), await set("a", -1)]).toEqual(["NoAttribute", "NoAttribute"]);
    expect([await set("a", 0, "create"), await set("a", 1, "create")]).toEqual(["ok", "Exists"]);
    expect(await client.call("getXattr", { inode, name: "a" })).toHaveLength(0);
    expect([await set("", 1), await set("n".repeat(256), 1)]).toEqual(["OutOfRange", "OutOfRange"]);
    expect(await set("a", 64 * KiB + 1)).toBe("TooLarge");
    for (let i = 0; i < 15; i++) expect(await set(`big${i}`, 64 * KiB)).toBe("ok");
    expect(await set("a", 64 * KiB)).toBe("NoSpace");
    for (const name of await client.call("listXattrs", { inode })) await set(name, -1);
    expect((await client.call("getattr", { inode })).xattrBytes).toBe(0);
    for (let i = 0; i < 256; i++) expect(await set(String(i).padEnd(255, "n"), 0)).toBe("ok");
    expect(await set("a", 0)).toBe("NoSpace");
  }));

test("sparse files that add up to more than any counter holds leave usage exact", () =>
  withTrash(
    async (_, client, { mkdir, put, at, id, used }) => {
      await mkdir("d");
      const parent = await id("d");
      await put("small", "odd");
      const grow = async (_, i) => {
        const { inode } = await client.call("create", { parent, name: `f${i}` });
        await client.call("truncate", { inode: inode.id, length: 2 ** 52 + i });
      };
      await Promise.all(Array.from({ length: 2100 }, grow));
      expect(await used("/")).toEqual([Number.MAX_SAFE_INTEGER, 2102]);
      await at("removeTree", "d", { caller: ROOT_CALLER });
      expect(await used("/")).toEqual([3, 1]);
    },
    { layout: { table: 1, chunkSize: 4 * MiB, stripe: 1 } },
  ));

test("a delete does not open what a closed directory hid", () =>
  withTrash(async (rig, client, { mkdir, put, at, paths, restore, items }) => {
    await mkdir("vault", { mode: 0o700 });
    await mkdir("vault/bobs", { uid: BOB.uid });
    await put("vault/bobs/roots", "secret");
    await at("removeTree", "vault", { caller: ROOT_CALLER });
    await rig.world.sleep(2000);
    expect(await restore("vault/bobs", { caller: BOB, to: "taken" })).toBe("NotFound");
    const keys = (await items()).map(({ key }) => key);
    expect(await client.call("purge", { scope: ROOT_INODE, caller: BOB, keys })).toEqual({ purged: 0 });
    expect(await paths(BOB)).toEqual([]);
  }));

test("the refusal of a tree names nothing that the caller may not list, and fits at any depth", () =>
  withTrash(async (_, client, { mkdir, put, at, id }) => {
    await mkdir("top", { uid: ANN.uid });
    await mkdir("top/bobs", { uid: BOB.uid, mode: 0o700 });
    await put("top/bobs/secret", "");
    await expect(at("removeTree", "top", { caller: ANN })).rejects.toThrow('"top/bobs";');

    await mkdir("deep", { uid: ANN.uid });
    let parent = await id("deep");
    for (let depth = 1; depth <= 80; depth++) {
      const uid = depth < 79 ? ANN.uid : BOB.uid;
      parent = (await client.call("mkdir", { parent, name: "\x01".repeat(255), mode: 0o755, uid })).inode.id;
    }
    expect(await outcome(at("removeTree", "deep", { caller: ANN }))).toBe("AccessDenied");
  }));

test("a full batch of refusals fits in a stored result", () =>
  withTrash(async (_, client, { items }) => {
    for (let i = 0; i < MAX_TRASH_BATCH; i++) {
      const name = String(i).padEnd(255, "\xff");
      for (const method of ["create", "unlink", "create"]) await client.call(method, { name });
    }
    const outcomes = await client.call("restore", { scope: ROOT_INODE, caller: ROOT_CALLER, items: await items() });
    expect(outcomes.map(({ refusal }) => refusal.code)).toEqual(Array(MAX_TRASH_BATCH).fill("Exists"));
  }));

test("the trash gives way although small items reach their time in every round", () =>
  withTrash(async (rig, client, { mkdir, put, at, set, paths }) => {
    await client.call("truncate", { inode: await put("big", "data"), length: 20 * MiB });
    await at("unlink", "big");
    await mkdir("brief");
    await set("brief", { trash: { ms: 100 } });
    for (let i = 0; i < 40; i++) {
      if (i === 10) rig.space = () => ({ capacity: 100 * MiB, used: 0, available: 0 });
      await put("brief/f", "data");
      await at("unlink", "brief/f");
      await rig.world.sleep(250);
    }
    expect(await paths()).not.toContain("big");
  }));

test("a file that waits for a dead chain does not keep the trash from giving way to a writer", () =>
  withTrash(async ({ chains }, client, { put, at, set, paths }) => {
    await put("stuck", "data");
    chains.down.add(chains.chains.keys().next().value);
    await put("kept", "data");
    await at("unlink", "kept");
    await set("/", { trash: { ms: 0 } });
    await at("unlink", "stuck");
    const makeRoom = () => client.rig.ask(client.rig.services[0], "makeRoom", undefined);
    expect([await makeRoom(), await paths(), chains.size]).toEqual([{ freed: true }, [], 1]);
    expect(await makeRoom()).toEqual({ freed: false });
  }));

test("a part that is put back does not stop the removal of the directory above it", () =>
  withTrash(async (rig, client, { mkdir, put, at, id, move, used }) => {
    // Made first, so that its turn comes before its parent is through.
    await mkdir("bobs", { uid: BOB.uid });
    await put("bobs/f", "data");
    await mkdir("top", { uid: ANN.uid });
    await move("bobs", "top/bobs");
    const parent = await id("top");
    await Promise.all(Array.from({ length: 1100 }, (_, i) => client.call("create", { parent, name: `f${i}` })));
    await at("removeTree", "top", { caller: ANN });
    await rig.world.sleep(2000);
    expect(await used("top")).toEqual([4, 2]);
  }));

test("a file that is deleted while open gets no more than the room that is left", () =>
  withTrash(async (_, client, { mkdir, put, set, id, at }) => {
    await mkdir("q");
    await put("q/other", "data");
    await set("q", { quota: { bytes: 14 } });
    const writer = await client.create("f", { parent: await id("q") });
    await at("unlink", "q/f");
    writer.write(0, "0123456789");
    await writer.sync();
    expect((await writer.sync({ wanted: 20 })).allowance).toBe(10);
  }));

const SEEDS = Array.from({ length: Number(process.env.SEEDS ?? 12) }, (_, i) => i + 1);

test.each(SEEDS)("clients that race, while services die, leave every count right, seed %i", (seed) =>
  onRig(
    async (rig, judge) => {
      const { world } = rig;
      const { random } = world;
      await rig.start();
      Object.assign(rig.store.faults, { conflictChance: 0.05, unknownChance: 0.05, maxDelayMs: 20 });
      const path = () => Array.from({ length: random.pick([1, 2, 2, 3, 3]) }, () => random.pick([..."ab"])).join("/");
      const work = async (client) => {
        const { mkdir, at, id, move, set, items, place } = helpers(client);
        const owner = () => ({ uid: random.pick([ANN.uid, ANN.uid, BOB.uid]) });
        const inode = async () => (await id(path())) ?? ROOT_INODE;
        const some = async () => (await items()).filter(() => random.chance(0.3)).slice(0, 20);
        const sight = { scope: ROOT_INODE, caller: ROOT_CALLER };
        const steps = [
          ...Array(6).fill(() => mkdir(path(), owner())),
          ...Array(2).fill(() => at("create", path(), owner())),
          ...Array(2).fill(() => move(path(), path())),
          async () => client.call("rename", { from: await place(path()), to: await place(path()), mode: "exchange" }),
          async () => at("link", path(), { inode: await inode() }),
          async () => client.call("truncate", { inode: await inode(), length: random.below(1000) }),
          async () => client.call("setXattr", { inode: await inode(), name: "a", value: Buffer.alloc(1), mode: "any" }),
          () => at("unlink", path()),
          () => at("rmdir", path()),
          () => at("removeTree", path(), { caller: random.pick([ROOT_CALLER, ANN]) }),
          () => set("a/b", { trash: { ms: random.pick([0, 9000, undefined]) } }),
          () => set("a", { quota: { inodes: random.pick([4, undefined, undefined]) } }),
          async () => client.call("restore", { ...sight, items: await some() }),
          async () => client.call("purge", { ...sight, keys: (await some()).map(({ key }) => key) }),
          () => client.call("usage", { inode: ROOT_INODE, exact: true }),
        ];
        for (let step = 0; step < 300; step++) {
          await outcome(random.pick(steps)());
          if (random.chance(0.98)) continue;
          await rig.start();
          rig.kill(random.pick(rig.services));
        }
      };
      for (let round = 0; round < 3; round++) {
        await Promise.all([1, 2, 3].map(() => work(new Client(rig))));
        while (!isAtRest(rig.store.dump())) await world.sleep(100);
        auditNamespace(rig.store.dump());
      }
      await judge.call("setattr", { inode: ROOT_INODE, trash: { ms: 0 } });
      await judge.call("setXattr", { inode: ROOT_INODE, name: "a", mode: "any" }).catch(() => {});
      const { entries } = await judge.call("readdir", { inode: ROOT_INODE, after: "", limit: 99, attributes: false });
      for (const { name, type } of entries) {
        await judge.call(type === "directory" ? "removeTree" : "unlink", { name, caller: ROOT_CALLER });
      }
      await world.sleep(AGES_MS);
      expect(rig.census()).toEqual(EMPTIED);
    },
    seed,
    { trashMs: 3000 },
  ),
);
