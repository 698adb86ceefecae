import { expect, test } from "vitest";
import { PathFault } from "../../src/files/path-fault.ts";
import { simulate } from "./rig.ts";

const scenario = (name, script) =>
  test(name, () => simulate(1, async (rig) => script((await rig.join()).cluster, rig)));

async function list(cluster, path) {
  const entries = [];
  for await (const entry of cluster.readdir(path)) entries.push(entry);
  return entries;
}

scenario("a name that is not UTF-8 survives, and its entry leads back to it", async (cluster) => {
  const name = Buffer.from([0x61, 0xff, 0xfe]);
  await cluster.mkdir("/é");
  await cluster.writeFile(Buffer.concat([Buffer.from("/é/"), name]), "body");
  const [entry] = await list(cluster, "é/");
  expect(entry).toMatchObject({ name: "a\ufffd\ufffd", nameBytes: name, size: 4, type: "file", mode: 0o644 });
  expect(await cluster.readFile(entry.path, "utf8")).toBe("body");
  await cluster.symlink(name, "/é/link");
  expect(await cluster.readlink("/é/link", "buffer")).toEqual(name);
});

scenario("a directory of several pages is listed and removed, and no symlink is followed", async (cluster) => {
  await Promise.all([1, 2, 3].map(() => cluster.mkdir("/tree/a//b/../c/", { recursive: true })));
  await cluster.mkdir("/kept/inside", { recursive: true });
  const names = Array.from({ length: 1100 }, (_, i) => String(1000 + i));
  for (const name of names) await cluster.symlink("/kept", `/tree/a/c/${name}`);
  expect((await list(cluster, "/tree/a/c")).map(({ name }) => name)).toEqual(names);
  await expect(cluster.rm("/tree")).rejects.toMatchObject({ code: "IsDirectory" });
  await cluster.rm("/tree", { recursive: true });
  await cluster.rm("/tree/a", { force: true });
  expect((await list(cluster, "/")).map(({ name }) => name)).toEqual(["kept"]);
  expect(await list(cluster, "/kept")).toHaveLength(1);
});

scenario(
  "a file is created where its path leads now, though another client swapped the directory",
  async (cluster, rig) => {
    const other = (await rig.join()).cluster;
    await cluster.mkdir("/out");
    await cluster.writeFile("/out/1", "");
    await other.rename("/out", "/old");
    await other.mkdir("/out");
    await cluster.writeFile("/out/2", "");
    expect((await list(other, "/out")).map(({ name }) => name)).toEqual(["2"]);
  },
);

scenario("calls on a file keep their order without being awaited", async (cluster) => {
  const file = await cluster.open("/f", "w+");
  await Promise.all([file.write("abc"), file.write(new Uint16Array([0x6564])), file.write("X", 1), file.close()]);
  const reader = await cluster.open("/f");
  const parts = [Buffer.alloc(2), Buffer.alloc(9)];
  expect(await Promise.all(parts.map((part) => reader.read(part)))).toEqual([2, 3]);
  expect(Buffer.concat(parts, 5).toString()).toBe("aXcde");
  await expect(reader.write("x")).rejects.toMatchObject({ errno: "EBADF" });
  await expect(file.write("x")).rejects.toThrow('cannot write "/f": the file has been closed');
});

scenario("closing the cluster makes open files durable, and later calls fail at once", async (cluster, rig) => {
  const file = await cluster.open("/f", "w");
  void file.write("kept");
  await cluster[Symbol.asyncDispose]();
  await expect(cluster.stat("/f")).rejects.toMatchObject({ code: "Closed" });
  await expect(cluster.statfs()).rejects.toMatchObject({ code: "Closed" });
  expect(await (await rig.join()).cluster.readFile("/f", "utf8")).toBe("kept");
});

scenario("attributes, space and health can be read and set", async (cluster) => {
  await cluster.writeFile("/f", "x", { mode: 0o777 });
  expect(await cluster.stat("/f")).toMatchObject({ mode: 0o755, nlink: 1, layout: { stripe: 20 } });
  await cluster.chmod("/f", 0o100600);
  await cluster.utimes("/f", new Date(-1500), new Date(1234));
  expect(await cluster.stat("/f")).toMatchObject({ mode: 0o600, atime: new Date(-1500), mtime: new Date(1234) });
  expect((await cluster.statfs()).available).toBeGreaterThan(0);
  expect((await cluster.status()).healthy).toBe(true);
});

scenario("a fault names the call, the paths and the codes", async (cluster) => {
  const fault = await cluster.rename("/a\n", "/b").catch((error) => error);
  expect(fault).toBeInstanceOf(PathFault);
  expect(fault).toMatchObject({ code: "NotFound", errno: "ENOENT", path: "/a\n" });
  expect(fault.message).toBe('cannot rename "/a\\n" to "/b": no such file or directory');
});

