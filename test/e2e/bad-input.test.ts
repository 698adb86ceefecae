import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { existsSync, mkdirSync, readdirSync, readFileSync, renameSync, writeFileSync } from "node:fs";
import { connect, createServer } from "node:net";
import { join } from "node:path";
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from "vitest";
import { COMMAND, expectRefusal, needsFuse, needsRoot, Sandbox, sandbox, until } from "./harness.ts";

const readPlan = (dir: string) => JSON.parse(readFileSync(join(dir, "plan.json"), "utf8"));

describe("a running cluster", () => {
  const box = new Sandbox();
  const servicePids = async () =>
    (await box.status()).nodes.flatMap((node) => (node.role === "mount" ? [] : [node.pid])).sort();
  let pids: number[];

  beforeAll(async () => {
    await box.up();
    await box.sh("echo precious >note && catena cp note catena:/note && mkdir mnt");
    pids = await servicePids();
  });
  afterAll(() => box.close());

  async function expectNoDamage() {
    expect(await box.catena("cat", "catena:/note")).toBe("precious\n");
    expect(await servicePids()).toEqual(pids);
    await until("the cluster is healthy", async () => (await box.status()).healthy);
  }

  test("refuses a wrong secret", async (t) => {
    const text = readFileSync(box.clusterFile, "utf8");
    writeFileSync(box.path("wrong.toml"), text.replace(/secret = ".*"/, `secret = "${"ab".repeat(32)}"`));
    const wrong = ["--cluster", "wrong.toml"];
    for (const args of [["status"], ["ls"], ["rm", "catena:/note"]]) {
      expectRefusal(await box.attempt([...args, ...wrong]), /secret/);
    }
    await expectNoDamage();
    needsFuse(t);
    expectRefusal(await box.attempt(["mount", "mnt", "--detach", ...wrong]), /secret/);
    expect(box.mounts()).toEqual([]);
  });

  test("hangs up on malformed and oversized frames", async () => {
    const garbage = [Buffer.from("GET / HTTP/1.1\r\n".repeat(64)), Buffer.alloc(4096, 0xff), randomBytes(1 << 20)];
    for (const { port } of readPlan(box.dir).services) {
      for (const bytes of garbage) {
        const socket = connect(port, "127.0.0.1").on("error", () => {});
        socket.resume().write(bytes);
        await until("the server hangs up", () => socket.destroyed);
      }
    }
    await expectNoDamage();
  });

  test("refuses a second server on one of its disks", async () => {
    const disk = join(box.dir, "storage-1");
    expectRefusal(await box.attempt(["up", "--detach", "--dir", "other", "--disk", disk]), /not empty.*another server/);
    expect(existsSync(box.path("other"))).toBe(false);

    await box.up("--dir", "other", "--nodes", "1");
    await box.catena("down", "--dir", "other");
    const plan = readPlan(box.path("other"));
    plan.services.at(-1).disks = [{ path: disk }];
    writeFileSync(box.path("other/plan.json"), JSON.stringify(plan));
    expectRefusal(await box.attempt(["up", "--detach", "--dir", "other"]), /storage-1.*(in use|another)/);
    await expectNoDamage();
  });

  test("refuses flags that contradict it", async () => {
    const flags = { nodes: "4", replicas: "2", managers: "2", metas: "2", listen: "127.0.0.2", disk: "elsewhere" };
    for (const [flag, value] of Object.entries(flags)) {
      expectRefusal(await box.attempt(["up", "--detach", `--${flag}`, value]), new RegExp(`leave out --${flag}`));
    }
    await box.up("--nodes", "3", "--replicas", "3");
    await expectNoDamage();
  });

  test("refuses a missing or busy mount point", async (t) => {
    needsFuse(t);
    const mount = (path: string) => box.attempt(["mount", path, "--detach"]);
    expectRefusal(await mount("missing"), /does not exist.*mkdir/);
    expectRefusal(await mount("note"), /not a directory/);
    expectRefusal(await mount("data"), /not empty/);
    expectRefusal(await box.attempt(["up", "--detach", "--mount", "no/such/place"]), /does not exist/);
    expectRefusal(await box.attempt(["umount", "mnt"]), /not a Catena mount/);
    await box.mount();
    expectRefusal(await mount("mnt"), /already mounted/);
    expect(await box.sh("cat mnt/note")).toBe("precious\n");
    await box.catena("umount", "mnt");
    await expectNoDamage();
  });
});

test("a server that answers with malformed or oversized frames gets one line", async () => {
  const box = sandbox();
  for (const bytes of [Buffer.from("HTTP/1.1 400 Bad Request\r\n".repeat(64)), Buffer.alloc(4096, 0xff)]) {
    const server = createServer((socket) =>
      socket
        .on("error", () => {})
        .resume()
        .write(bytes),
    );
    await once(server.listen(0, "127.0.0.1"), "listening");
    onTestFinished(() => void server.close());
    const address = `127.0.0.1:${server.address().port}`;
    writeFileSync(box.path("c.toml"), `format = 1\nid = "x"\nsecret = "${"ab".repeat(32)}"\nmanagers = ["${address}"]`);
    for (const verb of ["status", "ls"]) {
      expectRefusal(await box.attempt([verb, "--cluster", "c.toml"]), new RegExp(address));
    }
  }
});

