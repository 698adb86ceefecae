import { describe, expect, test } from "vitest";
import { Fault } from "../../src/core/errors.ts";
import { ROOT_INODE } from "../../src/protocol/meta.ts";
import { CHUNK, create, readAll, simulate } from "./rig.ts";

const filled = (length, byte = 7) => Buffer.alloc(length, byte);
const scenario = (name, script) => test(name, () => simulate(1, script));

describe("round trips", () => {
  scenario("a small file takes a create, one update and one commit", async (rig) => {
    const member = await rig.join();
    await member.cluster.writeFile("/first", "x");
    member.takeCalls();
    const file = await member.cluster.open("/second", "w");
    for (let i = 0; i < 100; i++) await file.write("ten bytes ");
    await file.close();
    await rig.world.sleep(1000);
    expect(member.takeCalls()).toEqual(["create", "update", "sync"]);
    expect(await member.cluster.readFile("/second", "utf8")).toBe("ten bytes ".repeat(100));
  });

  scenario("an overwrite and its fsync take one update, and a read one read", async (rig) => {
    const member = await rig.join();
    const handle = await create(member, "f");
    await handle.write(0, filled(2 * CHUNK));
    await handle.sync();
    member.takeCalls();
    await handle.write(100, filled(100, 9));
    await handle.sync();
    await handle.read(0, filled(CHUNK));
    expect(member.takeCalls()).toEqual(["update", "read"]);
  });
});

describe("write-behind", () => {
  scenario("writes wait at the bound on dirty bytes, and go on when the chains do", async (rig) => {
    const member = await rig.join({ dirtyBytes: 4 * CHUNK });
    const handle = await create(member, "f");
    const letGo = member.hold("update");
    let chunks = 0;
    const writing = (async () => {
      for (; chunks < 12; chunks++) await handle.write(chunks * CHUNK, filled(CHUNK));
    })();
    await rig.world.sleep(500);
    expect(chunks).toBe(4);
    letGo();
    await writing;
    await handle.close();
    expect(await readAll(member, handle.inode.id)).toEqual(filled(12 * CHUNK));
  });

  scenario("data and length reach other clients with no flush, and the length never first", async (rig) => {
    const [member, other] = [await rig.join({ reportDelayMs: 100 }), await rig.join()];
    const handle = await create(member, "f");
    const { id } = handle.inode;
    const letGo = member.hold("update", 1);
    await handle.write(0, filled(3 * CHUNK + 5));
    await rig.world.sleep(1000);
    expect((await member.client.getattr(id)).length).toBe(3 * CHUNK + 5);
    expect((await other.client.getattr(id)).length).toBe(0);
    letGo();
    await rig.world.sleep(1000);
    expect(await readAll(other, id)).toEqual(filled(3 * CHUNK + 5));
  });

  scenario("an overwrite does not pass the slow write beneath it", async (rig) => {
    const member = await rig.join();
    const handle = await create(member, "f");
    rig.world.after(500, member.hold("update", 1));
    await handle.write(0, filled(CHUNK, 1));
    await handle.write(0, filled(CHUNK, 2));
    await handle.close();
    expect(await readAll(member, handle.inode.id)).toEqual(filled(CHUNK, 2));
  });

  scenario("a lost write fails every write handle for good, and leaves the part before it", async (rig) => {
    const member = await rig.join();
    const handles = [await create(member, "f"), await create(member, "f")];
    const { id } = handles[0].inode;
    const reader = await member.client.open(id);
    await handles[0].write(0, filled(CHUNK));
    await rig.world.sleep(200);
    member.failNext("update", new Fault("Unauthorized", "refused"));
    await handles[0].write(CHUNK, filled(3 * CHUNK)).catch(() => {});
    await rig.world.sleep(200);
    for (const handle of handles) {
      for (const call of [() => handle.write(0, filled(1)), () => handle.sync(), () => handle.close()]) {
        await expect(call()).rejects.toMatchObject({ code: "Unauthorized" });
      }
    }
    expect(await reader.read(0, filled(4 * CHUNK))).toBe(CHUNK);
    await reader.close();

    const again = await member.client.open(id, { write: true });
    await again.write(5 * CHUNK, filled(1));
    await again.close();
    expect(await readAll(member, id)).toEqual(Buffer.concat([filled(CHUNK), filled(4 * CHUNK, 0), filled(1)]));
  });

  scenario("an mtime that is set outlasts earlier writes", async (rig) => {
    const { cluster } = await rig.join();
    const file = await cluster.open("/f", "w");
    await rig.world.sleep(2000);
    await file.write("x");
    expect((await file.stat()).mtime.getTime()).toBeGreaterThan((await cluster.stat("/")).mtime.getTime() + 1900);
    await cluster.utimes("/f", 1, 1000.5);
    await file.close();
    expect((await cluster.stat("/f")).mtime).toEqual(new Date(1_000_500));
  });

  scenario("a write past the largest length is refused, and harms nothing", async (rig) => {
    const handle = await create(await rig.join(), "f");
    await expect(handle.write(2 ** 52, filled(1))).rejects.toMatchObject({ code: "FileTooLarge" });
    await expect(handle.truncate(2 ** 52)).rejects.toMatchObject({ code: "FileTooLarge" });
    await handle.write(2 ** 41, filled(2));
    await handle.sync();
    const into = filled(8, 1);
    expect([...into.subarray(0, await handle.read(2 ** 41 - 2, into))]).toEqual([0, 0, 7, 7]);
  });
});

