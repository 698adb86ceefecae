import { expect, test } from "vitest";
import { needsRoot } from "../e2e/harness.ts";
import { twoMounts } from "./two-mounts.ts";

const { python, sh } = twoMounts();

test.each(
  Object.entries({
    "a file that loses its name while open stays usable": `
      for remove in [lambda: os.unlink(A + "/f"), lambda: (put(A + "/g", b""), os.rename(A + "/g", A + "/f"))]:
          put(A + "/f", b"hello")
          fd = os.open(A + "/f", os.O_RDWR)
          remove()
          os.pwrite(fd, b" world", 5); os.fsync(fd); os.ftruncate(fd, 10); os.fchmod(fd, 0o600)
          os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
          same((os.pread(fd, 99, 0), os.fstat(fd).st_nlink), (b"hello worl", 0))
          same(get(f"/proc/self/fd/{fd}"), b"hello worl")
          os.close(fd)`,
    "names are bytes, up to 255 of them": `
      names = [b"\\xff\\xfe", b" ", b"a\\nb", b"-", b"...", b"\\\\", "é".encode(), b"x" * 255]
      for name in names: put(A.encode() + b"/" + name, name)
      same(sorted(os.listdir(B.encode())), sorted(names))
      same([get(B.encode() + b"/" + name) for name in names], names)
      fails(errno.ENAMETOOLONG, put, A + "/" + "x" * 256, b"")
      os.symlink(b"\\xff" * 4095, A + "/link")
      same(os.readlink(B.encode() + b"/link"), b"\\xff" * 4095)`,
    "a large directory lists each lasting name once while it changes, and offsets can be returned to": `
      put(A + "/f", b"")
      names = ["f"] + [f"{i:04}" + "x" * (i % 200) for i in range(2500)]
      for name in names[1:]: os.link(A + "/f", f"{A}/{name}")
      fd, buffer = os.open(B, os.O_RDONLY), ctypes.create_string_buffer(3000)
      def page():
          length, at, entries = libc.getdents64(fd, buffer, len(buffer)), 0, []
          while at < length:
              entries.append((buffer.raw[at + 19:].split(b"\\0")[0].decode(), int.from_bytes(buffer.raw[at + 8:at + 16], "little")))
              at += int.from_bytes(buffer.raw[at + 16:at + 18], "little")
          return entries
      seen = []
      while entries := page():
          seen += entries
          if entries[-1][0] in names: os.unlink(f"{B}/{entries[-1][0]}")
          os.mkdir(f"{A}/!{len(seen)}")
      same(sorted(name for name, _ in seen), sorted(names + [".", ".."]))
      for i in [2000, 0, 1, 1023, 1200]:
          os.lseek(fd, seen[i][1], 0)
          same(page()[0], seen[i + 1])
      os.lseek(fd, 0, 0)
      same(page()[2][0][0], "!")`,
    "rename can refuse to replace, and exchange": `
      rename = lambda flags: libc.renameat2(-100, f"{A}/x".encode(), -100, f"{A}/y".encode(), flags) and ctypes.get_errno()
      put(A + "/x", b"x"); os.mkdir(A + "/y"); put(A + "/y/f", b"f")
      same([rename(1), rename(2)], [errno.EEXIST, 0])
      for view in [A, B]: same([get(view + "/y"), get(view + "/x/f")], [b"x", b"f"])`,
    "a directory's attributes follow its changes at once": `
      def state(view): s = os.stat(view); return s.st_nlink, s.st_mtime_ns, s.st_mode
      states = [state(A)]
      for change in [lambda: os.mkdir(A + "/d"), lambda: os.chmod(A, 0o700), lambda: os.rmdir(A + "/d")]:
          time.sleep(0.01); change(); states.append(state(A))
      same((len(set(states)), states[-1]), (4, state(B)))`,
    "times keep their nanoseconds, before 1970 too, and outlast the close of earlier writes": `
      fd = os.open(A + "/f", os.O_CREAT | os.O_WRONLY)
      os.write(fd, b"data"); os.utime(fd, ns=(-1234567891, 2 ** 62 + 1)); os.close(fd)
      same((os.stat(B + "/f").st_atime_ns, os.stat(B + "/f").st_mtime_ns), (-1234567891, 2 ** 62 + 1))`,
    "shared mappings write at their own offsets, even on a file opened to append": `
      put(A + "/f", b"-" * 20000)
      fd = os.open(A + "/f", os.O_RDWR | os.O_APPEND)
      with mmap.mmap(fd, 0) as view: view[5000:5004] = b"data"; view.flush()
      os.write(fd, b"end"); os.close(fd)
      same(get(B + "/f"), b"-" * 5000 + b"data" + b"-" * 14996 + b"end")`,
    "large direct writes, appends and reads keep their order": `
      data, into = mmap.mmap(-1, 9 << 20), mmap.mmap(-1, 20 << 20)
      data[:] = os.urandom(len(data))
      for flag in [os.O_CREAT, os.O_APPEND]:
          fd = os.open(A + "/f", os.O_WRONLY | os.O_DIRECT | flag)
          same(os.write(fd, data), len(data)); os.close(fd)
      same(os.readv(os.open(B + "/f", os.O_RDONLY | os.O_DIRECT), [into]), 2 * len(data))
      assert into[:2 * len(data)] == data[:] * 2`,
    "truncation cuts, extends with zeros, and refuses absurd sizes": `
      put(A + "/f", b"x" * 10000); os.truncate(A + "/f", 3); os.truncate(A + "/f", 6)
      same(get(B + "/f"), b"xxx\\0\\0\\0")
      fd = os.open(A + "/f", os.O_RDWR)
      fails(errno.EFBIG, os.ftruncate, fd, 2 ** 62); fails(errno.EFBIG, os.pwrite, fd, b"x", 2 ** 62)
      os.close(os.open(A + "/f", os.O_RDONLY | os.O_TRUNC))
      same([get(A + "/f"), get(B + "/f")], [b"", b""])`,
    "FIFOs, statfs and syncing a directory work, and the rest is refused cleanly": `
      os.mkfifo(A + "/fifo"); assert stat.S_ISFIFO(os.stat(B + "/fifo").st_mode)
      fd = os.open(A + "/fifo", os.O_RDWR); os.unlink(A + "/fifo"); same(os.fstat(fd).st_nlink, 0)
      space = os.statvfs(A); assert 0 < space.f_bavail <= space.f_blocks and space.f_namemax == 255
      assert space.f_flag & os.ST_NOSUID and space.f_flag & os.ST_NODEV
      os.fsync(os.open(A, os.O_RDONLY))
      fd = os.open(A + "/f", os.O_CREAT | os.O_RDWR)
      os.posix_fallocate(fd, 0, 10000); same(os.fstat(fd).st_size, 10000)
      fails(errno.EOPNOTSUPP, os.open, A, os.O_TMPFILE | os.O_RDWR)`,
    "a storm of handled signals fails nothing": `
      signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(signal.ITIMER_REAL, 0.0003, 0.0003)
      for i in range(50):
          path = f"{A}/{i}".encode()
          fd = libc.creat(path, 0o644)
          same([fd > 0, libc.write(fd, b"data", 4), libc.fsync(fd), libc.close(fd)], [True, 4, 0, 0])
          same([libc.unlink(path), libc.mkdir(path, 0o755), libc.rmdir(path)], [0, 0, 0])
      signal.setitimer(signal.ITIMER_REAL, 0)`,
  }),
)("%s", async (_, script) => {
  expect(await python(script)).toBe("");
});

