import { expect, test } from "vitest";
import { needsRoot } from "../e2e/harness.ts";
import { twoMounts } from "./two-mounts.ts";

const { python, sh } = twoMounts();

test.each(
  Object.entries({
    "values are bytes, and another mount sees them within a second": `
      put(A + "/f", b""); os.mkdir(A + "/d"); fd = os.open(B + "/f", os.O_RDONLY)
      same(os.listxattr(fd), [])
      values = {"user.empty": b"", "user.\\udcff": bytes(range(256)), "user.large": os.urandom(65536)}
      for path in [A + "/f", A + "/d"]:
          for name, value in values.items(): os.setxattr(path, name, value); same(os.getxattr(path, name), value)
      time.sleep(1.1)
      for path in [fd, B + "/f", B + "/d"]: same({name: os.getxattr(path, name) for name in os.listxattr(path)}, values)
      os.removexattr(B + "/f", "user.large"); fails(errno.ENODATA, os.getxattr, A + "/f", "user.large")`,
    "mistakes get the errnos of ext4": `
      f = A + "/f"; put(f, b"")
      fails(errno.ENODATA, os.getxattr, f, "user.a"); fails(errno.ENODATA, os.removexattr, f, "user.a")
      for flags in [os.XATTR_REPLACE, 3]: fails(errno.ENODATA, os.setxattr, f, "user.a", b"", flags)
      os.setxattr(f, "user.a", b"four", os.XATTR_CREATE)
      for flags in [os.XATTR_CREATE, 3]: fails(errno.EEXIST, os.setxattr, f, "user.a", b"", flags)
      small = ctypes.create_string_buffer(3)
      same([libc.getxattr(f.encode(), b"user.a", None, 0), libc.listxattr(f.encode(), None, 0)], [4, 7])
      same([libc.getxattr(f.encode(), b"user.a", small, 3), ctypes.get_errno()], [-1, errno.ERANGE])
      same([libc.listxattr(f.encode(), small, 3), ctypes.get_errno()], [-1, errno.ERANGE])
      fails(errno.ERANGE, os.setxattr, f, "user." + "x" * 251, b""); fails(errno.EINVAL, os.setxattr, f, "user.", b"")
      fails(errno.E2BIG, os.setxattr, f, "user.b", bytes(65537))
      acl = bytes.fromhex("02000000 01000600ffffffff 04000400ffffffff 20000400ffffffff")
      for name in ["other.a", "system.a", "system.posix_acl_access"]:
          fails(errno.EOPNOTSUPP, os.getxattr, f, name); fails(errno.EOPNOTSUPP, os.setxattr, f, name, acl)
      for i in range(15): os.setxattr(f, f"user.{i}", bytes(65536))
      fails(errno.ENOSPC, os.setxattr, f, "user.last", bytes(65536))`,
    "a change moves the ctime of a directory at once": `
      os.mkdir(A + "/d"); before = os.stat(A).st_ctime_ns; time.sleep(0.01)
      os.setxattr(A, "user.a", b""); assert os.stat(A).st_ctime_ns > before`,
  }),
)("%s", async (_, script) => {
  expect(await python(script)).toBe("");
});

test("trusted names are root's, and a write, truncate or chown drops capabilities", async (context) => {
  needsRoot(context);
  const script = `
    os.chdir(A); capability = bytes.fromhex("01000002 00200000" + "00" * 12)
    direct = lambda name: os.write(os.open(name, os.O_WRONLY | os.O_DIRECT), mmap.mmap(-1, 4096))
    changes = [lambda name: put(name, b"x", "r+b"), lambda name: put(name, b""), direct]
    changes += [lambda name: os.truncate(name, 1), lambda name: os.chown(name, 5, 5)]
    for i, change in enumerate(changes):
        put(str(i), b"data"); os.setxattr(str(i), "security.capability", capability)
        same(os.getxattr(f"{B}/{i}", "security.capability"), capability)
        change(f"{B if i % 2 else A}/{i}"); same((i, os.listxattr(str(i))), (i, []))
    put("log", b""); os.chmod("log", 0o666); os.setxattr("log", "security.capability", capability); put("f", b"")
    for name in ["trusted.a", "security.a", "user.a"]: os.setxattr("f", name, b"1")
    same(len(os.listxattr("f")), 3)
    os.setuid(1234)
    put("log", b"x", "ab"); same(os.listxattr("log"), [])
    same(sorted(os.listxattr("f")), ["security.a", "user.a"])
    fails(errno.ENODATA, os.getxattr, "f", "trusted.a"); fails(errno.EACCES, os.setxattr, "f", "user.a", b"2")
    fails(errno.EPERM, os.setxattr, "f", "security.a", b"2")`;
  expect(await python(script)).toBe("");
});

test("cp -a and tar carry them", async () => {
  const script = `
    touch $A/f; python3 -c 'import os; os.setxattr("'$A'/f", "user.origin", b"here")'
    cp -a $A/f $A/copy; mkdir $A/out; tar -C $A --xattrs -c f | tar -C $A/out --xattrs -x
    python3 -c 'import os, sys; print(*(os.getxattr(path, "user.origin") for path in sys.argv[1:]))' $B/copy $B/out/f`;
  expect(await sh(script)).toBe("b'here' b'here'\n");
});