describe("limits on space", () => {
  scenario("a write past a quota is refused at once, and the handle goes on", async (rig) => {
    const member = await rig.join();
    const limit = (bytes) => member.client.setattr(ROOT_INODE, { quota: { bytes } });
    await limit(3 * CHUNK);
    const handle = await create(member, "f");
    await handle.write(0, filled(3 * CHUNK));
    await expect(handle.write(3 * CHUNK, filled(1))).rejects.toMatchObject({ code: "QuotaExceeded" });
    await expect(handle.truncate(4 * CHUNK)).rejects.toMatchObject({ code: "QuotaExceeded" });
    await handle.write(0, filled(CHUNK));
    await handle.sync();
    expect(handle.inode.allowance).toBeUndefined();
    await limit(4 * CHUNK);
    await handle.write(3 * CHUNK, filled(CHUNK));
    await handle.close();
    expect(await readAll(member, handle.inode.id)).toEqual(filled(4 * CHUNK));
  });

  test("a full disk empties the trash, and fails a write only when that is empty", () =>
    simulate(
      1,
      async (rig) => {
        const member = await rig.join();
        await member.cluster.writeFile("/old", filled(CHUNK));
        await member.cluster.rm("/old");
        member.failNext("update", new Fault("NoSpace", "full"), 2);
        await member.cluster.writeFile("/new", "data");
        expect(rig.world.metrics.counts.get("meta_trash_gave_way")).toBe(1);
        expect(await member.cluster.readFile("/new", "utf8")).toBe("data");
        member.failNext("update", new Fault("NoSpace", "full"), 2);
        await expect(member.cluster.writeFile("/more", "data")).rejects.toMatchObject({ code: "NoSpace" });
      },
      { trashMs: 3_600_000 },
    ));
});

describe("truncates and deletes elsewhere", () => {
  scenario("a reader gets the new end of the file, not zeros", async (rig) => {
    const [member, other] = [await rig.join(), await rig.join()];
    await other.cluster.writeFile("/f", filled(3 * CHUNK));
    const file = await member.cluster.open("/f");
    await other.cluster.truncate("/f", 10);
    expect(await file.read(filled(3 * CHUNK), 0)).toBe(10);
  });

  scenario("a writer's durable but unreported data is cut, and does not read as zeros", async (rig) => {
    const [member, other] = [await rig.join(), await rig.join()];
    const handle = await create(member, "f");
    await handle.write(0, filled(2 * CHUNK));
    await rig.world.sleep(200);
    await other.cluster.truncate("/f", 0);
    expect(await handle.read(0, filled(CHUNK))).toBe(0);
    await handle.close();
    expect((await other.cluster.stat("/f")).size).toBe(0);
  });

  scenario("a write that the truncate overtook is sent again, and counts", async (rig) => {
    const [member, other] = [await rig.join(), await rig.join()];
    const handle = await create(member, "f");
    await handle.write(0, filled(2 * CHUNK));
    await handle.sync();
    await other.cluster.truncate("/f", 0);
    await handle.write(2, filled(2, 9));
    await handle.sync();
    expect([...(await other.cluster.readFile("/f"))]).toEqual([0, 0, 9, 9]);
  });

  scenario("a deleted file is stale elsewhere, and lives on where it was deleted", async (rig) => {
    const [member, other] = [await rig.join(), await rig.join()];
    for (const path of ["/f", "/g", "/new"]) await member.cluster.writeFile(path, filled(CHUNK));
    const elsewhere = await other.cluster.open("/f");
    const here = [await member.cluster.open("/f"), await member.cluster.open("/g")];
    await member.cluster.rm("/f");
    await member.cluster.rename("/new", "/g");
    await rig.world.sleep(90_000);
    for (const file of here) {
      const into = filled(CHUNK, 0);
      await file.read(into);
      expect(into).toEqual(filled(CHUNK));
      await file.close();
    }
    await rig.world.sleep(30_000);
    await expect(elsewhere.read(filled(CHUNK))).rejects.toMatchObject({ code: "StaleFile", errno: "ESTALE" });
  });

  scenario("the stamp keeps cached pages across a client's own writes, and no one else's", async (rig) => {
    const [member, other] = [await rig.join(), await rig.join()];
    const first = await create(member, "f");
    const { id } = first.inode;
    let last = first.stamp;
    const keeps = async (options = {}) => {
      const handle = await member.client.open(id, options);
      const kept = last !== undefined && handle.stamp?.before === last.after;
      last = handle.stamp;
      await handle.close();
      return kept;
    };
    await first.write(0, filled(5));
    expect(await keeps()).toBe(true);
    await first.close();
    expect([await keeps({ write: true }), await keeps()]).toEqual([true, true]);
    await rig.world.sleep(200);
    const foreign = await other.client.open(id, { write: true });
    expect([await keeps(), await keeps()]).toEqual([false, false]);
    await foreign.close();
    await rig.world.sleep(200);
    expect([await keeps(), await keeps()]).toEqual([false, true]);
    await other.client.truncate(id, 1);
    expect(await keeps()).toBe(false);
  });
});

