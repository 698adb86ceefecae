import { copyFileSync, fstatSync, ftruncateSync, writeSync } from "node:fs";
import { pino } from "pino";
import { MiB } from "../core/bytes.ts";
import type { Log } from "../core/log.ts";

export const MAX_LOG_SIZE = 4 * MiB;

/**
 * Logs JSON lines to `fd`. If that is the file `path`, opened to append, its content moves to `path`.1 whenever
 * it is full. It is copied and cut, not renamed, because it is also the stderr that a crash is printed to.
 */
export function openLog(fd: number, path?: string): Log {
  const write = (line: string): void => {
    try {
      if (path !== undefined && fstatSync(fd).size >= MAX_LOG_SIZE) rotate(fd, path);
      writeSync(fd, line);
    } catch {
      // A full disk or a closed terminal must not stop a service.
    }
  };
  return pino({ base: { pid: process.pid }, timestamp: pino.stdTimeFunctions.isoTime }, { write });
}

function rotate(fd: number, path: string): void {
  try {
    copyFileSync(path, `${path}.1`);
  } finally {
    ftruncateSync(fd);
  }
}
