import { expect, test } from "vitest";
import { until, untilPrinted } from "../e2e/harness.ts";
import { complaints, startPython } from "./python.ts";
import { twoMounts } from "./two-mounts.ts";

const { python, box } = twoMounts();

const HELPERS = `
      import struct
      from fcntl import F_RDLCK, F_WRLCK, F_UNLCK, LOCK_EX, LOCK_SH, LOCK_UN, LOCK_NB, flock
      GETLK, SETLK, SETLKW, OFD_GETLK, OFD_SETLK = fcntl.F_GETLK, fcntl.F_SETLK, fcntl.F_SETLKW, 36, 37
      def rw(path): return os.open(path, os.O_CREAT | os.O_RDWR)
      def lk(fd, command, kind, start=0, length=0):
          kind, _, *rest = struct.unpack("hhqqi4x", fcntl.fcntl(fd, command, struct.pack("hhqqi4x", kind, 0, start, length, 0)))
          return (kind, *rest)
      def fork(work):
          if pid := os.fork(): return pid
          try: work(); os._exit(0)
          except BaseException: sys.excepthook(*sys.exc_info()); os._exit(1)
      def join(*pids): same([os.waitpid(pid, 0)[1] for pid in pids], [0] * len(pids))
      def holding(take):
          ready, tell = os.pipe()
          pid = fork(lambda: (take(), os.write(tell, b"."), time.sleep(100)))
          os.close(tell); same(os.read(ready, 1), b".")
          return pid
      def kill(pid): os.kill(pid, signal.SIGKILL); os.waitpid(pid, 0)`;

