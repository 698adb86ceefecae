import * as fc from "fast-check";
import { describe, expect, test } from "vitest";
import { Fault, isFault } from "../../src/core/errors.ts";
import { copyRange } from "../../src/files/copy.ts";
import { LAST_BYTE, type Lock, MAX_LOCKS } from "../../src/protocol/locks.ts";
import { SESSION_EXPIRY_MS } from "../../src/protocol/meta.ts";
import { CHUNK, create, readAll, simulate } from "./rig.ts";

const scenario = (name, script) => test(name, () => simulate(1, script));
const forever = () => new AbortController().signal;
const text = (data: string) => Buffer.from(data);
const lock = (changes: Partial<Lock> = {}): Lock => ({
  family: "fcntl",
  owner: 1n,
  exclusive: true,
  start: 0n,
  end: LAST_BYTE,
  pid: 7,
  ...changes,
});

/** Clients that each have the same file open. */
async function share(rig, count: number, options = {}) {
  const members = [];
  while (members.length < count) {
    const member = await rig.join();
    members.push({ ...member, locks: member.client.locks, handle: await create(member, "f", options) });
  }
  return members;
}

/** Fails the next call of a method as if patience had run out. The function returned delivers it after all. */
function strand({ link: { caller } }, name: string) {
  const { call } = caller;
  let stranded: unknown[];
  caller.call = (...args) => {
    if (args[1].name !== name) return call(...args);
    [caller.call, stranded] = [call, args];
    return Promise.reject(new Fault("Unavailable", "away"));
  };
  return () => call(...stranded);
}

