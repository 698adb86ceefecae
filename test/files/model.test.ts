import * as fs from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { CHUNK, create, readAll, seeds, simulate } from "./rig.ts";

/** Sizes so small that every bound is met within a few operations. */
function tinyOptions(random) {
  return {
    dirtyBytes: random.pick([1, 3 * CHUNK, 1 << 20]),
    spanBytes: random.pick([1000, CHUNK / 2, CHUNK]),
    writeDelayMs: random.pick([0, 2, 50]),
    reportDelayMs: random.pick([5, 5000]),
  };
}

function resized(content, length) {
  return Buffer.concat([content], length);
}

test.for(seeds(8))("a file behaves as one array of bytes, seed %i", (seed) =>
  simulate(seed, async (rig) => {
    const { random } = rig.world;
    let [actor, other] = [await rig.join(tinyOptions(random)), await rig.join(tinyOptions(random))];
    const first = await create(actor, "f");
    const { id } = first.inode;
    let handles = [{ handle: first, append: false }];
    let model = Buffer.alloc(0);
    const size = () => random.below(random.pick([10, 500, 3 * CHUNK]));
    const offset = () => random.pick([model.length, random.below(model.length + 1), random.below(24 * CHUNK)]);
    const open = async () => {
      const [append, truncate] = [random.chance(0.3), random.chance(0.15)];
      const options = { write: true, append, truncate };
      const handle = await (random.chance(0.5) ? actor.client.open(id, options) : create(actor, "f", options));
      if (truncate) model = Buffer.alloc(0);
      handles.push({ handle, append });
    };
    const write = async ({ handle, append }) => {
      const [wanted, data] = [offset(), random.buffer(1 + size())];
      const at = append ? model.length : wanted;
      model = resized(model, Math.max(model.length, at + data.length));
      data.copy(model, at);
      expect(await handle.write(wanted, data)).toBe(at);
      data.fill(0xee);
    };
    const read = async ({ handle }) => {
      const [at, into] = [offset(), Buffer.alloc(size(), 0xcc)];
      const got = into.subarray(0, await handle.read(at, into));
      expect(got.equals(model.subarray(at, at + into.length)), `${into.length} bytes at ${at}`).toBe(true);
    };
    const cutOff = (member) => () => rig.world.network.breakConnections(member.process.machine);
    const operations = [
      ...Array(5).fill(write),
      ...Array(3).fill(read),
      () => Promise.all(Array.from({ length: 5 }, () => write(random.pick(handles)))),
      async ({ handle }) => {
        model = resized(model, offset());
        const client = random.pick([actor.client, other.client]);
        if (client === other.client) await handle.sync();
        expect((await client.truncate(id, model.length)).length).toBe(model.length);
        expect((await actor.client.getattr(id)).length).toBe(model.length);
      },
      async () => expect((await actor.client.lookup(1, "f")).length).toBe(model.length),
      async ({ handle }) => {
        await handle.sync();
        expect((await readAll(other, id)).equals(model)).toBe(true);
      },
      async (chosen) => {
        handles = handles.filter((each) => each !== chosen);
        await chosen.handle.close();
        if (handles.length === 0 && random.chance(0.5)) [actor, other] = [other, actor];
        if (handles.length === 0) await open();
      },
      () => handles.length < 3 && open(),
      () => rig.world.sleep(random.below(60)),
      () => seed % 2 === 0 && rig.world.after(random.between(0, 5), cutOff(actor)),
    ];
    for (let step = 0; step < 300; step++) await random.pick(operations)(random.pick(handles));

    await actor.client.close();
    expect((await readAll(other, id)).equals(model)).toBe(true);
    actor.link.close();
    await rig.world.sleep(100);
    expect((await other.client.getattr(id)).file.writers).toBe(0);
    expect(actor.process.pool.outstanding).toBe(0);
  }),
);

test.for(seeds(4))(
  "a reader that follows a growing, often emptied file sees no byte that was not written, seed %i",
  (seed) =>
    simulate(seed, async (rig) => {
      const { random } = rig.world;
      const [writing, reading] = [await rig.join(tinyOptions(random)), await rig.join()];
      const writer = await create(writing, "log", { append: true });
      const { id } = writer.inode;
      const readers = [await reading.client.open(id), await writing.client.open(id)];
      let done = false;
      let seen = 0;
      const follow = async (handle, { client }) => {
        while (!done) {
          if (random.chance(0.5)) await client.getattr(id);
          const into = Buffer.alloc(40 * CHUNK);
          const length = await handle.read(0, into);
          expect(into.subarray(0, length).indexOf(0)).toBe(-1);
          seen += length;
          await rig.world.sleep(random.below(5));
        }
      };
      const write = async () => {
        for (let step = 0; step < 150; step++) {
          await writer.write(0, Buffer.alloc(1 + random.below(2 * CHUNK), 1 + random.below(255)));
          if (random.chance(0.2)) void writer.sync();
          if (random.chance(0.06)) await writer.truncate(0);
          await rig.world.sleep(random.below(3));
        }
        done = true;
      };
      await Promise.all([write(), follow(readers[0], reading), follow(readers[1], writing)]);
      expect(seen).toBeGreaterThan(0);
    }),
);

