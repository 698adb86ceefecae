/** Each script runs well inside the second for which the kernel trusts its caches, many times over. */
import { expect, test } from "vitest";
import { twoMounts } from "./two-mounts.ts";

const { python } = twoMounts();

test.each(
  Object.entries({
    "content of the same size and time": `
      put(A + "/f", b"0" * 9000)
      for i in range(1, 10):
          get(B + "/f")
          put(A + "/f", b"%d" % i * 9000, "r+b")
          os.utime(A + "/f", (1, 1))
          same(get(B + "/f"), b"%d" % i * 9000)`,
    "a directory that was replaced, to a call that changes what is in it": `
      changes = [os.unlink, lambda f: os.rename(f, f + "2"), lambda f: os.link(f, f + "2"), lambda f: os.truncate(f, 1),
                 lambda f: os.chmod(f, 0), lambda f: os.setxattr(f, "user.a", b""), lambda f: os.mkdir(f + "2"),
                 lambda f: os.symlink("f", f + "2"), lambda f: os.mkfifo(f + "2")]
      state = lambda d: (os.listdir(d), [(s.st_size, s.st_ctime_ns) for s in [os.fstat(os.open(f"{d}/{n}", 0)) for n in os.listdir(d) if n == "f"]])
      for i, change in enumerate(changes):
          for d in ["d", "new"]: os.mkdir(f"{A}/{d}{i}"); put(f"{A}/{d}{i}/f", b"data")
          os.stat(f"{B}/d{i}/f")
          os.rename(f"{A}/d{i}", f"{A}/old{i}"); os.rename(f"{A}/new{i}", f"{A}/d{i}")
          old, new = state(f"{A}/old{i}"), state(f"{A}/d{i}")
          change(f"{B}/d{i}/f")
          same((i, state(f"{A}/old{i}"), state(f"{A}/d{i}") != new), (i, old, True))`,
    "a directory that was moved, to a program inside it and to a rename": `
      for d in ["x", "x/d", "y", "z"]: os.mkdir(f"{A}/{d}")
      os.chdir(B + "/x/d"); put("f", b""); fd = os.open("f", 0)
      os.rename(A + "/x/d", A + "/y/d")
      os.mkdir("sub"); os.rename("f", "g"); os.link("g", "h"); os.unlink("h"); os.fchmod(fd, 0o600); os.chmod("sub", 0o700)
      os.close(fd); os.chdir("/")
      os.rename(B + "/y/d", B + "/z/d")
      same(sorted(os.listdir(A + "/z/d")), ["g", "sub"])`,
    "a name that was moved onto another and made again, to a rename between the two": `
      for make in [os.mkdir, os.mkfifo]:
          a, b = "/a" + make.__name__, "/b" + make.__name__
          make(A + a); os.stat(B + a)
          os.rename(A + a, A + b); make(A + a)
          second = os.stat(A + a).st_ino
          os.rename(B + a, B + b)
          same([(e.name, e.inode()) for e in os.scandir(A) if e.name.endswith(make.__name__)], [(b[1:], second)])`,
    "a new size, even without asking for it": `
      for size in [10, 9000, 5, 70000, 0, 4096]:
          put(A + "/f", b"x" * size)
          source, sink = os.open(B + "/f", os.O_RDONLY), os.memfd_create("sink")
          same(os.sendfile(sink, source, 0, 1 << 20), size)
          os.close(source)`,
    "what a writer has synced but not closed": `
      fd = os.open(A + "/f", os.O_CREAT | os.O_WRONLY)
      for i in range(10):
          os.pwrite(fd, b"%d" % i * 100, 0)
          os.fsync(fd)
          same(get(B + "/f"), b"%d" % i * 100)`,
    "what was written with O_SYNC or O_DSYNC": `
      for flag in [os.O_SYNC, os.O_DSYNC]:
          os.write(os.open(f"{A}/{flag}", os.O_CREAT | os.O_WRONLY | flag), b"data")
          same(get(f"{B}/{flag}"), b"data")`,
    "a file that was replaced, while the old one lives on": `
      for i in range(10):
          put(A + "/new", b"%d" % i)
          os.link(A + "/new", f"{A}/kept{i}")
          os.rename(A + "/new", A + "/f")
          same(get(B + "/f"), b"%d" % i)
          same(get(f"{B}/kept{i}"), b"%d" % i)`,
    "a name that came, and went": `
      for i in range(10):
          fails(errno.ENOENT, get, B + "/f")
          put(A + "/f", b"%d" % i)
          same(get(B + "/f"), b"%d" % i)
          os.rename(A + "/f", A + "/g") if i % 2 else os.unlink(A + "/f")`,
    "a directory that was replaced, with old names and new in it": `
      for i in range(12):
          os.makedirs(A + "/d/e")
          put(A + "/d/e/f", b"%d" % i)
          put(f"{A}/d/e/only{i}", b"")
          if i % 4 == 0: same(get(B + "/d/e/f"), b"%d" % i)
          if i % 4 == 1: get(f"{B}/d/e/only{i}")
          if i % 4 == 2: same(sorted(os.listdir(B + "/d/e")), ["f", f"only{i}"])
          if i % 4 == 3: put(B + "/d/e/made", b""); get(A + "/d/e/made")
          os.rename(A + "/d", f"{A}/old{i}")`,
    "a name that only the new directory has, once its old entry has expired": `
      os.mkdir(A + "/d"); put(A + "/d/f", b"old"); get(B + "/d/f")
      time.sleep(1.2)
      os.stat(B + "/d")
      os.unlink(A + "/d/f"); os.rename(A + "/d", A + "/old"); os.mkdir(A + "/d"); put(A + "/d/f", b"new")
      same(get(B + "/d/f"), b"new")`,
    "a symlink that was pointed elsewhere": `
      for i in range(10):
          os.mkdir(f"{A}/v{i}"); put(f"{A}/v{i}/f", b"%d" % i)
          os.symlink(f"v{i}", A + "/next"); os.rename(A + "/next", A + "/current")
          same(get(B + "/current/f"), b"%d" % i)`,
    "its files, from a working directory that was moved": `
      os.makedirs(A + "/0/d"); put(A + "/0/d/f", b"data")
      os.chdir(B + "/0/d")
      for i in range(5):
          os.rename(f"{A}/{i}", f"{A}/{i + 1}")
          same(get("f"), b"data")
          fails(errno.ENOENT, get, "missing")
          put(f"made{i}", b"")`,
    "an overwrite, though an appender opened the file first": `
      put(A + "/f", b"-" * 9000)
      for i in range(5):
          get(B + "/f"); put(A + "/f", b"%d" % i, "r+b")
          time.sleep(0.05); put(B + "/f", b"+", "ab")
          same(get(B + "/f"), b"%d" % i + b"-" * 8999 + b"+" * (i + 1))`,
    "the true end, when it appends": `
      for i in range(10):
          put([A, B][i % 2] + "/f", b"%d" % i, "ab")
      same([get(A + "/f"), get(B + "/f")], [b"0123456789"] * 2)`,
  }),
)("an open sees %s", async (_, script) => {
  expect(await python(script)).toBe("");
});

