import { expect, test } from "vitest";
import { encode, u32 } from "../../src/core/layout.ts";
import { transact } from "../../src/kv/kv.ts";
import { FORMAT_KEY } from "../../src/meta/records.ts";
import { MAX_DEPTH, MAX_LIST_LENGTH, ROOT_INODE } from "../../src/protocol/meta.ts";
import { AGES_MS, Client, onRig, outcome, TABLE } from "./rig.ts";

const at = (name, parent = ROOT_INODE) => ({ parent, name });

test("names are bytes, listed in order and in pages", () =>
  onRig(async (_, client) => {
    const names = ["\x01", "a", "a\n", "b".repeat(255), "\xc3\x28", "\xff", "\xff\xff"];
    for (const name of names.toReversed()) await client.call("mknod", { name, type: "fifo" });
    await client.call("mknod", { name: "inner", type: "fifo", parent: await client.mkdir("c") });
    const listed = [];
    for (let more = true; more;) {
      const after = listed.at(-1)?.name ?? "";
      const page = await client.call("readdir", { inode: ROOT_INODE, after, limit: 2, attributes: true });
      expect(page.entries).toHaveLength(2);
      listed.push(...page.entries);
      more = page.more;
    }
    expect(listed.map(({ name }) => name)).toEqual([...names, "c"].sort());
    for (const { name, inode } of listed) expect(inode).toEqual(await client.call("lookup", { name }));
  }));

test("bad input is refused and changes nothing", () =>
  onRig(async (rig, client) => {
    const file = await client.put("file", "data");
    const layout = { table: 1, chunkSize: 4096, stripe: 1 };
    const before = rig.store.dump().filter(({ key }) => /^(INOD|DENT)/.test(key));
    for (const [name, fields, code] of [
      ...["", ".", "..", "a/b", "a\0"].map((name) => ["mkdir", { name, parent: 999 }, /Invalid|StaleFile/]),
      ["mkdir", { name: "a/b" }, /Invalid/],
      ["create", { name: "n".repeat(256) }, /NameTooLong/],
      ["create", { name: "x", parent: file }, /NotDirectory/],
      ["create", { name: "x", id: { ...client.newId(), session: "short" } }, /Invalid/],
      ["create", { name: "x", id: { ...client.newId(), issuedAt: 2 ** 50 } }, /Invalid/],
      ["symlink", { name: "x", target: "t".repeat(4096) }, /NameTooLong/],
      ["symlink", { name: "x", target: "" }, /NotFound/],
      ["readlink", { inode: file }, /Invalid/],
      ["getattr", { inode: 999 }, /StaleFile/],
      ["truncate", { inode: file, length: 2 ** 52 }, /FileTooLarge/],
      ["truncate", { inode: ROOT_INODE, length: 0 }, /IsDirectory/],
      ["setattr", { inode: file, mtime: { seconds: Number.NaN, nanos: 0 } }, /Invalid/],
      ["setattr", { inode: file, layout }, /NotDirectory/],
      ["setattr", { inode: ROOT_INODE, layout: { ...layout, chunkSize: 5000 } }, /Invalid/],
      ["setattr", { inode: ROOT_INODE, layout: { ...layout, table: 9 } }, /Invalid/],
      ["setattr", { inode: ROOT_INODE, layout: { ...layout, stripe: 0 } }, /Invalid/],
      ["sync", { handle: 999 }, /SessionExpired/],
      ["release", { handles: Array(MAX_LIST_LENGTH + 1).fill({ handle: 1, abandoned: true }) }, /TooLarge/],
    ]) {
      expect(await outcome(client.call(name, fields)), name).toMatch(code);
    }
    expect(rig.store.dump().filter(({ key }) => /^(INOD|DENT)/.test(key))).toEqual(before);
  }));

