export type DriverName = "uring" | "plain";

/** Takes what the system call returned, or -errno. Never runs before the call that started it returns. */
export type Done = (result: number) => void;

/** Carries out, off the loop, the system calls that can wait for a device. Reads and writes may be short. */
export interface Driver {
  readonly name: DriverName;
  read(fd: number, into: Uint8Array, position: number, done: Done): void;
  /** At most IOV_MAX parts. */
  writev(fd: number, parts: readonly Uint8Array[], position: number, done: Done): void;
  fdatasync(fd: number, done: Done): void;
  fallocate(fd: number, mode: number, position: number, length: number, done: Done): void;
  /** Once, when nothing is under way. */
  close(): void;
}