describe("services that fail", () => {
  for (const blow of ["kill", "pause"]) {
    for (const victim of [0, 1]) {
      scenario(`calls stall for under 3 s and take effect once: ${blow} metadata service ${victim}`, async (rig) => {
        const { client } = await rig.join();
        rig.world.after(20.3, () => rig.sim.metas[victim].process[blow]());
        const names = Array.from({ length: 100 }, (_, i) => `d${100 + i}`);
        for (const name of names) {
          const began = rig.world.now;
          await client.mkdir(ROOT_INODE, name, { mode: 0o755, uid: 0, gid: 0 });
          expect(rig.world.now - began).toBeLessThan(3000);
          await rig.world.sleep(1);
        }
        expect((await client.readdir(ROOT_INODE, "", 200, false)).entries.map(({ name }) => name)).toEqual(names);
      });
    }
  }

  scenario("all clients send a file's lengths to one service, and to another once that is dead", async (rig) => {
    const members = [await rig.join(), await rig.join(), await rig.join()];
    const homes = async () => {
      const found = [];
      for (let file = 0; file < 12; file++) {
        for (const { cluster } of members) await cluster.writeFile(`/${file}`, "x");
        const used = new Set(members.map(({ addresses }) => addresses.get("sync")));
        expect(used.size).toBe(1);
        found.push(...used);
      }
      return new Set(found);
    };
    expect(await homes()).toEqual(new Set(rig.sim.metas.map(({ address }) => address)));
    rig.sim.metas[0].kill();
    expect(await homes()).toEqual(new Set([rig.sim.metas[1].address]));
  });

  scenario("an open file is read and overwritten with no manager and no metadata service", async (rig) => {
    const handle = await create(await rig.join({ patienceMs: 10_000 }), "f");
    await handle.write(0, filled(2 * CHUNK));
    await handle.sync();
    for (const each of [...rig.sim.metas, ...rig.sim.managers]) each.kill();
    for (const byte of [1, 2, 3]) {
      await rig.world.sleep(6000);
      await handle.write(0, filled(2 * CHUNK, byte));
      await handle.sync();
      const into = filled(2 * CHUNK);
      await handle.read(0, into);
      expect(into).toEqual(filled(2 * CHUNK, byte));
    }
    await handle.write(2 * CHUNK, filled(1));
    await expect(handle.sync()).rejects.toMatchObject({ code: "Unavailable" });
  });

  scenario("an idle writer keeps its handle, and one that was away for long is told what it lost", async (rig) => {
    const member = await rig.join({ reportDelayMs: 600_000 });
    const handle = await create(member, "f");
    await rig.world.sleep(60_000);
    await handle.write(0, filled(CHUNK));
    await handle.sync();
    await handle.write(CHUNK, filled(CHUNK));
    await rig.world.sleep(200);
    member.process.pause();
    await rig.world.sleep(60_000);
    member.process.resume();
    await expect(handle.close()).rejects.toMatchObject({ code: "SessionExpired" });
    await member.cluster.writeFile("/f", "!", { flag: "a" });
    expect((await member.cluster.stat("/f")).size).toBe(CHUNK + 1);
  });

  scenario("changes go on when the services' clocks are set back", async (rig) => {
    const early = await rig.join();
    await early.cluster.writeFile("/a", "a");
    await rig.world.sleep(200_000);
    const file = await early.cluster.open("/a", "a");
    await file.write("b");
    for (const { process } of rig.sim.metas) process.wallOffsetMs -= 8 * 3_600_000;
    await file.close();
    const late = await rig.join();
    await late.cluster.writeFile("/a", "c", { flag: "a" });
    expect(await late.cluster.readFile("/a", "utf8")).toBe("abc");
  });

  scenario("a stat does not fail because a writer closed under it", async (rig) => {
    const [member, other] = [await rig.join(), await rig.join()];
    const handle = await create(member, "f");
    await other.client.truncate(handle.inode.id, 5);
    const letGo = member.hold("sync");
    const stat = member.client.getattr(handle.inode.id);
    await rig.world.sleep(100);
    await handle.close();
    await rig.world.sleep(100);
    letGo();
    expect((await stat).length).toBe(5);
  });
});
