/** Random operations, with services dying and commits going astray, against what they should have done. */
import * as fs from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { FAULTS, isFault } from "../../src/core/errors.ts";
import { ROOT_INODE } from "../../src/protocol/meta.ts";
import { AGES_MS, Client, EMPTIED, onRig } from "./rig.ts";

const SEEDS = Array.from({ length: Number(process.env.SEEDS ?? 20) }, (_, i) => i + 1);

/** Returns the way to stop. */
async function makeTrouble(rig) {
  const { world } = rig;
  await rig.start();
  Object.assign(rig.store.faults, { conflictChance: 0.1, unknownChance: 0.1 });
  let troubled = true;
  void (async () => {
    while (troubled) {
      await world.sleep(world.random.between(0, 100));
      await rig.start();
      rig.kill(world.random.pick(rig.services));
    }
  })();
  return () => {
    troubled = false;
  };
}

async function listing(client, inode) {
  return (await client.call("readdir", { inode, after: "", limit: 100, attributes: true })).entries;
}

async function removeAll(client, parent) {
  for (const { name, id, type } of await listing(client, parent)) {
    if (type === "directory") await removeAll(client, id);
    await client.call(type === "directory" ? "rmdir" : "unlink", { parent, name });
  }
}

async function expectNothingLeft(rig, client) {
  await client.mkdir("last");
  await removeAll(client, ROOT_INODE);
  await rig.world.sleep(AGES_MS);
  expect([rig.census(), rig.chains.size]).toEqual([EMPTIED, 0]);
}

/** Each operation on the kernel's file system, and on ours. */
function operations(root, client) {
  const local = (path) => join(root, path);
  const find = (path, followLast = false) => client.call("resolve", { path, followLast });
  const place = async (path) => {
    const { parent, name } = await find(path);
    return { parent, name };
  };
  const named = (method) => async (path) => client.call(method, await place(path));
  const rename = (mode) => async (a, b) => client.call("rename", { from: await place(a), to: await place(b), mode });
  const refuse = (code) => {
    throw Object.assign(new Error(code), { code });
  };
  // Node has no renameat2, so its checks are spelled out, in the kernel's order.
  const real = (path) => join(fs.realpathSync.native(`${dirname(local(path))}/`), path.split("/").at(-1));
  const renameWith = (exchange) => (from, to) => {
    const [a, b] = [real(from), real(to)];
    fs.lstatSync(a);
    if (!exchange) return fs.lstatSync(b, { throwIfNoEntry: false }) ? refuse("EEXIST") : fs.renameSync(a, b);
    fs.lstatSync(b);
    if (a.startsWith(`${b}/`) || b.startsWith(`${a}/`)) refuse("EINVAL");
    if (a === b) return;
    fs.renameSync(a, local("swap"));
    fs.renameSync(b, a);
    fs.renameSync(local("swap"), b);
  };
  return {
    mkdir: [(path) => fs.mkdirSync(local(path)), named("mkdir")],
    create: [(path) => fs.writeFileSync(local(path), "", { flag: "wx" }), named("create")],
    unlink: [(path) => fs.unlinkSync(local(path)), named("unlink")],
    rmdir: [(path) => fs.rmdirSync(local(path)), named("rmdir")],
    symlink: [
      (path, target) => fs.symlinkSync(target, local(path)),
      async (path, target) => client.call("symlink", { ...(await place(path)), target }),
    ],
    link: [
      (a, b) => fs.linkSync(local(a), local(b)),
      async (a, b) => client.call("link", { inode: (await named("lookup")(a)).id, ...(await place(b)) }),
    ],
    stat: [(path) => fs.statSync(local(path)), async (path) => (await find(path, true)).inode ?? refuse("ENOENT")],
    rename: [(a, b) => fs.renameSync(local(a), local(b)), rename("replace")],
    noreplace: [renameWith(false), rename("noreplace")],
    exchange: [renameWith(true), rename("exchange")],
  };
}