test("other users are held to the permission bits, and their writes drop setuid", async (context) => {
  needsRoot(context);
  const script = `
    os.chdir(A); os.chmod(".", 0o1777)
    for name, mode in [("secret", 0o600), ("write", 0o6777), ("truncate", 0o6777), ("open", 0o6777), ("chown", 0o6777)]:
        put(name, b"data"); os.chmod(name, mode)
    os.chown("chown", 5, 5)
    os.setgroups([]); os.setgid(4321); os.setuid(1234)
    fails(errno.EACCES, get, "secret"); fails(errno.EPERM, os.unlink, "secret")
    put("write", b"more", "ab"); os.truncate("truncate", 1); put("open", b""); put("own", b"")
    same([stat.S_IMODE(os.stat(name).st_mode) for name in ["write", "truncate", "open", "chown"]], [0o777] * 4)
    same((os.stat("own").st_uid, os.stat("own").st_gid), (1234, 4321))`;
  expect(await python(script)).toBe("");
});

test("tar and cp -a keep a tree's content and attributes, and its programs run", async () => {
  const listing = (tree) => sh(`cd ${tree}; find . -printf '%p %y %m %n %T@ %l\\n' | sort; cat d/f`);
  await sh(`
    mkdir -p tree/d/e; seq 1000 > tree/d/f; ln tree/d/f tree/hard; ln -s d/f tree/soft; cp /bin/echo tree
    chmod 751 tree/d; chmod 400 tree/hard; touch -hd 2001-02-03 tree/soft
    cp -a tree $A/copied; mkdir $A/extracted; tar -C tree --format=posix -c . | tar -C $A/extracted -xp`);
  for (const copy of ["copied", "extracted"]) expect(await listing(`$B/${copy}`)).toBe(await listing("tree"));
  expect(await sh("$B/copied/echo runs; rm -rf $B/*; ls $A")).toBe("runs\n");
});
