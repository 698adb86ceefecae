import { expect, test } from "vitest";
import { every } from "../../src/core/clock.ts";
import { ROOT_INODE, SESSION_EXPIRY_MS, SESSION_RENEW_MS } from "../../src/protocol/meta.ts";
import { AGES_MS, CHUNK, Client, onRig, outcome } from "./rig.ts";

const TEXT = "abcdefghijklmnopqrstuvwxyz0123456789ABCDEFGH";
const PAST_EXPIRY_MS = SESSION_EXPIRY_MS + 3000;
const fenced = /fenced/;

function stayAlive(client) {
  return every(client.clock, SESSION_RENEW_MS, () => client.call("renew"));
}

/** Holds back the service's cuts until the returned function is called. */
function stall(service, fromGeneration = 0) {
  const { travel } = service;
  let resume: () => void;
  const gate = new Promise<void>((resolve) => {
    resume = resolve;
  });
  service.travel = async (changes) => {
    if (changes.some(({ generation }) => generation >= fromGeneration)) await gate;
    await travel(changes);
  };
  return resume;
}

test("a small file costs two commits to make, none to read, one to unlink, and one chain to collect", () =>
  onRig(async ({ store, chains, world }, client) => {
    await client.mkdir("reserves ids");
    const before = store.commits;
    const id = await client.put("file", "data");
    expect(await client.read(id)).toBe("data");
    await client.call("lookup", { name: "file" });
    expect(store.commits).toBe(before + 2);
    await client.call("unlink", { name: "file" });
    expect([store.commits, chains.log.length]).toEqual([before + 3, 0]);
    await world.sleep(2000);
    expect([chains.size, chains.log.length]).toEqual([0, 1]);
  }));

test("an idle service commits nothing", () =>
  onRig(async ({ store, world }) => {
    await world.sleep(AGES_MS);
    expect(store.commits).toBe(1);
  }));

test("an open can tell that another client may have overwritten the file", () =>
  onRig(async (rig, client) => {
    const inode = await client.put("file", TEXT);
    const state = async () => (await client.call("open", { inode })).file;
    const { contentVersion } = await state();
    expect(await state()).toMatchObject({ contentVersion, writers: 0 });
    const writer = await new Client(rig).open(inode);
    expect(await state()).toMatchObject({ writers: 1 });
    await writer.release();
    await writer.release();
    expect(await state()).toMatchObject({ contentVersion: contentVersion + 1, writers: 0 });
  }));

test("a truncate fences other writers and outdates what they had not reported", () =>
  onRig(async (rig, client) => {
    const writer = await client.create("file");
    writer.write(0, TEXT);
    await new Client(rig).call("truncate", { inode: writer.inode.id, length: 10 });
    expect(() => writer.write(0, "late")).toThrow(fenced);
    expect((await writer.sync()).length).toBe(10);
    writer.write(20, "new");
    await writer.sync();
    expect(await client.read(writer.inode.id)).toBe("abcdefghij..........new");
  }));

test("a sole writer's truncate touches only the chains that hold data", () =>
  onRig(async ({ chains }, client) => {
    const writer = await client.create("file");
    writer.write(0, "abcdef");
    await writer.truncate(7);
    expect(chains.log).toHaveLength(0);
    await writer.truncate(2);
    expect(chains.log).toHaveLength(1);
    await writer.truncate(5);
    expect(await client.read(writer.inode.id)).toBe("ab...");
  }));

test("a truncate whose service dies is finished by another, and opens wait for it", () =>
  onRig(async (rig, client) => {
    const inode = await client.put("file", TEXT);
    const [doomed] = rig.services;
    stall(doomed);
    void rig.ask(doomed, "truncate", client.request({ inode, length: 3 }));
    await rig.world.sleep(10);
    rig.kill(doomed);
    const resume = stall(await rig.start());
    expect((await client.call("getattr", { inode })).length).toBe(3);
    const opening = client.open(inode);
    expect(await Promise.race([opening, rig.world.sleep(5000)])).toBeUndefined();
    resume();
    await (await opening).truncate(12);
    expect(await client.read(inode)).toBe("abc.........");
  }));

