/** What shows only from outside a process: when it ends, how it crashes, and what it does under limits. */
import { expect, test } from "vitest";
import { createHost } from "../../src/sys/system.ts";
import { describeDrivers, receiveAll, scratchDirectory, startScript, testHost } from "./support.ts";

const PATIENCE = { timeout: 50_000 };

describeDrivers("a process", (driver) => {
  test("lives while something is under way, and ends once nothing is", async () => {
    const { ended } = startScript(
      driver,
      `const disk = await host.openDisk(${JSON.stringify(scratchDirectory())});
      const file = await disk.open("data");
      await file.allocate(0, 4096);
      await file.write([host.pool.take(100)], 0);
      await file.flush();
      host.pool.give(host.pool.take(100));
      const listener = await host.network.listen("127.0.0.1:0", (stream) => host.clock.after(20, () => stream.close()));
      const stream = await host.network.connect(listener.address, 60_000);
      await new Promise((done) => stream.receive([Buffer.alloc(1)], done));
      stream.close();
      listener.close();
      await disk.close();
      host.clock.defer(() => console.log(host.driver));`,
    );
    expect(await ended).toEqual({ code: 0, stdout: `${driver}\n`, stderr: "" });
  });

  test("ends when its host is closed", async () => {
    const { ended } = startScript(
      driver,
      `const listener = await host.network.listen("127.0.0.1:0", () => {});
      const stream = await host.network.connect(listener.address, 60_000);
      stream.receive([Buffer.alloc(1)], (length) => host.clock.after(1e6, () => {}) && console.log(String(length)));
      host.watch(libc.socketpair()[0], () => {});
      host.clock.after(1e6, () => {});
      host.close();`,
    );
    expect(await ended).toEqual({ code: 0, stdout: "0\n", stderr: "" });
  });

  test("gets the kernel's refusals as faults", async () => {
    const { ended } = startScript(
      driver,
      `const disk = await host.openDisk(${JSON.stringify(scratchDirectory())});
      const file = await disk.open("data");
      await file.write([Buffer.of(1)], 2 ** 30).catch(({ message }) => console.log(message));
      await file.allocate(2 ** 30, 1).catch(({ message }) => console.log(message));`,
      { ulimit: "-f 10000" },
    );
    expect((await ended).stdout).toMatch(/^cannot write .*EFBIG.*\ncannot allocate .*EFBIG.*\n$/);
  });

  test("holds its disk until it is killed", async () => {
    const path = scratchDirectory();
    const { child, output, ended } = startScript(
      driver,
      `const disk = await host.openDisk(${JSON.stringify(path)});
      const file = await disk.open("data");
      console.log("locked");
      for (;;) await file.write([Buffer.alloc(4096)], 0).then(() => file.flush());`,
    );
    await expect.poll(() => output.stdout, PATIENCE).toBe("locked\n");
    const host = testHost(driver);
    await expect(host.openDisk(path)).rejects.toMatchObject({ code: "InUse", message: expect.stringContaining(path) });
    child.kill("SIGKILL");
    await ended;
    await (await host.openDisk(path)).close();
  });
});

test("a bug in a callback crashes the process", async () => {
  const { ended } = startScript(
    "",
    `const [near, far] = libc.socketpair();
    libc.writev(near, [Buffer.of(1)]);
    host.watch(far, () => { throw new Error("a planted " + "bug"); });`,
  );
  expect(await ended).toMatchObject({ code: 1, stderr: expect.stringContaining("a planted bug") });
});

test("what a ready descriptor queues runs with no other event to prompt it", async () => {
  const { output } = startScript(
    "",
    `const [near, far] = libc.socketpair();
    libc.writev(near, [Buffer.of(1)]);
    host.watch(far, () => {
      libc.read(far, Buffer.alloc(1));
      host.clock.defer(() => console.log("ran"));
    });`,
  );
  await expect.poll(() => output.stdout, { timeout: 5000 }).toBe("ran\n");
});

test("a listener out of descriptors serves its backlog once some are free", async () => {
  const { output } = startScript(
    "",
    `const listener = await host.network.listen("127.0.0.1:0", (stream) => stream.send([Buffer.from("hi")], () => {}));
    console.log(listener.address);
    const hoard = [];
    for (let pair; typeof (pair = libc.socketpair()) !== "number"; ) hoard.push(...pair);
    libc.declare("int dup(int fd)")(hoard[0]);
    while (!host.metrics.counts.has("accept_paused")) await new Promise((done) => host.clock.after(5, done));
    hoard.forEach(libc.close);`,
    { ulimit: "-n 128" },
  );
  await expect.poll(() => output.stdout, PATIENCE).toMatch(/\n/);
  const stream = await testHost().network.connect(output.stdout.trim(), PATIENCE.timeout);
  expect(String(await receiveAll(stream, 2))).toBe("hi");
});

/** Gives the process a seccomp filter that, like Docker's, answers io_uring_setup with EPERM. */
const FORBID_URING = `
  const { addressOf } = await import(${JSON.stringify(new URL("../../src/sys/memory.ts", import.meta.url).href)});
  const [LOAD_NUMBER, JUMP_UNLESS_EQUAL, RETURN] = [0x20, 0x01000015, 0x06];
  const [IO_URING_SETUP, EPERM, ALLOW, PR_SET_NO_NEW_PRIVS, PR_SET_SECCOMP, FILTER] = [425, 0x50001, 0x7fff0000, 38, 22, 2];
  const rules = Uint32Array.of(LOAD_NUMBER, 0, JUMP_UNLESS_EQUAL, IO_URING_SETUP, RETURN, EPERM, RETURN, ALLOW);
  const prctl = libc.declare("int prctl(int option, long a, void *b, long c, long d)");
  prctl(PR_SET_NO_NEW_PRIVS, 1, null, 0, 0);
  prctl(PR_SET_SECCOMP, FILTER, BigUint64Array.of(4n, BigInt(addressOf(rules))), 0, 0)`;

test("where io_uring is forbidden the default is plain, and asking for it is an error", async () => {
  const run = (driver: string) => startScript(driver, "console.log(host.driver)", { prelude: FORBID_URING }).ended;
  const [unset, asked] = await Promise.all([run(""), run("uring")]);
  expect(unset).toMatchObject({ code: 0, stdout: "plain\n" });
  expect(asked).toMatchObject({ code: 1, stderr: expect.stringMatching(/EPERM\); unset CATENA_DRIVER/) });
});

test("an unknown driver is refused", () => {
  expect(() => createHost({ driver: "epoll" })).toThrow(/set CATENA_DRIVER to uring or plain/);
});
