/** Holes, mappings, direct I/O, and following a file that grows. */
import { expect, test } from "vitest";
import { twoMounts } from "./two-mounts.ts";

const { python } = twoMounts();

const HELPERS = `
      M, KEEP, PUNCH, COLLAPSE, ZERO = 1 << 20, 1, 2, 8, 16
      def rw(path, flags=0): return os.open(path, os.O_CREAT | os.O_RDWR | flags)
      def fallocate(fd, mode, offset, length):
          if libc.fallocate(fd, mode, ctypes.c_long(offset), ctypes.c_long(length)): raise OSError(ctypes.get_errno(), "")
      def extents(path):
          fd, found, at = os.open(path, os.O_RDONLY), [], 0
          while True:
              try: start = os.lseek(fd, at, os.SEEK_DATA)
              except OSError as error: same(error.errno, errno.ENXIO); return found
              at = os.lseek(fd, start, os.SEEK_HOLE); found.append((start, at))`;

test.each(
  Object.entries({
    "fallocate extends, zeroes and punches, and other mounts see it": `
      fd, model = rw(A + "/f"), bytearray(b"x" * 4 * M)
      os.write(fd, model); os.fsync(fd)
      for mode, offset, length in [(0, 0, 10), (KEEP, 0, 9 * M), (PUNCH | KEEP, M - 5, 2 * M + 10), (ZERO, 4 * M - 7, 20),
                                   (0, 5 * M, 1), (ZERO | KEEP, 100, 1), (PUNCH | KEEP, 5 * M, 1 << 50)]:
          same(get(B + "/f"), model)
          fallocate(fd, mode, offset, length)
          if not mode & KEEP: model = model.ljust(offset + length, b"\\0")
          if mode & (PUNCH | ZERO): model[offset:offset + length] = bytes(len(model[offset:offset + length]))
          same(get(A + "/f"), model)
      same(get(B + "/f"), model)
      same(extents(B + "/f"), [(0, M), (3 * M, 4 * M)])
      fails(errno.EOPNOTSUPP, fallocate, fd, COLLAPSE, 0, M)
      fails(errno.EFBIG, fallocate, fd, 0, 1 << 60, 1)
      for offset in [-1, len(model)]: fails(errno.ENXIO, os.lseek, fd, offset, os.SEEK_HOLE)`,
    "a sparse file of 2 TiB is copied, punched, truncated and removed": `
      fd, places = rw(A + "/f"), [0, 1 << 40, 2 << 40]
      for at in places: os.pwrite(fd, b"data", at)
      os.close(fd)
      subprocess.run(["cp", B + "/f", B + "/g"], check=True, timeout=60)
      same(extents(A + "/g"), [(at, at + 4) for at in places])
      fd = rw(A + "/g")
      same([os.pread(fd, 5, at) for at in places], [b"data\\0", b"data\\0", b"data"])
      fallocate(fd, PUNCH | KEEP, 2, (2 << 40) - 2)
      same((os.pread(fd, 4, 0), extents(B + "/g")), (b"da\\0\\0", [(0, 4), (2 << 40, (2 << 40) + 4)]))
      os.truncate(B + "/f", 3); same(get(A + "/f"), b"dat")
      os.unlink(A + "/g")`,
    "what only a mapping holds is no hole": `
      fd = rw(A + "/f"); os.ftruncate(fd, 3 * M)
      memory = mmap.mmap(fd, 3 * M); memory[M] = 1
      same(os.lseek(fd, 0, os.SEEK_DATA), M)`,
    "copy_file_range copies holes over data": `
      source, sink = rw(A + "/f"), rw(A + "/g")
      os.pwrite(source, b"data", 2 * M); os.ftruncate(source, 4 * M); os.write(sink, b"x" * 3 * M)
      at = 0
      while count := os.copy_file_range(source, sink, 8 * M, at, at + 1): at += count
      os.close(sink)
      for view in [A, B]: same(get(view + "/g"), b"x" + get(A + "/f"))`,
    "msync, munmap and exit each make a mapping's changes visible elsewhere": `
      libc.mmap.restype = ctypes.c_void_p
      put(A + "/f", bytes(3 * M))
      def change(byte):
          fd = rw(A + "/f")
          memory = ctypes.c_void_p(libc.mmap(None, 3 * M, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd, ctypes.c_long(0)))
          os.close(fd); ctypes.memset(memory.value + 5000, byte, 2 * M)
          return memory
      def shows(byte): same(get(B + "/f"), (bytes(5000) + bytes([byte]) * 2 * M).ljust(3 * M, b"\\0"))
      for i in range(1, 12, 3):
          same(libc.msync(change(i), 3 * M, 4), 0); shows(i)
          same(libc.munmap(change(i + 1), 3 * M), 0); shows(i + 1)
          if not os.fork(): change(i + 2); os._exit(0)
          os.wait(); shows(i + 2)`,
    "a file that is open to append can be read and mapped": `
      fd = rw(A + "/f", os.O_APPEND); os.write(fd, b"abc")
      memory = mmap.mmap(fd, 3); memory[0] = ord("x"); os.write(fd, b"def")
      same((os.pread(fd, 10, 0), memory[:], get(A + "/f")), (b"xbcdef", b"xbc", b"xbcdef"))
      put(B + "/f", b"g", "ab"); same(os.pread(fd, 10, 6), b"g")`,
    "the first call after an open sees the end of a file whose last page was cached": `
      out, into = os.pipe(); put(A + "/f", b"x"); size = 1
      at_end, spliced = lambda fd: os.lseek(fd, 0, os.SEEK_END), lambda fd: os.sendfile(into, fd, 0, 9000)
      for pause in [0, 1.1]:
          for flags, end in [(os.O_WRONLY, at_end), (os.O_RDONLY, at_end), (os.O_RDONLY, spliced)]:
              get(A + "/f"); put(B + "/f", b"x", "ab"); size += 1; time.sleep(pause)
              fd = os.open(A + "/f", flags); same(end(fd), size); os.close(fd)`,
    "O_DIRECT writes and appends agree with the cache": `
      block = mmap.mmap(-1, 3 * M); block[:] = os.urandom(3 * M)
      put(A + "/f", b"x" * 8192); cached = rw(A + "/f"); os.read(cached, 8192)
      os.pwrite(rw(A + "/f", os.O_DIRECT), block, 4096)
      same(os.pread(cached, 8192, 0), b"x" * 4096 + block[:4096])
      fd = rw(A + "/f", os.O_DIRECT | os.O_APPEND); os.write(fd, block); os.close(fd)
      for view in [A, B]: same(get(view + "/f"), b"x" * 4096 + block[:] * 2)`,
  }),
)("%s", async (_, script) => {
  expect(await python(HELPERS + script)).toBe("");
});