test("a folder that is not a cluster is left as it was", async () => {
  const box = sandbox();
  mkdirSync(box.path("photos"));
  writeFileSync(box.path("photos/cat.jpg"), "meow");
  expectRefusal(await box.attempt(["up", "--detach", "--dir", "photos"]), /not a cluster.*empty folder/);
  expectRefusal(await box.attempt(["up", "--detach", "--dir", "photos/cat.jpg"]), /not a directory/);
  expectRefusal(await box.attempt(["down", "--dir", "photos"]), /not a cluster/);
  expectRefusal(await box.attempt(["status", "--cluster", "photos"]), /no cluster.*catena up/);
  expectRefusal(await box.attempt(["ls", "--cluster", "photos/cat.jpg"]), /not TOML/);
  expectRefusal(await box.attempt(["ls"]), /no cluster.*catena up/);
  expect(readdirSync(box.path("photos"))).toEqual(["cat.jpg"]);
});

test("mistakes on the command line make nothing", async () => {
  const box = sandbox();
  const mistakes: [string, RegExp][] = [
    ["statsu", /unknown command.*status/],
    ["up --node 3", /unknown option.*catena up --help/],
    ["up --nodes 0", /--nodes.*from 1 to/],
    ["up --nodes 2 --replicas 3", /raise --nodes/],
    ["up --disk a:lots", /size of/],
    ["up --disk a:1K", /size of/],
    ["up --disk a --disk a/b --disk c", /overlap/],
    ["up --listen 0.0.0.0", /one IP address/],
    ["up --dir a --cluster b/cluster.toml", /different clusters/],
    ["mount", /missing required argument/],
    ["cp a b", /catena:\/path/],
    ["rm /etc", /catena:\/etc/],
  ];
  for (const [line, message] of mistakes) expectRefusal(await box.attempt(line.split(" ")), message);
  expect(readdirSync(box.root)).toEqual(["bin"]);
});

test("a stopped cluster refuses newer formats, lost metadata and taken ports, and then starts whole", async () => {
  const box = sandbox();
  await box.up("--nodes", "1");
  await box.sh("echo precious >note && catena cp note catena:/note && catena down");
  const expectNoStart = async (message: RegExp) => {
    expectRefusal(await box.attempt(["up", "--detach"]), message);
    await until("nothing is left running", () => box.pids().length === 0);
  };
  for (const verb of ["status", "ls"]) expectRefusal(await box.attempt([verb]), /catena up/);

  for (const name of ["plan.json", "cluster.toml"]) {
    const path = join(box.dir, name);
    const text = readFileSync(path, "utf8");
    writeFileSync(path, text.replace(/(format\W+)1/, "$199"));
    await expectNoStart(/format 99.*newer.*upgrade/);
    writeFileSync(path, text);
  }

  const formatPath = join(box.dir, "storage-1/format");
  const format = readFileSync(formatPath);
  const newer = Buffer.from(format);
  newer.writeUInt32LE(99, format.indexOf("\n") + 1);
  writeFileSync(formatPath, newer);
  await expectNoStart(/storage-1 did not start.*format 99.*upgrade/);
  writeFileSync(formatPath, format);

  for (const name of ["meta", "plan.json"]) {
    renameSync(join(box.dir, name), box.path("aside"));
    await expectNoStart(/restore/);
    renameSync(box.path("aside"), join(box.dir, name));
  }

  const [manager] = readPlan(box.dir).services;
  for (const port of [manager.port, manager.metricsPort]) {
    const squatter = createServer((socket) => socket.destroy());
    await once(squatter.listen(port, "127.0.0.1"), "listening");
    await expectNoStart(new RegExp(`manager-1 did not start.*${port}`));
    await once(squatter.close(), "close");
  }

  await box.up();
  expect(await box.catena("cat", "catena:/note")).toBe("precious\n");
});

test("without FUSE, up says why and serves the rest, and mount fails", async (t) => {
  needsRoot(t);
  needsFuse(t);
  const box = sandbox();
  const bareDev = "touch null && mount --bind /dev/null null && mount -t tmpfs none /dev && touch /dev/null";
  const script = `${bareDev} && mount --bind null /dev/null && exec "$@"`;
  const withoutFuse = (...args: string[]) =>
    box.start("unshare", ["--mount", "sh", "-c", script, "sh", process.execPath, COMMAND, ...args]).ended;

  const up = await withoutFuse("up", "--detach", "--nodes", "1", "--mount", "mnt");
  expect(up).toMatchObject({ code: 0, stderr: expect.stringMatching(/^catena: not mounting.*\/dev\/fuse.*\n$/) });
  expect(await box.sh("catena mkdir catena:/works && catena ls")).toBe("works\n");
  mkdirSync(box.path("mnt"));
  expectRefusal(await withoutFuse("mount", "mnt", "--detach"), /\/dev\/fuse/);
});