test.each(
  Object.entries({
    "flock excludes other mounts, lasts until the last duplicate closes, and ignores fcntl locks": `
      a, b = rw(A + "/f"), rw(B + "/f")
      flock(a, LOCK_SH); flock(b, LOCK_SH); flock(b, LOCK_UN); flock(a, LOCK_EX)
      for fd in [b, rw(A + "/f")]: fails(errno.EAGAIN, flock, fd, LOCK_SH | LOCK_NB)
      lk(b, SETLK, F_WRLCK)
      copy = os.dup(a); os.close(a); join(fork(lambda: os.close(copy)))
      fails(errno.EAGAIN, flock, b, LOCK_SH | LOCK_NB)
      os.close(copy); flock(b, LOCK_EX)
      os.close(b); flock(rw(B + "/f"), LOCK_EX | LOCK_NB)`,
    "ranges split and merge, up to the last offset": `
      a, b, far = rw(A + "/f"), rw(B + "/f"), 2 ** 63 - 11
      lk(a, SETLK, F_WRLCK, 0, 10); lk(a, SETLK, F_WRLCK, 10, 10); lk(a, SETLK, F_RDLCK, far, 1)
      same(lk(b, GETLK, F_RDLCK), (F_WRLCK, 0, 20, 0))
      lk(a, SETLK, F_UNLCK, 5, 3); lk(b, SETLK, F_WRLCK, 5, 3)
      same(lk(b, GETLK, F_RDLCK, 5), (F_WRLCK, 8, 12, 0))
      same(lk(b, GETLK, F_WRLCK, 20), (F_RDLCK, far, 1, 0))
      lk(b, SETLK, F_WRLCK, far + 1); fails(errno.EAGAIN, lk, b, SETLK, F_WRLCK, far, 1)
      same(lk(a, GETLK, F_WRLCK, 0, 5)[0], F_UNLCK)
      join(fork(lambda: same(lk(a, GETLK, F_WRLCK, 0, 5), (F_WRLCK, 0, 5, os.getppid()))))`,
    "any close ends a process's locks, and only the last one those of an open file": `
      a, b = rw(A + "/f"), rw(B + "/f")
      lk(a, SETLK, F_WRLCK); join(fork(lambda: os.close(a)))
      fails(errno.EAGAIN, lk, b, SETLK, F_RDLCK)
      get(A + "/f"); same(lk(b, GETLK, F_WRLCK)[0], F_UNLCK)
      lk(a, OFD_SETLK, F_WRLCK); get(A + "/f"); os.close(os.dup(a))
      for fd in [b, rw(A + "/f")]: fails(errno.EAGAIN, lk, fd, OFD_SETLK, F_RDLCK)
      os.close(a); lk(b, SETLKW, F_WRLCK)`,
    "a process that is killed leaves no lock, held or wanted": `
      for i, take in enumerate([lambda fd: flock(fd, LOCK_SH), lambda fd: lk(fd, SETLKW, F_RDLCK)]):
          path, both = f"/{i}", lambda fd: (flock(fd, LOCK_EX), lk(fd, SETLKW, F_WRLCK))
          put(A + path, b"")
          holder = holding(lambda: take(os.open(A + path, os.O_RDONLY)))
          waiter = fork(lambda: both(rw(B + path)))
          time.sleep(0.2); kill(waiter); kill(holder); both(rw(A + path))`,
    "a signal interrupts a wait": `
      class Rang(Exception): pass
      def ring(*_): raise Rang
      signal.signal(signal.SIGALRM, ring)
      a, b = rw(A + "/f"), rw(B + "/f")
      flock(a, LOCK_EX); began = time.monotonic(); signal.setitimer(signal.ITIMER_REAL, 0.2)
      try: flock(b, LOCK_EX); assert False
      except Rang: assert time.monotonic() - began < 4
      flock(a, LOCK_UN); flock(rw(A + "/f"), LOCK_EX | LOCK_NB)`,
    "a deadlock across mounts and files fails one of its waits": `
      (ready, tell), (wait, go) = os.pipe(), os.pipe()
      def cross(view, first, second):
          lk(rw(view + first), SETLK, F_WRLCK); os.write(tell, b"."); os.read(wait, 1)
          try: lk(rw(view + second), SETLKW, F_WRLCK)
          except OSError as error: os._exit(error.errno)
      pids = [fork(lambda: cross(A, "/f", "/g")), fork(lambda: cross(B, "/g", "/f"))]
      os.read(ready, 1); os.read(ready, 1); os.write(go, b"..")
      same(sorted(os.waitpid(pid, 0)[1] >> 8 for pid in pids), [0, errno.EDEADLK])`,
    "a lock carries data and length from one holder to the next, through mappings too": `
      put(A + "/f", bytes(8))
      def count(view, mapped):
          fd = rw(view + "/f"); memory = mmap.mmap(fd, 8)
          for _ in range(25):
              flock(fd, LOCK_EX)
              seen, = struct.unpack("q", memory[:] if mapped else os.pread(fd, 8, 0))
              same(os.fstat(fd).st_size, 8 + seen)
              os.pwrite(fd, b"x", 8 + seen)
              if mapped: memory[:] = struct.pack("q", seen + 1)
              else: os.pwrite(fd, struct.pack("q", seen + 1), 0)
              flock(fd, LOCK_UN)
      join(*[fork(lambda: count(view, mapped)) for view in [A, B] for mapped in [False, True]])
      same(get(A + "/f"), struct.pack("q", 100) + b"x" * 100)`,
    "a lock is granted although the process that drops pages is killed at work": `
      def droppers():
          for pid in filter(str.isdigit, os.listdir("/proc")):
              try:
                  parent = get(f"/proc/{pid}/stat").rsplit(b")", 1)[1].split()[1].decode()
                  if b"dropper-main" in get(f"/proc/{pid}/cmdline") and os.path.dirname(A).encode() in get(f"/proc/{parent}/cmdline").split(b"\\0"): yield int(pid)
              except OSError: pass
      a, b = rw(A + "/f"), rw(B + "/f")
      flock(a, LOCK_SH); dropper, = droppers()
      os.kill(dropper, signal.SIGSTOP); threading.Timer(0.5, os.kill, [dropper, signal.SIGKILL]).start()
      flock(a, LOCK_EX)`,
    "the first call after a lock sees the end of a file whose last page was cached": `
      a, b, (out, into) = rw(A + "/f"), rw(B + "/f"), os.pipe()
      ends = [lambda: os.lseek(a, 0, os.SEEK_END), lambda: len(os.pread(a, 9000, 0)),
              lambda: os.fstat(a) and os.sendfile(into, a, 0, 9000)]
      for i, end in enumerate(ends * 2):
          flock(b, LOCK_EX); os.write(b, b"x" * 100); flock(b, LOCK_UN)
          flock(a, LOCK_SH); same(end(), 100 * i + 100); os.pread(a, 9000, 0); flock(a, LOCK_UN)`,
    "SQLite loses no row to writers on two mounts": `
      import sqlite3
      def connect(view): return sqlite3.connect(view + "/db", timeout=120, isolation_level=None)
      def insert(view):
          db = connect(view)
          for _ in range(15):
              db.execute("begin immediate")
              db.execute("insert into t select count(*), randomblob(3000) from t")
              db.execute("commit")
      join(fork(lambda: connect(A).execute("create table t (n integer primary key, body)")))
      join(*[fork(lambda: insert(view)) for view in [A, B, A, B]])
      for view in [A, B]:
          same(connect(view).execute("pragma integrity_check").fetchall(), [("ok",)])
          same(connect(view).execute("select count(*), max(n) from t").fetchall(), [(60, 59)])`,
    "appends from two mounts are whole, and all there": `
      def append(view, name, mode, size, count):
          fd = os.open(view + "/f", os.O_CREAT | mode)
          fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
          for i in range(count):
              os.write(fd, (b"%s %d " % (name, i)).ljust(size, name) + b"\\n")
              if i % 20 == 0: time.sleep(0.005)
      kinds = [(os.O_RDWR | os.O_APPEND, 99, 800), (os.O_WRONLY, 700, 800), (os.O_WRONLY | os.O_APPEND, 2500000, 2)]
      jobs = [(view, bytes([97 + 3 * v + k]), *kind) for v, view in enumerate([A, B]) for k, kind in enumerate(kinds)]
      join(*[fork(lambda: append(*job)) for job in jobs])
      lines = get(A + "/f").splitlines()
      same(len(lines), sum(job[-1] for job in jobs))
      for _, name, _, size, count in jobs:
          same([line for line in lines if line[:1] == name], [(b"%s %d " % (name, i)).ljust(size, name) for i in range(count)])`,
    "a log that another mount truncates goes on from its start": `
      fd = os.open(A + "/f", os.O_CREAT | os.O_APPEND | os.O_WRONLY)
      for cut in [lambda: os.truncate(B + "/f", 0), lambda: put(B + "/f", b"")]:
          os.write(fd, b"before"); cut(); os.write(fd, b"after"); os.fsync(fd)
          same(get(B + "/f"), b"after")`,
  }),
)("%s", async (_, script) => {
  expect(await python(HELPERS + script)).toBe("");
});

