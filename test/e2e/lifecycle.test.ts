import { existsSync, readFileSync, renameSync, rmSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { COMMAND, expectRefusal, isAlive, needsFuse, type Sandbox, sandbox, until, untilPrinted } from "./harness.ts";

const fieldById = async (box: Sandbox, field: string) =>
  Object.fromEntries((await box.status()).nodes.map((node) => [node.id, node[field]]));
const allGone = (box: Sandbox) => until("every process has ended", () => box.pids().length === 0);
const healthy = (box: Sandbox) => until("the cluster is healthy", async () => (await box.status()).healthy);

test("a bare up makes a small, private cluster that status describes", async () => {
  const box = sandbox();
  expect(await box.up()).toMatch(/share a device/);
  expect(statSync(box.clusterFile).mode & 0o777).toBe(0o600);
  expect(Number.parseInt(await box.sh(`du -sm ${box.dir}`), 10)).toBeLessThan(200);

  await healthy(box);
  const { nodes, chains, dashboard } = await box.status();
  expect(nodes.map((node) => node.role).sort()).toEqual(["manager", "meta", "storage", "storage", "storage"]);
  expect(nodes.map((node) => node.pid).sort()).toEqual(box.pids().sort());
  expect(chains.length).toBeGreaterThan(0);
  for (const { id, version, targets } of chains) {
    expect([typeof id, typeof version]).toEqual(["number", "number"]);
    const described = targets.map((target) => `${target.node} ${target.state}`);
    expect(described.sort()).toEqual(["storage-1 serving", "storage-2 serving", "storage-3 serving"]);
  }
  for (const node of nodes) {
    expect(node).toMatchObject({ state: "up", address: expect.stringMatching(/^127\.0\.0\.1:/) });
    if (node.role === "storage") expect(node.dir).toBe(join(box.dir, node.id));
    const residentKiB = Number(/VmRSS:\s*(\d+)/.exec(readFileSync(`/proc/${node.pid}/status`, "utf8"))?.[1]);
    expect(residentKiB * 1024, node.id).toBeLessThan(120e6);
    expect(await (await fetch(node.metrics)).text()).toMatch(/^process_resident_memory_bytes \d+$/m);
  }
  expect(await (await fetch(dashboard)).text()).toContain("storage-3");
  expect(await box.catena("status")).toMatch(/^Healthy/);
});

test("up again starts only what is not running, on the ports that it had", async () => {
  const box = sandbox();
  await box.up();
  const [pids, addresses] = [await fieldById(box, "pid"), await fieldById(box, "address")];
  await box.kill([pids["storage-2"]]);
  await until("status shows the loss", async () => !(await box.status()).healthy);
  expect(await box.catena("status")).toMatch(/^Degraded.*storage-2 +storage +down/s);

  await box.up();
  await healthy(box);
  const now = await fieldById(box, "pid");
  expect(Object.keys(now).filter((id) => now[id] !== pids[id])).toEqual(["storage-2"]);
  expect(await fieldById(box, "address")).toEqual(addresses);
});

test("several ups at once make one cluster", async () => {
  const box = sandbox();
  await Promise.all([box.up(), box.up(), box.up()]);
  expect(box.pids().sort()).toEqual(Object.values(await fieldById(box, "pid")).sort());
  await Promise.all([box.catena("down"), box.catena("down")]);
  await allGone(box);
});

test("disks, sizes, more services and another address", async () => {
  const box = sandbox();
  const disks = ["--disk", "a:256M", "--disk", "b", "--disk", "c"];
  const flags = [...disks, "--nodes", "2", "--managers", "2", "--metas", "2", "--listen", "127.0.0.2"];
  await box.up(...flags);
  await until("all six have joined", async () => (await box.status()).nodes.length === 6);
  expect(Object.values(await fieldById(box, "address")).join(" ")).toMatch(/^(127\.0\.0\.2:\d+ ?){6}$/);
  expect(await fieldById(box, "disks")).toMatchObject({
    "storage-1": [{ path: box.path("a"), capacity: 256 * 2 ** 20 }, { path: box.path("c") }],
    "storage-2": [{ path: box.path("b") }],
  });
  await box.sh("echo hello >note && catena cp note catena:/ && catena down");
  await box.up(...flags);
  expect(await box.catena("cat", "catena:/note")).toBe("hello\n");
});

test("a stopped cluster can be moved, and outlives the loss of its cluster.toml", async () => {
  const box = sandbox();
  await box.up("--nodes", "1");
  await box.sh("echo hello >note && catena cp note catena:/ && catena down");
  renameSync(box.dir, box.path("new place"));
  rmSync(box.path("new place/cluster.toml"));
  const env = { CATENA_CLUSTER: box.path("new place/cluster.toml") };
  expect(await box.sh("catena up --detach >/dev/null && catena cat catena:/note && catena down", { env })).toMatch(
    /^hello\nStopped/,
  );
  expect(existsSync(box.dir)).toBe(false);
});

test("a disk that cannot be opened is named, and the rest serve", async () => {
  const box = sandbox();
  await box.up();
  await box.sh("echo hello >note && catena cp note catena:/ && catena down");
  rmSync(join(box.dir, "storage-3"), { recursive: true });
  writeFileSync(join(box.dir, "storage-3"), "");
  expectRefusal(await box.attempt(["up", "--detach"]), /storage-3 has a failed disk/);
  const disks = await fieldById(box, "disks");
  expect(disks["storage-3"][0].failure).toMatch(/storage-3/);
  expect(await box.sh("catena cp note catena:/again && catena cat catena:/note")).toBe("hello\n");
});

test("down reports a busy mount and loses nothing, then takes all of this cluster's mounts and no other", async (t) => {
  needsFuse(t);
  const box = sandbox();
  await box.up("--nodes", "1", "--mount", "one");
  await box.mount("two words");
  await box.up("--nodes", "1", "--dir", "other", "--mount", "foreign");
  const script = "exec 3>one/open; echo before >&3; echo ready; until [ -e go ]; do sleep 0.05; done; echo after >&3";
  const writer = box.start("bash", ["-ec", script]);
  await untilPrinted(writer, "ready");

  expectRefusal(await box.attempt(["umount", "one"]), /in use|busy/);
  expectRefusal(await box.attempt(["down"]), /one.*(in use|busy)/);
  writeFileSync(box.path("go"), "");
  expect((await writer.ended).code).toBe(0);
  await box.catena("down");
  expect(box.mounts()).toEqual([box.path("foreign")]);
  await box.up();
  expect(await box.catena("cat", "catena:/open")).toBe("before\nafter\n");
});

test("umount waits for the mount's process, and a killed mount is mounted again with one command", async (t) => {
  needsFuse(t);
  const box = sandbox();
  await box.up("--nodes", "1");
  const services = box.pids();
  const mountPids = () => box.pids().filter((pid) => !services.includes(pid));
  const path = await box.mount();
  await box.sh("echo hello >mnt/note");
  await until("status lists the mount", async () =>
    (await box.status()).nodes.some(
      (node) => node.role === "mount" && node.dir === path && node.pid === mountPids()[0],
    ),
  );
  await box.up("--mount", "mnt");
  expect(mountPids()).toHaveLength(1);

  await box.kill(mountPids());
  await box.mount();
  expect(await box.sh("cat mnt/note")).toBe("hello\n");
  await box.catena("umount", "mnt");
  expect([box.mounts(), mountPids()]).toEqual([[], []]);
});

test("in the foreground, Ctrl-C ends a mount, and up takes everything with it", async (t) => {
  needsFuse(t);
  const box = sandbox();
  const up = box.start(process.execPath, [COMMAND, "up", "--mount", "one"]);
  await untilPrinted(up, "Ctrl-C");
  await box.sh("echo hello >one/note && mkdir two");

  const mount = box.start(process.execPath, [COMMAND, "mount", "two"]);
  await untilPrinted(mount, "Ctrl-C");
  expect(await box.sh("cat two/note")).toBe("hello\n");
  mount.child.kill("SIGINT");
  expect((await mount.ended).code).toBe(0);
  expect(box.mounts()).toEqual([box.path("one")]);

  up.child.kill("SIGINT");
  expect(await up.ended).toMatchObject({ code: 0, stderr: "" });
  expect(box.mounts()).toEqual([]);
  await allGone(box);
});

test("down ends an up in the foreground, and signals nobody on the word of a file", async () => {
  const box = sandbox();
  const up = box.start(process.execPath, [COMMAND, "up", "--nodes", "1"]);
  await untilPrinted(up, "Ctrl-C");
  await box.catena("down");
  expect((await up.ended).code).toBe(0);

  const bystander = box.start("sleep", ["600"], { timeoutMs: 600_000 }).child.pid as number;
  writeFileSync(join(box.dir, "run/manager-1.lock"), `${bystander}\n`);
  expect(await box.catena("down")).toMatch(/not running/);
  expect(isAlive(bystander)).toBe(true);
});
