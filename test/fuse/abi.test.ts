import { spawnSync } from "node:child_process";
import { existsSync } from "node:fs";
import { expect, test } from "vitest";
import * as abi from "../../src/fuse/abi.ts";
import { needs } from "../e2e/harness.ts";

const PREFIXES = {
  OPCODE: "FUSE_",
  NOTIFY: "FUSE_NOTIFY_",
  FEATURE: "FUSE_",
  GETATTR: "FUSE_GETATTR_",
  FATTR: "FATTR_",
  OPEN: "FUSE_OPEN_",
  FOPEN: "FOPEN_",
  WRITE: "FUSE_WRITE_",
  LK: "FUSE_LK_",
  LOCK: "F_",
  FALLOC: "FALLOC_FL_",
  SEEK: "SEEK_",
  DEV_IOC: "FUSE_DEV_IOC_",
  RENAME: "RENAME_",
  XATTR: "XATTR_",
};

function claims() {
  return Object.entries(abi).flatMap(([name, table]) => {
    // Not all the headers in use have the second word of features. The mapping of an appender's file tests it.
    if (typeof table !== "object" || name === "FEATURE2") return [];
    const type = `struct fuse_${name.toLowerCase()}`;
    return Object.entries(table)
      .filter(([field]) => !field.startsWith("_"))
      .map(([field, value]) => {
        if (name in PREFIXES) return `${PREFIXES[name]}${field} == ${value}`;
        // These have grown since the oldest kernel that we serve, and only their beginning is read.
        if (field === "SIZE")
          return `sizeof(${type}) ${["INIT_IN", "SETXATTR_IN"].includes(name) ? ">=" : "=="} ${value}`;
        return `offsetof(${type}, ${field}) == ${value}`;
      });
  });
}

test("every layout and constant agrees with the kernel's header", (context) => {
  const present = existsSync("/usr/include/linux/fuse.h") && spawnSync("cc", ["--version"]).status === 0;
  needs(context, "a C compiler and the kernel's headers", present);
  const includes = ["stddef.h", "linux/falloc.h", "linux/fcntl.h", "linux/fs.h", "linux/fuse.h", "linux/xattr.h"].map(
    (header) => `#include <${header}>`,
  );
  const input = [...includes, ...claims().map((claim) => `_Static_assert(${claim}, "${claim}");`)].join("\n");
  expect(claims().length).toBeGreaterThan(150);
  const compiled = spawnSync("cc", ["-fsyntax-only", "-xc", "-"], { input, encoding: "utf8" });
  expect(compiled).toMatchObject({ stderr: "", status: 0 });
});

test.each([0, 1, -1, 2 ** 31, 2 ** 32, -(2 ** 32) - 1, Number.MAX_SAFE_INTEGER, Number.MIN_SAFE_INTEGER])(
  "%d is stored as a signed 64-bit integer",
  (value) => {
    const view = new DataView(new ArrayBuffer(8));
    abi.setInt64(view, 0, value);
    expect(view.getBigInt64(0, true)).toBe(BigInt(value));
    expect(abi.getInt64(view, 0)).toBe(value);
  },
);
