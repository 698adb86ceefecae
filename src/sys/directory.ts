/** A disk: a directory of flat files, locked against other users. */
import { constants, type FileHandle, mkdir, open, readdir, realpath, stat, statfs } from "node:fs/promises";
import { dirname, join } from "node:path";
import { assert, Fault } from "../core/errors.ts";
import type { Disk, DiskFile, DiskSpace } from "./disk.ts";
import { diskFault, type FileContext, orDiskFault, SystemFile } from "./file.ts";
import { declare, ERRNO, flock, LOCK_EX, LOCK_NB } from "./libc.ts";

const DIRECTORY_MODE = 0o700;
const FILE_MODE = 0o600;
const POSIX_FADV_RANDOM = 1;

const fadvise = declare("int posix_fadvise(int fd, long position, long length, int advice)");

export async function openDirectory(path: string, context: FileContext, onClosed: () => void): Promise<Disk> {
  await orDiskFault("create the directory", path, makeDurably(path));
  const handle = await orDiskFault("open", path, open(path, constants.O_RDONLY | constants.O_DIRECTORY));
  // The lock is on the directory itself, so there is no lock file to delete by mistake. It ends with the process.
  const locked = flock(handle.fd, LOCK_EX | LOCK_NB);
  if (locked === 0) return new Directory(path, handle, context, onClosed);
  await handle.close();
  if (locked !== -ERRNO.EWOULDBLOCK) throw diskFault("lock", path, locked);
  throw new Fault("InUse", `another server is using ${path}: stop it, or give this one a directory of its own`);
}

/** Flushes all parents on the device, since whoever created them may not have. */
async function makeDurably(path: string): Promise<void> {
  await mkdir(path, { recursive: true, mode: DIRECTORY_MODE });
  const { dev } = await stat(path);
  for (let child = await realpath(path); child !== "/"; child = dirname(child)) {
    const parent = dirname(child);
    if ((await stat(parent)).dev !== dev) return;
    const handle = await open(parent).catch((error: NodeJS.ErrnoException) => {
      if (error.code !== "EACCES") throw error;
    });
    await handle?.sync().finally(() => handle.close());
  }
}

class Directory implements Disk {
  readonly path: string;
  private readonly handle: FileHandle;
  private readonly context: FileContext;
  private readonly onClosed: () => void;
  /** Those that are open, and those being opened. */
  private readonly files = new Set<Promise<DiskFile>>();
  private closing: Promise<void> | undefined;

  constructor(path: string, handle: FileHandle, context: FileContext, onClosed: () => void) {
    this.path = path;
    this.handle = handle;
    this.context = context;
    this.onClosed = onClosed;
  }

  async open(name: string, use?: "journal"): Promise<DiskFile> {
    assert(!name.includes("/"), "a disk has no subdirectories");
    if (this.closing) throw new Fault("DiskFailed", `${this.path} has been closed`);
    const path = join(this.path, name);
    const forget = (): void => {
      this.files.delete(file);
    };
    const file = orDiskFault("open", path, this.openFile(path, use === "journal", forget));
    this.files.add(file);
    file.catch(forget);
    return file;
  }

  async list(): Promise<string[]> {
    return (await orDiskFault("list", this.path, readdir(this.path))).sort();
  }

  async space(): Promise<DiskSpace> {
    const { bsize, blocks, bavail } = await orDiskFault("measure", this.path, statfs(this.path));
    return { capacity: blocks * bsize, available: bavail * bsize };
  }

  close(): Promise<void> {
    this.closing ??= this.closeAll().finally(this.onClosed);
    return this.closing;
  }

  private async openFile(path: string, synchronous: boolean, onClosed: () => void): Promise<DiskFile> {
    const flags = constants.O_RDWR | constants.O_CREAT | (synchronous ? constants.O_DSYNC : 0);
    const cached = await open(path, flags, FILE_MODE);
    try {
      // A killed process leaves unflushed pages behind. Recovery reads them, and must be able to rely on them.
      await cached.sync();
      await this.handle.sync();
      // Reading ahead would fetch other chunks' blocks, and tie their pages to this one's in large folios.
      fadvise(cached.fd, 0, 0, POSIX_FADV_RANDOM);
      const { size } = await cached.stat();
      const direct = await open(path, flags | constants.O_DIRECT).catch((error: NodeJS.ErrnoException) => {
        if (error.code !== "EINVAL") throw error;
        return undefined;
      });
      return new SystemFile(this.context, path, { cached, direct, synchronous }, size, onClosed);
    } catch (error) {
      await cached.close();
      throw error;
    }
  }

  /** The lock goes last, so that the next owner never sees a write of ours land. */
  private async closeAll(): Promise<void> {
    await Promise.allSettled([...this.files].map(async (file) => (await file).close()));
    await this.handle.close();
  }
}