test.each([
  ["plain writes", "[(A, os.O_WRONLY)]"],
  ["appends from both mounts", "[(A, os.O_WRONLY | os.O_APPEND), (B, os.O_RDWR | os.O_APPEND)]"],
])("readers that follow %s get just what the file comes to hold", async (_, writers) => {
  const script = `
      put(A + "/f", b"")
      writers, sizes = ${writers}, [1 + i * 997 % 5000 for i in range(150)]
      total = len(writers) * sum(sizes)
      def write(view, flags):
          fd = os.open(view + "/f", flags)
          for size in sizes: os.write(fd, os.urandom(size).replace(b"\\0", b"1")); os.fsync(fd)
      def follow(view, asks):
          fd, seen = os.open(view + "/f", os.O_RDONLY), b""
          while len(seen) < total:
              # One makes the kernel fetch the length at once, while the other reads on.
              if asks: same(libc.statx(fd, b"", 0x3000, 0x200, ctypes.create_string_buffer(256)), 0)
              seen += os.read(fd, 65536 if asks else 1)
              if not asks: seen += os.read(fd, 4096); os.sched_yield()
              assert 0 not in seen[-70000:], f"zeros at {seen.index(0)}"
          same(seen, get(view + "/f"))
      import multiprocessing
      jobs = [(follow, (B, True)), (follow, (B, False))] + [(write, each) for each in writers]
      programs = [multiprocessing.get_context("fork").Process(target=work, args=args) for work, args in jobs]
      for program in programs: program.start()
      for program in programs: program.join()`;
  expect(await python(script)).toBe("");
});
