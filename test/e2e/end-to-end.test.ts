import { randomBytes } from "node:crypto";
import { appendFileSync, writeFileSync } from "node:fs";
import { expect, test } from "vitest";
import { isFault } from "../../src/core/errors.ts";
import { createHost } from "../../src/sys/system.ts";
import { DRIVERS, GIT, needs, needsFuse, needsProgram, REPOSITORY, sandbox, until, untilPrinted } from "./harness.ts";

const MiB = 2 ** 20;
const SLOW = { timeoutMs: 240_000 };

/** Every name with its type, mode and link target, then every file's digest. */
const manifest = (dir: string) =>
  `cd ${dir} && find . -printf '%p %y %m %l\\n' | sort && find . -type f -print0 | sort -z | xargs -0 sha1sum`;

function isAllowed(driver: (typeof DRIVERS)[number]) {
  try {
    createHost({ driver }).close();
    return true;
  } catch (error) {
    if (!isFault(error, "Unsupported")) throw error;
    return false;
  }
}

for (const driver of DRIVERS) {
  test(`${driver}: a source tree, a 1 GiB file and a git clone survive down and up`, {
    timeout: 480_000,
  }, async (t) => {
    needsFuse(t);
    needs(t, `the ${driver} driver`, isAllowed(driver));
    needsProgram(t, "git");
    const box = sandbox({ CATENA_DRIVER: driver });
    for (let i = 0; i < 64; i++) appendFileSync(box.path("big"), randomBytes(16 * MiB));
    await box.sh(`
      mkdir tree && cp -a ${REPOSITORY}/{src,test,bin} ${REPOSITORY}/node_modules/commander tree
      ln -s src/index.ts tree/link && touch tree/empty
      cp -a tree origin && cd origin && git init -q && git add . && ${GIT} commit -qm 'A source tree'`);

    await box.up("--mount", "first");
    await box.sh("cp -a tree big first && git clone -q --no-local origin first/clone", SLOW);
    await box.sh("git -C first/clone fsck --full --strict", SLOW);
    await box.catena("down");
    expect(box.mounts()).toEqual([]);
    await until("every process has ended", () => box.pids().length === 0);

    await box.up();
    await box.mount("second");
    await box.sh("cmp big second/big", SLOW);
    expect(await box.sh(manifest("second/tree"), SLOW)).toBe(await box.sh(manifest("tree")));
    await box.sh("git -C second/clone fsck --full --strict && diff -r -x .git origin second/clone", SLOW);
    expect(await box.sh("git -C second/clone status --porcelain", SLOW)).toBe("");
  });

  test(`${driver}: SIGKILL of every process loses nothing that was synced`, async (t) => {
    needsFuse(t);
    needs(t, `the ${driver} driver`, isAllowed(driver));
    const box = sandbox({ CATENA_DRIVER: driver });
    const recordSize = 70_001;
    writeFileSync(box.path("source"), randomBytes(64 * MiB));
    // Never closes the file, so only fsync can have made it safe. It is still writing when the cluster dies.
    writeFileSync(
      box.path("writer.cjs"),
      `const fs = require("node:fs");
      const [source, fd] = [fs.readFileSync("source"), fs.openSync(process.argv[2], "w")];
      for (let at = 0; at + ${recordSize} <= source.length; ) {
        at += fs.writeSync(fd, source, at, ${recordSize}, at);
        fs.fsyncSync(fd);
        fs.writeSync(1, at + "\\n");
      }
      setInterval(() => {}, 1000);`,
    );

    const synced = new Map<string, number>();
    await box.up("--mount", "mnt");
    for (const round of ["one", "two"]) {
      await box.sh(`mkdir mnt/${round} && dd if=source of=mnt/${round}/draft bs=1M count=9 conv=fsync status=none`);
      await box.sh(`mv mnt/${round}/draft mnt/${round}/final`);
      synced.set(`${round}/final`, 9 * MiB);
      const writer = box.start(process.execPath, ["writer.cjs", `mnt/${round}/log`]);
      await untilPrinted(writer, `\n${30 * recordSize}\n`);
      await box.kill();
      synced.set(`${round}/log`, Number((await writer.ended).stdout.trim().split("\n").at(-1)));

      await box.up("--mount", "mnt");
      for (const [name, length] of synced) await box.sh(`cmp -n ${length} source mnt/${name}`);
      expect(await box.sh(`ls mnt/${round}`)).toBe("final\nlog\n");
    }
    await until("the cluster is healthy", async () => (await box.status()).healthy);
  });
}