scenario("bad arguments are refused by name, and change nothing", async (cluster) => {
  await cluster.writeFile("/f", "kept");
  await cluster.symlink("/", "/root");
  const file = await cluster.open("/f", "r+");
  const refusals = [
    [() => cluster.stat(undefined), /path must be a string or a Uint8Array, not undefined/],
    [() => cluster.stat(""), /path is empty/],
    [() => cluster.stat("/a\0b"), /NUL/],
    [() => cluster.writeFile("/\ud800", ""), /not valid Unicode/],
    [() => cluster.stat("a/".repeat(3000)), /over 4095 bytes/],
    [() => cluster.mkdir("n".repeat(256)), /255 bytes/],
    [() => cluster.open("/f", "rw"), /flags must be .* not "rw"/],
    [() => cluster.writeFile("/f", 5), /data must be a string or a typed array, not 5/],
    [() => cluster.writeFile("/f", "x", "hex"), /options must be an object/],
    [() => cluster.writeFile("/f", "x", { flags: "a" }), /"flags" is not an option/],
    [() => cluster.writeFile("/f/", "x"), /slash/],
    [() => cluster.readFile("/f", { encoding: "utf8" }), /encoding must be/],
    [() => cluster.chmod("/f", "644"), /mode must be a number/],
    [() => cluster.utimes("/f", new Date("never"), 0), /atime must be a Date/],
    [() => cluster.truncate("/f", -1), /length must be an integer/],
    [() => cluster.mkdir("/f/g", { recursive: true }), /not a directory/],
    [() => cluster.mkdir("/f", { recursive: true }), /already exists/],
    [() => cluster.rename("/root", "/f", { replace: false }), /exists/],
    [() => cluster.rm("/", { recursive: true }), /cannot be removed/],
    [() => cluster.rm("/root/.", { recursive: true }), /cannot be removed/],
    [() => cluster.rm("/root/", { recursive: true }), /slash/],
    [() => list(cluster, "/f"), /not a directory/],
    [() => file.write("x", 1.5), /position must be an integer/],
    [() => file.write(Buffer.from("xy"), 0, 1, 3), /takes no offset or length/],
    [() => file.read(Buffer.alloc(4), 0, 1, 3), /takes no offset or length/],
    [() => file.read("text", 0), /buffer must be/],
  ];
  for (const [call, message] of refusals) {
    const fault = await call().catch((error) => error);
    expect(fault, String(call)).toBeInstanceOf(PathFault);
    expect(fault.message).toMatch(message);
  }
  expect(await cluster.readFile("/f", "utf8")).toBe("kept");
  expect(await list(cluster, "/")).toHaveLength(2);
});

scenario("xattrs are set, read and removed, under the names that a mount allows", async (cluster) => {
  await cluster.writeFile("/f", "");
  await cluster.setXattr("/f", "user.é", new Uint16Array([1]), { mode: "create" });
  expect([await cluster.listXattrs("/f"), await cluster.getXattr("/f", "user.é")]).toEqual([
    ["user.é"],
    Buffer.of(1, 0),
  ]);
  await expect(cluster.setXattr("/f", "user.é", "", { mode: "create" })).rejects.toMatchObject({ errno: "EEXIST" });
  await expect(cluster.setXattr("/f", "plain", "")).rejects.toMatchObject({ errno: "EOPNOTSUPP" });
  await expect(cluster.setXattr("/f", "user.a", Buffer.alloc(65537))).rejects.toMatchObject({ errno: "E2BIG" });
  await cluster.removeXattr("/f", "user.é");
  await expect(cluster.getXattr("/f", "user.é")).rejects.toMatchObject({ errno: "ENODATA" });
});

scenario("a directory's settings change one at a time, and bad ones are refused", async (cluster) => {
  await cluster.mkdir("/d");
  await cluster.setLayout("/d", { stripe: 2 });
  await cluster.setQuota("/d", { bytes: 100, inodes: 5 });
  await cluster.setQuota("/d", { inodes: null });
  await cluster.writeFile("/d/f", "data");
  expect(await cluster.layout("/d/f")).toEqual({ ...(await cluster.layout("/")), stripe: 2 });
  expect(await cluster.usage("/")).toEqual({ bytes: 4, inodes: 2 });
  expect(await cluster.quotas("/d/f")).toMatchObject([{ limit: { bytes: 100, inodes: null }, used: { bytes: 4 } }]);
  const mistakes = [
    () => cluster.setLayout("/d", { stripe: 2 ** 32 }),
    () => cluster.setQuota("/d", { bytes: "10G" }),
    () => cluster.setQuota("/d", 10),
    () => cluster.setTrashTime("/d", -1),
    () => cluster.restore("/d/f", { since: "today" }),
  ];
  for (const mistake of mistakes) await expect(mistake()).rejects.toMatchObject({ code: "Invalid" });
});

scenario("the trash is reached through symlinks and dots", async (cluster) => {
  await cluster.setTrashTime("/", 60_000);
  await cluster.mkdir("/a/b/c", { recursive: true });
  await cluster.symlink("a/b", "/link");
  await cluster.writeFile("/a/b/c/f", "data");
  await cluster.rm("/a/b/c", { recursive: true });
  expect((await cluster.listTrash("link/../b")).entries).toMatchObject([{ path: "/a/b/c", bytes: 4 }]);
  await cluster.restore("/link/c", { to: "/link/../back" });
  expect(await cluster.readFile("/a/back/f", "utf8")).toBe("data");
  await cluster.rm("/a/back/f");
  expect([await cluster.emptyTrash("/a"), await cluster.listTrash()]).toEqual([1, { entries: [], omitted: 0 }]);
});