async function errno(action) {
  try {
    await action();
    return "ok";
  } catch (error) {
    return isFault(error) ? FAULTS[error.code].errno : (error.code ?? Promise.reject(error));
  }
}

/** `ids` pairs the kernel's inodes with ours, to check that hard links agree. */
async function expectSameTree(client, directory, path, ids = new Map()) {
  const entries = await listing(client, directory.id);
  expect(entries.map(({ name }) => name)).toEqual(fs.readdirSync(path).sort());
  expect(directory.nlink).toBe(2 + entries.filter(({ type }) => type === "directory").length);
  for (const { name, inode } of entries) {
    const stats = fs.lstatSync(join(path, name));
    expect(inode.type).toBe(stats.isDirectory() ? "directory" : stats.isFile() ? "file" : "symlink");
    expect(ids.get(stats.ino) ?? inode.id).toBe(inode.id);
    ids.set(stats.ino, inode.id);
    if (inode.type === "directory") {
      expect(inode.directory.parent).toBe(directory.id);
      await expectSameTree(client, inode, join(path, name), ids);
    } else expect([inode.nlink, inode.length]).toEqual([stats.nlink, stats.size]);
  }
}

test.each(SEEDS)("the namespace behaves as the kernel's does, seed %i", (seed) => {
  const root = fs.mkdtempSync(join(tmpdir(), "catena-model-"));
  onTestFinished(() => fs.rmSync(root, { recursive: true }));
  return onRig(async (rig, client) => {
    const { random } = rig.world;
    const calm = await makeTrouble(rig);
    const table = operations(root, client);
    const names = [...Object.keys(table), "mkdir", "mkdir", "rename"];
    const path = () => Array.from({ length: random.pick([1, 1, 2, 2, 3]) }, () => random.pick([..."abcd"])).join("/");
    for (let step = 0; step < 400; step++) {
      const [name, a, b] = [random.pick(names), path(), path()];
      const [theirs, ours] = table[name];
      expect(await errno(() => ours(a, b)), `${name} ${a} ${b}`).toBe(await errno(() => theirs(a, b)));
      if (step % 50 === 49) await expectSameTree(client, await client.call("getattr", { inode: ROOT_INODE }), root);
    }
    calm();
    await expectNothingLeft(rig, client);
  }, seed);
});

test.each(SEEDS)("a file holds what was synced and zeros elsewhere, seed %i", (seed) =>
  onRig(async (rig, client) => {
    const { random } = rig.world;
    const calm = await makeTrouble(rig);
    let inode = await client.put("file", "");
    let content = "";
    for (let step = 0; step < 60; step++) {
      const writers = [];
      const emptied = random.chance(0.2);
      if (emptied) content = "";
      for (let i = random.below(2); i < 2; i++) writers.push(await new Client(rig).open(inode, emptied));
      for (let i = random.below(4); i > 0; i--) {
        const [writer, offset] = [random.pick(writers), random.below(100)];
        if (random.chance(0.4)) {
          await writer.truncate(offset);
          content = content.slice(0, offset).padEnd(offset, ".");
        } else {
          const text = random.pick([..."abcdefg"]).repeat(1 + random.below(30));
          await writer.sync();
          writer.write(offset, text);
          await writer.sync();
          content = content.slice(0, offset).padEnd(offset, ".") + text + content.slice(offset + text.length);
        }
      }
      for (const writer of writers) {
        await writer.sync();
        const lost = random.chance(0.3);
        if (lost) writer.write(content.length + random.below(20), "LOST".repeat(5));
        await (lost || random.chance(0.5) ? writer.release(lost) : writer.sync({ close: true }));
      }
      if (random.chance(0.15)) {
        await client.call("unlink", { name: "file" });
        content = "";
        inode = await client.put("file", content);
      }
      expect(await client.read(inode)).toBe(content);
    }
    calm();
    await expectNothingLeft(rig, client);
  }, seed),
);
