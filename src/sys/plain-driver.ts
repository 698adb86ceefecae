/** The driver for where io_uring is forbidden: Node's thread pool. */
import { fdatasync, read, writev } from "node:fs";
import type { Done, Driver } from "./driver.ts";
import { checked, declare, ERRNO } from "./libc.ts";

const fallocate = declare("int fallocate(int fd, int mode, long position, long length)");

/** koffi refuses more than a few hundred asynchronous calls at once, so allocations take turns. */
let lastAllocation = Promise.resolve();

function reportTo(done: Done): (error: NodeJS.ErrnoException | null, length?: number) => void {
  return (error, length = 0) => done(error ? (error.errno ?? -ERRNO.EIO) : length);
}

export const PLAIN_DRIVER: Driver = {
  name: "plain",
  read: (fd, into, position, done) => read(fd, into, 0, into.length, position, reportTo(done)),
  writev: (fd, parts, position, done) => writev(fd, parts, position, reportTo(done)),
  fdatasync: (fd, done) => fdatasync(fd, reportTo(done)),
  fallocate(fd, mode, position, length, done) {
    const start = (): Promise<number> =>
      new Promise((resolve, reject) => {
        fallocate.async(fd, mode, position, length, (error: unknown, result: number) =>
          error ? reject(error) : resolve(checked(result)),
        );
      });
    lastAllocation = lastAllocation.then(start).then(done);
  },
  close() {},
};