describe("locks", () => {
  test("agree with a model that keeps each byte apart", async () => {
    const [BYTES, OWNERS] = [10, 4];
    const base = LAST_BYTE - BigInt(BYTES - 1);
    const kinds = fc.constantFrom("shared", "exclusive", "unlock", "test", "close");
    const steps = fc.array(fc.tuple(kinds, fc.nat(OWNERS - 1), fc.nat(BYTES - 1), fc.nat(4)), {
      minLength: 60,
      maxLength: 60,
    });
    const run = (script) =>
      simulate(1, async (rig) => {
        const members = await share(rig, 2);
        const model = Array.from({ length: OWNERS }, () => Array(BYTES).fill(undefined));
        for (const [kind, who, first, extra] of script) {
          const { locks, handle } = members[who % 2];
          const last = Math.min(first + extra, BYTES - 1);
          // The two clients number their owners alike.
          const range = { owner: BigInt(who >> 1), start: base + BigInt(first), end: base + BigInt(last) };
          const wanted = lock({ ...range, exclusive: kind !== "shared" });
          const inTheWay = model
            .flatMap((bytes, other) => (other === who ? [] : runsOf(bytes)))
            .filter((run) => run.first <= last && first <= run.last && (wanted.exclusive || run.kind === "exclusive"));
          if (kind === "test") {
            const found = await locks.test(handle, wanted);
            const run = found && {
              kind: found.exclusive ? "exclusive" : "shared",
              first: Number(found.start - base),
              last: Number(found.end - base),
            };
            expect(inTheWay.length > 0 ? inTheWay : [undefined]).toContainEqual(run);
          } else if (kind === "close") {
            await locks.giveAll(handle, wanted.owner);
            model[who].fill(undefined);
          } else if (kind === "unlock") {
            await locks.give(handle, wanted);
            model[who].fill(undefined, first, last + 1);
          } else {
            const refused = await locks.take(handle, wanted).then(
              () => false,
              (error) => isFault(error, "WouldBlock") || error,
            );
            expect(refused).toBe(inTheWay.length > 0);
            if (!refused) model[who].fill(kind, first, last + 1);
          }
        }
      });
    await fc.assert(fc.asyncProperty(steps, run), { seed: 1, numRuns: 12 });
  });

  scenario("waiters are served promptly, and each tries only when its turn has come", async (rig) => {
    const [holder, ...waiters] = await share(rig, 6);
    await holder.locks.take(holder.handle, lock());
    const served = waiters.map(async ({ locks, handle }) => {
      await locks.take(handle, lock(), forever());
      await handle.write(handle.length, text("x"));
      await locks.give(handle, lock());
    });
    await rig.world.sleep(2300);
    for (const waiter of waiters) waiter.takeCalls();
    const began = rig.world.now;
    await holder.handle.close();
    await Promise.all(served);
    expect(rig.world.now - began).toBeLessThan(300);
    for (const waiter of waiters) expect(waiter.takeCalls().filter((name) => name === "setLocks")).toHaveLength(2);
    expect(String(await readAll(holder, holder.handle.id))).toBe("xxxxx");
  });

  scenario("a session with only a lock stays alive, and expires once its client is dead", async (rig) => {
    const [holder, other] = await share(rig, 2, { write: false });
    await holder.locks.take(holder.handle, lock());
    await rig.world.sleep(3 * SESSION_EXPIRY_MS);
    await expect(other.locks.take(other.handle, lock())).rejects.toMatchObject({ code: "WouldBlock" });
    holder.process.kill();
    const began = rig.world.now;
    await other.locks.take(other.handle, lock(), forever());
    expect(rig.world.now - began).toBeLessThan(SESSION_EXPIRY_MS + 4000);
  });

  scenario("a holder that was away is fenced before the lock moves on, and is told", async (rig) => {
    const [old, next] = await share(rig, 2);
    await old.locks.take(old.handle, lock());
    const letGo = old.hold("update");
    await old.handle.write(0, text("late"));
    await rig.world.sleep(100);
    old.process.pause();
    await next.locks.take(next.handle, lock(), forever());
    await next.handle.write(0, text("kept"));
    await next.handle.close();
    old.process.resume();
    letGo();
    await rig.world.sleep(1000);
    const { id } = old.handle;
    const calls = [
      () => old.handle.read(0, Buffer.alloc(4)),
      () => old.client.open(id, { write: true }),
      () => old.locks.give(old.handle, lock()),
      () => old.handle.close(),
    ];
    for (const call of calls) await expect(call()).rejects.toMatchObject({ code: "SessionExpired" });
    expect(String(await readAll(old, id))).toBe("kept");
    await old.locks.take(await create(old, "f"), lock());
  });

  scenario("an unlock that did not get through is made later", async (rig) => {
    const [holder, other] = await share(rig, 2);
    await holder.locks.take(holder.handle, lock());
    holder.failNext("setLocks", new Fault("Unavailable", "away"), 2);
    await holder.handle.close();
    const began = rig.world.now;
    await other.locks.take(other.handle, lock(), forever());
    expect(rig.world.now - began).toBeLessThan(3000);
  });

  scenario("a holder that lost its lock cannot truncate what the next one wrote", async (rig) => {
    const [old, next] = await share(rig, 2);
    await old.locks.take(old.handle, lock());
    old.process.pause();
    await next.locks.take(next.handle, lock(), forever());
    await next.handle.write(0, text("kept"));
    await next.handle.close();
    old.process.resume();
    const { id } = old.handle;
    // The first try ends the writer. A mount does not say which descriptor truncates.
    for (let i = 0; i < 2; i++)
      await expect(old.client.truncate(id, 0)).rejects.toMatchObject({ code: "SessionExpired" });
    await expect(old.client.open(id, { write: true, truncate: true })).rejects.toMatchObject({
      code: "SessionExpired",
    });
    expect(String(await readAll(next, id))).toBe("kept");
    await old.handle.close().catch(() => {});
    await old.client.truncate(id, 0);
  });

  scenario("a lock moves on only after its holder's writes, even if pages cannot be written back", async (rig) => {
    const [holder, next] = await share(rig, 2);
    holder.client.cacheIn({ writeBack: () => Promise.reject(new Fault("Internal", "no dropper")), beforeLength() {} });
    await holder.locks.take(holder.handle, lock());
    await holder.handle.write(0, text("data"));
    await expect(holder.locks.give(holder.handle, lock())).rejects.toMatchObject({ code: "Internal" });
    await next.locks.take(next.handle, lock());
    expect(next.handle.length).toBe(4);
  });

  scenario("a lock moves on only after a failed writer is fenced, even if that is put off", async (rig) => {
    const [holder, next] = await share(rig, 2);
    await holder.locks.take(holder.handle, lock());
    holder.failNext("update", new Fault("Unavailable", "away"));
    holder.failNext("release", new Fault("Unavailable", "away"), 20);
    await holder.handle.write(0, text("late"));
    await expect(holder.locks.give(holder.handle, lock())).rejects.toMatchObject({ code: "Unavailable" });
    await next.locks.take(next.handle, lock(), forever());
    expect(next.handle.inode.file.writers).toBe(1);
  });

  scenario("a try that its program has left takes no lock", async (rig) => {
    const [holder, killed] = await share(rig, 2);
    await holder.locks.take(holder.handle, lock());
    const letGo = killed.hold("testLock");
    let awaited = true;
    const tried = killed.locks.take(killed.handle, lock(), undefined, () => awaited).catch(() => {});
    await rig.world.sleep(600);
    awaited = false;
    await killed.handle.close();
    await holder.locks.give(holder.handle, lock());
    letGo();
    await tried;
    await holder.locks.take(holder.handle, lock());
  });

  scenario("a request that arrives after its client gave up on it leaves no lock", async (rig) => {
    const [member, other] = await share(rig, 2);
    const arrive = strand(member, "setLocks");
    await expect(member.locks.take(member.handle, lock())).rejects.toMatchObject({ code: "Unavailable" });
    await rig.world.sleep(10_000);
    await arrive();
    await rig.world.sleep(2000);
    await other.locks.take(other.handle, lock());
  });

  scenario("an expired writer is not taken for one that is open elsewhere", async (rig) => {
    const [away] = await share(rig, 2);
    away.process.pause();
    await rig.world.sleep(SESSION_EXPIRY_MS + 5000);
    away.process.resume();
    expect(await away.locks.take(away.handle, lock())).toBeUndefined();
  });

  scenario("a try succeeds although the holder's close is still on its way", async (rig) => {
    const [holder, other] = await share(rig, 2);
    await holder.locks.take(holder.handle, lock({ family: "flock" }));
    rig.world.after(30, () => void holder.handle.close());
    await other.locks.take(other.handle, lock({ family: "flock" }));
    expect(await holder.locks.test(holder.handle, lock({ family: "flock" }))).toMatchObject({ exclusive: true });
  });

  scenario("two that upgrade an flock do not wait for each other", async (rig) => {
    const members = await share(rig, 2);
    for (const { locks, handle } of members) await locks.take(handle, lock({ family: "flock", exclusive: false }));
    const began = rig.world.now;
    await Promise.all(
      members.map(({ locks, handle }) =>
        locks.take(handle, lock({ family: "flock" }), forever()).then(() => handle.close()),
      ),
    );
    expect(rig.world.now - began).toBeLessThan(300);
  });

  scenario("one too many is refused, be it by a split", async (rig) => {
    const [{ locks, handle }] = await share(rig, 1);
    const at = (start: number, length: number) => lock({ start: BigInt(start), end: BigInt(start + length - 1) });
    for (let i = 0; i < MAX_LOCKS; i++) await locks.take(handle, at(4 * i, 3));
    await expect(locks.take(handle, at(4 * MAX_LOCKS, 1))).rejects.toMatchObject({ code: "NoLocks" });
    await expect(locks.give(handle, at(1, 1))).rejects.toMatchObject({ code: "NoLocks" });
    await locks.take(handle, at(3, 1));
    await locks.take(handle, at(4 * MAX_LOCKS, 1));
  });
});