test("a mount that is killed while it drops pages dies, and frees its programs", async () => {
  await box().mount("c");
  const mount = (await box().status()).nodes.filter(({ role }) => role === "mount");
  const pid = Number(
    await box().sh(
      `grep -l "${box().path("c")}" ${mount.map(({ pid }) => `/proc/${pid}/cmdline`).join(" ")} | cut -d/ -f3`,
    ),
  );
  const script = `${HELPERS}
      put(A + "/busy", bytes(8 << 20))
      elsewhere, fd = rw(A + "/busy"), rw(B + "/busy")
      def until_cut_off(work):
          try:
              while True: work()
          except OSError: pass
      flock(fd, LOCK_SH)
      readers = [fork(lambda: until_cut_off(lambda: os.pread(fd, 8 << 20, 0))) for _ in range(2)]
      print("busy")
      until_cut_off(lambda: flock(fd, LOCK_SH))
      for reader in readers: kill(reader)`;
  const running = startPython(box(), script, [box().path("a"), box().path("c")]);
  await untilPrinted(running, "busy");
  await box().sh("sleep 0.3");
  process.kill(pid, "SIGKILL");
  expect(await complaints(running)).toBe("");
  await until(
    "its threads are gone",
    async () => Number(await box().sh(`ls /proc/${pid}/task 2>/dev/null | wc -l`)) <= 1,
  );
});
