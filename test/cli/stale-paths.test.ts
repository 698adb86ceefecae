/** The verbs act on what a path means now, whatever the kernel has cached. */
import { expect, test } from "vitest";
import { twoMounts } from "../fuse/two-mounts.ts";

const { python, sh } = twoMounts();

test("rm -r spares a tree that another mount has just moved from the path", async () => {
  // Loaded beforehand, so that it acts within the second for which the kernel trusts the name.
  const remover = `
    const { Mounted } = await import(${JSON.stringify(import.meta.resolve("../../src/fuse/mounted.ts"))});
    console.log("ready");
    for await (const path of process.stdin) await new Mounted().rm(path, { recursive: true });`;
  const script = `
    remover = subprocess.Popen([${JSON.stringify(process.execPath)}, "--no-warnings", "-e", ${JSON.stringify(remover)}], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    remover.stdout.readline()
    for d in ["d", "new"]: os.makedirs(f"{A}/{d}/tree")
    os.stat(B + "/d/tree")
    os.rename(A + "/d", A + "/kept"); os.rename(A + "/new", A + "/d")
    remover.communicate(f"{B}/d/tree".encode())
    same((os.listdir(A + "/kept"), os.listdir(A + "/d")), (["tree"], []))`;
  expect(await python(script)).toBe("");
});

test("trash empty, in a directory that another mount has moved, spares the one that took its place", async () => {
  await sh(`catena trash time $A 1h`);
  const told = await sh(`
    mkdir $A/d; cd $B/d; mv $A/d $A/moved
    mkdir $A/d; touch $A/d/precious; rm $A/d/precious
    catena trash empty . 2>&1 || true`);
  expect(await sh("catena trash list $A/d")).toMatch(/precious/);
  expect(told).toMatch(/has been moved/);
});