describe("appends", () => {
  scenario("a sole appender asks once, and its close frees the lease", async (rig) => {
    const [first, second] = await share(rig, 2, { append: true });
    first.takeCalls();
    for (let i = 0; i < 100; i++) await first.handle.write(0, text("a"));
    await first.handle.close();
    expect(first.takeCalls().filter((name) => name !== "watchLease")).toEqual(["sync", "update", "sync"]);
    expect(await second.handle.write(0, text("b"))).toBe(100);
    expect(rig.world.metrics.counts.has("append_waited")).toBe(false);
  });

  scenario("a busy holder hands over when asked, but not within an append", async (rig) => {
    const [first, second] = await share(rig, 2);
    await first.handle.append(text("begun "), true);
    const other = second.handle.append(text("other"), false);
    await rig.world.sleep(500);
    await first.handle.append(text("ended "), false);
    const began = rig.world.now;
    expect(await other).toBe(12);
    expect(rig.world.now - began).toBeLessThan(100);
  });

  scenario("a holder that dies after a quiet while holds no one up", async (rig) => {
    const [first, second] = await share(rig, 2);
    await first.handle.append(text("a"), false);
    await rig.world.sleep(4000);
    first.process.kill();
    expect(await second.handle.append(text("b"), false)).toBe(1);
    expect(rig.world.metrics.counts.has("append_waited")).toBe(false);
  });

  scenario("a request that arrives after its client gave up on it leaves no lease", async (rig) => {
    const [member, other] = await share(rig, 2);
    const arrive = strand(member, "sync");
    await expect(member.handle.append(text("a"), false)).rejects.toMatchObject({ code: "Unavailable" });
    await rig.world.sleep(10_000);
    await arrive();
    await rig.world.sleep(10_000);
    void other.handle.append(text("b"), false);
    await rig.world.sleep(100);
    expect(other.handle.length).toBe(1);
  });

  scenario("no length ends within an append", async (rig) => {
    const [member, other] = [await rig.join({ writeDelayMs: 500, reportDelayMs: 10 }), await rig.join()];
    const handle = await create(member, "f");
    await handle.append(text("first"), false);
    await handle.append(Buffer.alloc(CHUNK, 1), false);
    await rig.world.sleep(200);
    member.process.kill();
    expect(await (await create(other, "f")).append(text("next"), false)).toBe(5);
  });
});

