import { rmSync } from "node:fs";
import { expect, test } from "vitest";
import { expectRefusal, needsProgram, sandbox, until } from "./harness.ts";

test("chain abandon lists the damage, asks, and lets writes go on after every disk is lost", async (context) => {
  needsProgram(context, "script");
  const box = sandbox();
  await box.up("--nodes", "2");
  await box.sh("echo precious > file; catena cp file catena:/file");
  const { nodes, chains } = await box.status();
  expectRefusal(await box.attempt(["chain", "abandon", String(chains[0].id), "--yes"]), /needs no help/);
  expectRefusal(await box.attempt(["chain", "abandon", "99999"]), /no chain 99999/);
  expectRefusal(await box.attempt(["chain", "abandon", "first"]), /whole number/);

  const storage = nodes.filter(({ role }) => role === "storage");
  await box.kill(storage.map(({ pid }) => pid));
  for (const { dir } of storage) rmSync(dir, { recursive: true });
  await box.sh(`mkdir ${storage.map(({ dir }) => dir).join(" ")}`);
  await box.catena("up", "--detach");
  await until("every chain waits for its lost copies", async () => {
    const states = (await box.status()).chains.flatMap(({ targets }) => targets.map(({ state }) => state));
    return !states.includes("serving");
  });
  expect(await box.catena("status")).toContain("catena chain abandon");

  const [first, ...rest] = chains.map(({ id }) => String(id));
  expectRefusal(await box.attempt(["chain", "abandon", first]), /nothing was changed; add --yes/);
  const onTerminal = (answer: string) =>
    box.sh(`echo ${answer} | script -qec "catena chain abandon ${first}" /dev/null`);
  await expect(onTerminal("no")).rejects.toThrow(/nothing was changed/);
  let printed = await onTerminal("yes");
  for (const id of rest) printed += await box.catena("chain", "abandon", id, "--yes");
  expect(printed.match(/catena:\/file \(9 B lost\)/g)).toHaveLength(1);

  await until("the cluster is healthy", async () => (await box.status()).healthy);
  expectRefusal(await box.attempt(["cat", "catena:/file"]), /damaged or lost/);
  expect(await box.sh("catena cp file catena:/file; catena cat catena:/file")).toBe("precious\n");
});