test("a path resolves through dots and symbolic links", () =>
  onRig(async (_, client) => {
    const a = await client.mkdir("a");
    const b = await client.mkdir("b", a);
    const file = await client.put("file", "");
    for (const [name, target] of Object.entries({ up: "../..", abs: "/file", loop: "loop", dangling: "../new" })) {
      await client.call("symlink", { parent: b, name, target });
    }
    const resolve = (path, followLast = true) => client.call("resolve", { path, followLast });
    expect(await resolve("/../a/./b/up/file")).toMatchObject({ parent: ROOT_INODE, name: "file", inode: { id: file } });
    expect((await resolve("a/b/abs")).inode.id).toBe(file);
    expect((await resolve("a/b/abs", false)).inode.type).toBe("symlink");
    expect(await resolve("a/b/up/", false)).toMatchObject({ name: "", inode: { id: ROOT_INODE } });
    expect(await resolve("a/b/dangling")).toMatchObject({ parent: a, name: "new", inode: undefined });
    expect(await outcome(resolve("a/b/loop"))).toBe("SymlinkLoop");
    expect(await outcome(resolve("a/b/abs/"))).toBe("NotDirectory");
    expect(await outcome(resolve("a/none/b"))).toBe("NotFound");
  }));

test("open and create refuse a cached path that has changed", () =>
  onRig(async (_, client) => {
    const parent = await client.mkdir("dir");
    const { inode } = await client.create("file", { parent });
    const { via } = await client.call("resolve", { path: "dir/file", followLast: true });
    expect(await outcome(client.call("open", { inode: inode.id, via }))).toBe("ok");
    await client.call("rename", { from: at("dir"), to: at("old"), mode: "replace" });
    await client.mkdir("dir");
    const write = { id: client.newId(), handle: 99, truncate: true, quiet: [] };
    expect(await outcome(client.call("open", { inode: inode.id, via }))).toBe("StaleFile");
    expect(await outcome(client.call("open", { inode: inode.id, via, write }))).toBe("StaleFile");
    expect(await outcome(client.create("new", { parent, via: via.slice(0, 1) }))).toBe("StaleFile");
  }));

test("a directory's mtime follows its entries and can be set", () =>
  onRig(async ({ world }, client) => {
    const parent = await client.mkdir("dir");
    await world.sleep(5000);
    const made = await client.call("mkdir", { parent, name: "a" });
    expect(made.parent).toMatchObject({ mtime: made.inode.mtime, ctime: made.inode.ctime, nlink: 3 });
    const mtime = { seconds: -1, nanos: 999_999_999 };
    await client.call("setattr", { inode: parent, mtime });
    expect(await client.call("getattr", { inode: parent })).toMatchObject({ mtime, nlink: 3 });
    await world.sleep(5000);
    await client.call("rmdir", { parent, name: "a" });
    expect((await client.call("getattr", { inode: parent })).mtime.seconds).toBe(made.inode.mtime.seconds + 5);
  }));

test("files take consecutive chains in turn, and inherit the layout and a setgid group", () =>
  onRig(async (_, client) => {
    const [first, second] = [await client.create("a"), await client.create("b")].map(({ inode }) => inode.file.layout);
    expect(second.first).toBe((first.first + 4) % TABLE.chains.length);
    expect(second.seed).not.toBe(first.seed);
    const top = await client.mkdir("top");
    await client.call("setattr", {
      inode: top,
      mode: 0o2775,
      gid: 7,
      layout: { table: 1, chunkSize: 4096, stripe: 200 },
    });
    const { inode } = await client.create("file", { parent: await client.mkdir("sub", top) });
    expect(inode).toMatchObject({ gid: 7, mode: 0o644, file: { width: 16, layout: { chunkSize: 4096, stripe: 40 } } });
  }));