test("a stalled service's copy of a cut cannot take later writes", () =>
  onRig(async (rig, client) => {
    const inode = await client.put("file", TEXT);
    const [slow] = rig.services;
    const resume = stall(slow);
    const truncating = rig.ask(slow, "truncate", client.request({ inode, length: 0 }));
    await rig.start();
    await rig.world.sleep(2000);
    expect(rig.census().CUTS).toBeUndefined();
    const writer = await client.open(inode);
    writer.write(0, TEXT);
    await writer.sync();
    resume();
    await truncating;
    expect(await client.read(inode)).toBe(TEXT);
  }));

test("a truncating open does not return while a cut that replaced its own is unfinished", () =>
  onRig(async (rig, client) => {
    const lost = await client.create("file");
    const [service] = rig.services;
    const resumeFirst = stall(service);
    const opening = new Client(rig).open(lost.inode.id, true);
    await rig.world.sleep(10);
    await lost.release(true);
    const resumeSecond = stall(service, 3);
    resumeFirst();
    expect(await Promise.race([opening, rig.world.sleep(100)])).toBeUndefined();
    resumeSecond();
    const writer = await opening;
    await writer.sync();
    writer.write(0, TEXT);
    await writer.sync({ close: true });
    expect(await client.read(lost.inode.id)).toBe(TEXT);
  }));

test("a file with more chunks than one update removes is cut and collected whole", () =>
  onRig(async ({ chains, world }, client) => {
    const inode = await client.put("file", "x".repeat(CHUNK * 5000));
    await client.call("truncate", { inode, length: CHUNK * 2500 });
    expect(chains.size).toBe(2500 + 4);
    await client.call("unlink", { name: "file" });
    await world.sleep(2000);
    expect(chains.size).toBe(4);
    await world.sleep(AGES_MS);
    expect(chains.size).toBe(0);
  }));

test("a silent writer is fenced, and what it left past the length never shows", () =>
  onRig(async (rig, client) => {
    const lost = await client.create("file");
    lost.write(0, "kept");
    await lost.sync();
    lost.write(4, TEXT);
    await rig.world.sleep(SESSION_EXPIRY_MS - 1000);
    expect(rig.census().HNDL).toBe(1);
    await rig.world.sleep(5000);
    expect(() => lost.write(0, "late")).toThrow(fenced);
    expect(await outcome(lost.sync())).toBe("SessionExpired");
    const ownTruncate = { inode: lost.inode.id, length: 4, quiet: [lost.handle] };
    expect(await outcome(client.call("truncate", ownTruncate))).toBe("SessionExpired");
    await client.call("truncate", { inode: lost.inode.id, length: 20 });
    expect(await client.read(lost.inode.id)).toBe("kept................");
  }));

test.each([
  ["closes", (writer) => writer.sync({ close: true })],
  ["truncates", async (writer) => writer.truncate(20)],
])("losing one writer costs another nothing, and its bytes go when that one %s", (_, finish) =>
  onRig(async (rig, client) => {
    stayAlive(client);
    const live = await client.create("file");
    const lost = await new Client(rig).open(live.inode.id);
    lost.write(10, TEXT);
    live.write(0, "mine");
    await rig.world.sleep(PAST_EXPIRY_MS);
    expect(() => lost.write(0, "late")).toThrow(fenced);
    await finish(live);
    await client.call("truncate", { inode: live.inode.id, length: 20 });
    expect(await client.read(live.inode.id)).toBe("mine................");
  }),
);

test("an outage of the store expires no session", () =>
  onRig(async ({ store, world }, client) => {
    const writer = await client.create("file");
    await world.sleep(SESSION_EXPIRY_MS - 3000);
    store.faults.down = true;
    await world.sleep(AGES_MS);
    store.faults.down = false;
    await world.sleep(2 * SESSION_RENEW_MS);
    expect(await outcome(writer.sync())).toBe("ok");
  }));