test.for(seeds(4))("truncates that race a writer keep later writes, and leave nothing past the end, seed %i", (seed) =>
  simulate(seed, async (rig) => {
    const { random } = rig.world;
    const [writing, cutting] = [await rig.join(tinyOptions(random)), await rig.join()];
    const limit = 24 * CHUNK;
    for (let round = 0; round < 8; round++) {
      const handle = await create(writing, "f");
      const { id } = handle.inode;
      let cut = false;
      const cutSoon = rig.world.sleep(random.between(0, 10)).then(async () => {
        await cutting.client.truncate(id, random.below(limit));
        cut = true;
      });
      while (!cut) {
        await handle.write(random.below(limit - CHUNK), Buffer.alloc(1 + random.below(CHUNK), 1));
        await rig.world.sleep(random.between(0, 1));
      }
      await cutSoon;
      const [at, last] = [random.below(limit - CHUNK), random.buffer(100)];
      await handle.write(at, last);
      await handle.close();

      const content = await readAll(cutting, id);
      expect(content.subarray(at, at + last.length)).toEqual(last);
      await cutting.client.truncate(id, limit);
      expect((await readAll(writing, id)).equals(resized(content, limit))).toBe(true);
    }
  }),
);

test.for(seeds(4))("paths give the results and errnos of the local file system, seed %i", (seed) => {
  const root = fs.mkdtempSync(join(tmpdir(), "catena-model-"));
  onTestFinished(() => fs.rmSync(root, { recursive: true }));
  const local = (path) => `${root}/${path}`;
  const facts = (stats) => (stats.isDirectory() ? "directory" : [stats.isFile(), stats.size, stats.nlink]);
  const operations = {
    stat: [async (c, a) => facts(await c.stat(a)), (a) => facts(fs.statSync(local(a)))],
    lstat: [async (c, a) => facts(await c.lstat(a)), (a) => facts(fs.lstatSync(local(a)))],
    read: [(c, a) => c.readFile(a, "utf8"), (a) => fs.readFileSync(local(a), "utf8")],
    ...Object.fromEntries(
      ["w", "a", "wx", "r+"].map((flag) => [
        `write ${flag}`,
        [(c, a, b) => c.writeFile(a, b, { flag }), (a, b) => fs.writeFileSync(local(a), b, { flag })],
      ]),
    ),
    list: [
      async (c, a) => {
        const names = [];
        for await (const { name } of c.readdir(a)) names.push(name);
        return names;
      },
      (a) => fs.readdirSync(local(a)).sort(),
    ],
    mkdir: [(c, a) => c.mkdir(a), (a) => fs.mkdirSync(local(a))],
    rmdir: [(c, a) => c.rmdir(a), (a) => fs.rmdirSync(local(a))],
    unlink: [(c, a) => c.rm(a), (a) => fs.unlinkSync(local(a))],
    rename: [(c, a, b) => c.rename(a, b), (a, b) => fs.renameSync(local(a), local(b))],
    link: [(c, a, b) => c.link(a, b), (a, b) => fs.linkSync(local(a), local(b))],
    symlink: [(c, a, b) => c.symlink(a, b), (a, b) => fs.symlinkSync(a, local(b))],
    readlink: [(c, a) => c.readlink(a), (a) => fs.readlinkSync(local(a))],
  };
  /** Where both of two paths are wrong, POSIX leaves open which is reported. */
  const failure = (name, errno) => (name === "rename" || name === "link" ? "failed" : errno);

  return simulate(seed, async (rig) => {
    const { random } = rig.world;
    const clusters = [(await rig.join()).cluster, (await rig.join()).cluster];
    const path = () => Array.from({ length: random.pick([1, 1, 2, 2, 3]) }, () => random.pick([..."abcd"])).join("/");
    const kinds = [...Object.keys(operations), "mkdir", "mkdir", "unlink", "rename"];
    for (let step = 0; step < 500; step++) {
      const [name, a, b] = [random.pick(kinds), path(), path()];
      const [ours, theirs] = operations[name];
      const got = await ours(random.pick(clusters), a, b).catch((error) => failure(name, error.errno) ?? error);
      const wanted = await (async () => theirs(a, b))().catch((error) => failure(name, error.code));
      expect(got, `step ${step}: ${name} ${a} ${b}`).toEqual(wanted);
    }
  });
});