test("creates in one directory through several services do not conflict or share an id", () =>
  onRig(async (rig, client) => {
    await rig.start();
    for (const [i, service] of rig.services.entries())
      await rig.ask(service, "mkdir", client.request({ name: `${i}` }));
    const ids = await Promise.all(
      Array.from({ length: 200 }, async (_, i) =>
        i % 2 ? new Client(rig).mkdir(`d${i}`) : (await client.create(`f${i}`)).inode.id,
      ),
    );
    expect(new Set(ids).size).toBe(200);
    expect(rig.counted("kv_conflict")).toBe(0);
    expect((await client.call("getattr", { inode: ROOT_INODE })).nlink).toBe(104);
  }));

test("of two racing changes that exclude each other, exactly one wins", () =>
  onRig(async (rig, client) => {
    await rig.start();
    const race = async (...calls) => (await Promise.all(calls.map(outcome))).filter((code) => code === "ok").length;
    for (let i = 0; i < 20; i++) {
      const [a, b, c] = [await client.mkdir(`a${i}`), await client.mkdir(`b${i}`), await client.mkdir(`c${i}`)];
      const [inA, inB] = [await client.mkdir("in", a), await client.mkdir("in", b)];
      const move = (name, parent) => client.call("rename", { from: at(name), to: at("x", parent), mode: "replace" });
      expect(await race(move(`a${i}`, inB), move(`b${i}`, inA))).toBe(1);
      expect(await race(client.call("rmdir", { name: `c${i}` }), client.create("file", { parent: c }))).toBe(1);
      expect(await race(client.create(`f${i}`), client.create(`f${i}`))).toBe(1);
    }
  }));

test("a retry gets the first answer, success or refusal, until it is too old to run at all", () =>
  onRig(async (rig, client) => {
    const [made, refused] = [1, 2].map(() => ({ id: client.newId(), name: "dir" }));
    const first = await client.call("mkdir", made);
    expect(await outcome(client.call("mkdir", refused))).toBe("Exists");
    await client.call("rmdir", { name: "dir" });
    rig.kill(rig.services[0]);
    await rig.start();
    expect(await client.call("mkdir", made)).toEqual(first);
    expect(await outcome(client.call("mkdir", refused))).toBe("Exists");
    await rig.world.sleep(AGES_MS);
    expect(rig.census().DONE).toBeUndefined();
    expect(await outcome(client.call("mkdir", made))).toBe("OutcomeUnknown");
    expect(await outcome(client.call("lookup", { name: "dir" }))).toBe("NotFound");
    expect(await client.mkdir("dir")).toBeGreaterThan(first.inode.id);
  }));

test("a service's clock that leaps ahead and back shuts no one out", () =>
  onRig(async ({ world, services, store }, client) => {
    await client.mkdir("before");
    await world.sleep(3000);
    const commits = store.commits;
    services[0].process.wallOffsetMs = 1e9;
    await world.sleep(3000);
    expect(store.commits).toBe(commits + 1);
    services[0].process.wallOffsetMs = 0;
    expect(await outcome(client.mkdir("after"))).toBe("ok");
  }));

test("directories nest to a limit", () =>
  onRig(async (_, client) => {
    let parent = ROOT_INODE;
    // Built in parts, since each step costs its depth.
    for (let depth = 0; depth < MAX_DEPTH; depth += 64) {
      let bottom = await client.mkdir("part");
      for (let i = 1; i < 64; i++) bottom = await client.mkdir("d", bottom);
      const from = { parent: ROOT_INODE, name: "part" };
      await client.call("rename", { from, to: { parent, name: "d" }, mode: "replace" });
      parent = bottom;
    }
    expect(await outcome(client.mkdir("d", parent))).toBe("NameTooLong");
    expect(await outcome(client.call("create", { parent, name: "f" }))).toBe("ok");
  }));

test("a store of another cluster or a newer format is refused", () =>
  onRig(async (rig) => {
    await expect(rig.start("other")).rejects.toThrow(/belongs to cluster test, not other/);
    const { host } = rig.services[0].process;
    await transact(host, rig.store.connect(host), async (t) => t.set(FORMAT_KEY, encode(u32, 2)));
    await expect(rig.start()).rejects.toThrow(/format 2.*upgrade/);
  }));