test("an unlinked file lives until its last writer closes", () =>
  onRig(async (rig, client) => {
    stayAlive(client);
    const writer = await client.create("file");
    writer.write(0, TEXT);
    await new Client(rig).call("unlink", { name: "file" });
    await rig.world.sleep(AGES_MS);
    expect(await writer.sync()).toMatchObject({ nlink: 0, length: TEXT.length });
    expect(await client.read(writer.inode.id)).toBe(TEXT);
    expect(await outcome(client.call("link", { inode: writer.inode.id, name: "back" }))).toBe("NotFound");
    await writer.release();
    expect(await outcome(client.call("getattr", { inode: writer.inode.id }))).toBe("StaleFile");
    await rig.world.sleep(2000);
    expect(rig.chains.size).toBe(0);
  }));

test("a hold keeps an unlinked or replaced file readable until its session ends", () =>
  onRig(async (rig, client) => {
    const alive = stayAlive(client);
    const [a, b] = [await client.put("a", "A"), await client.put("b", "B"), await client.put("c", "C")];
    const [from, to] = ["c", "b"].map((name) => ({ parent: ROOT_INODE, name }));
    expect((await client.call("unlink", { name: "a", hold: { handle: 91 } })).held).toBe(true);
    expect((await client.call("rename", { from, to, mode: "replace", hold: { handle: 92, only: [b] } })).held).toBe(
      true,
    );
    expect((await client.call("unlink", { name: "b", hold: { handle: 93, only: [b] } })).held).toBe(false);
    await rig.world.sleep(AGES_MS);
    expect([await client.read(a), await client.read(b), rig.chains.size]).toEqual(["A", "B", 2]);
    alive.cancel();
    await rig.world.sleep(PAST_EXPIRY_MS);
    expect(rig.chains.size).toBe(0);
  }));

test("a deleted file's lost writer stays fenced, and the fences go in the end", () =>
  onRig(async (rig, client) => {
    const lost = await client.create("file");
    lost.write(0, TEXT);
    await client.call("unlink", { name: "file" });
    await rig.world.sleep(PAST_EXPIRY_MS);
    expect(rig.chains.size).toBe(4);
    expect(() => lost.write(0, "late")).toThrow(fenced);
    await rig.world.sleep(AGES_MS);
    expect(rig.chains.size).toBe(0);
    expect(Object.keys(rig.census())).toEqual(["CLUS", "FRMT", "HRZN", "INOD", "NEXT"]);
  }));

test("a wide stripe is fenced only as far as writers have asked to go", () =>
  onRig(
    async (rig, client) => {
      const writer = await client.create("file");
      expect((await writer.sync({ width: 17 })).file.width).toBe(32);
      writer.write(31 * CHUNK, "far");
      await writer.release(true);
      await client.call("truncate", { inode: writer.inode.id, length: 32 * CHUNK });
      expect(await client.read(writer.inode.id)).toBe(".".repeat(32 * CHUNK));
      expect(new Set(rig.chains.log.map(({ chain }) => chain)).size).toBe(32);
    },
    1,
    { layout: { table: 1, chunkSize: CHUNK, stripe: 40 } },
  ));

test("the collector batches, and a dead chain holds up only its own files", () =>
  onRig(async (rig, client) => {
    const names = Array.from({ length: 600 }, (_, i) => `f${i}`);
    await Promise.all(names.map((name) => client.put(name, "data")));
    const [dead, stuck] = [100, rig.chains.keysOf(100).size];
    expect(stuck).toBeGreaterThan(0);
    rig.chains.down.add(dead);
    await Promise.all(names.map((name) => client.call("unlink", { name })));
    await rig.world.sleep(2000);
    expect([rig.chains.size, rig.census().JUNK]).toEqual([stuck, stuck]);
    expect(rig.chains.log.length).toBeLessThanOrEqual(3 * 40);
    rig.chains.down.clear();
    await rig.world.sleep(2000);
    expect([rig.chains.size, rig.census().JUNK]).toEqual([0, undefined]);
  }));