describe("holes", () => {
  scenario("a punch takes an update for each chain, however large, and removes the chunks", async (rig) => {
    const [member] = await share(rig, 1);
    const { handle } = member;
    await handle.write(0, Buffer.alloc(50 * CHUNK, 1));
    await handle.write(2 ** 40, text("far"));
    await handle.sync();
    member.takeCalls();
    await handle.punch(41 * CHUNK, 2 ** 40 - 41 * CHUNK);
    expect(member.takeCalls().filter((name) => name === "update")).toHaveLength(20);
    expect([await handle.seek(5, "hole"), await handle.seek(41 * CHUNK, "data")]).toEqual([41 * CHUNK, 2 ** 40]);
  });

  scenario("an extension counts after a truncate elsewhere, and takes nothing that was added there", async (rig) => {
    const [member, other] = await share(rig, 2);
    await other.handle.truncate(0);
    await member.handle.extend(10);
    expect((await other.client.getattr(other.handle.id)).length).toBe(10);
    await other.handle.write(20, text("x"));
    await other.handle.sync();
    await member.handle.extend(15);
    expect(member.handle.length).toBe(21);
  });

  scenario("a copied hole replaces what another client has added since the open", async (rig) => {
    const [member, other] = await share(rig, 2);
    const source = await create(member, "source");
    await source.extend(10);
    await other.handle.write(0, text("old"));
    await other.handle.close();
    await copyRange(member.link.host.pool, { handle: source, offset: 0 }, { handle: member.handle, offset: 0 }, 10);
    expect(await readAll(other, other.handle.id)).toEqual(Buffer.alloc(10));
  });

  scenario("a punch in the source does not end a copy early", async (rig) => {
    const [member, other] = await share(rig, 2);
    await other.handle.write(0, text("data"));
    await other.handle.extend(2 * CHUNK);
    const [source, sink] = [await create(member, "f"), await create(member, "sink")];
    const seek = source.seek.bind(source);
    source.seek = (...args) => seek(...args).finally(() => other.handle.punch(0, CHUNK));
    const [from, to] = [source, sink].map((handle) => ({ handle, offset: 0 }));
    expect(await copyRange(member.link.host.pool, from, to, 2 * CHUNK)).toBeGreaterThan(0);
  });
});

/** The longest ranges of one kind. */
function runsOf(bytes) {
  const runs = [];
  for (const [i, kind] of bytes.entries()) {
    if (kind !== undefined && kind === bytes[i - 1]) runs.at(-1).last = i;
    else if (kind !== undefined) runs.push({ kind, first: i, last: i });
  }
  return runs;
}