test("an unchanged file keeps its pages across opens, and a changed one does not", async () => {
  const script = `
    def cached():
        fd = os.open(B + "/f", os.O_RDONLY)
        view, pages = mmap.mmap(fd, 4096, access=mmap.ACCESS_COPY), ctypes.create_string_buffer(1)
        same(libc.mincore(ctypes.byref(ctypes.c_char.from_buffer(view)), 4096, pages), 0)
        os.close(fd)
        return pages.raw[0] & 1
    for content in [b"a", b"b"]:
        put(A + "/f", content * 4096)
        same(cached(), 0)
        # The writer's handle is released in the background, and until then no page is trusted.
        deadline = time.monotonic() + 30
        while not (get(B + "/f") and cached()): assert time.monotonic() < deadline`;
  expect(await python(script)).toBe("");
});

test("O_DIRECT reads bypass every cache", async () => {
  const script = `
    writer = os.open(A + "/f", os.O_CREAT | os.O_WRONLY | os.O_DSYNC)
    os.write(writer, b"-" * 8192)
    reader, into = os.open(B + "/f", os.O_RDONLY | os.O_DIRECT), mmap.mmap(-1, 4096)
    for i in range(10):
        get(B + "/f")
        os.pwrite(writer, b"%d" % i * 8192, 0)
        for offset in [0, 4096]:
            same((os.preadv(reader, [into], offset), into[:]), (4096, b"%d" % i * 4096))`;
  expect(await python(script)).toBe("");
});

test("programs that create one name on two mounts at once all get the same file", async () => {
  const script = `
    inodes, barrier = {A: [], B: []}, threading.Barrier(2, timeout=30)
    def create(view):
        for i in range(100):
            barrier.wait()
            fd = os.open(f"{view}/{i}", os.O_CREAT | os.O_WRONLY, 0o644)
            inodes[view].append(os.fstat(fd).st_ino)
            os.close(fd)
    thread = threading.Thread(target=create, args=[A]); thread.start(); create(B); thread.join()
    same(inodes[A], inodes[B])`;
  expect(await python(script)).toBe("");
});
