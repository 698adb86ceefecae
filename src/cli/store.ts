/** The cluster and this machine's own files behind one interface, so that a copy is written once. */
import type { Stats } from "node:fs";
import * as fs from "node:fs/promises";
import { faultOfErrno } from "../files/path-fault.ts";
import type { Source } from "./pump.ts";
import { absent } from "./remote.ts";
import { explain } from "./terminal.ts";

export type Facts = Pick<Stats, "ino" | "mode" | "isFile" | "isDirectory" | "isSymbolicLink">;

export interface StoredFile extends Source {
  write(bytes: Uint8Array): Promise<void>;
  close(): Promise<void>;
}

/** The part of the library's `Cluster` that copying needs. Paths are bytes, and failures are Faults. */
export interface Store {
  stat(path: Buffer): Promise<Facts>;
  lstat(path: Buffer): Promise<Facts>;
  readdir(path: Buffer): AsyncIterable<Facts & { readonly nameBytes: Buffer }>;
  open(path: Buffer, flags: "r" | "w" | "wx", mode?: number): Promise<StoredFile>;
  mkdir(path: Buffer, options: { mode: number }): Promise<void>;
  symlink(target: Buffer, path: Buffer): Promise<void>;
  readlink(path: Buffer, encoding: "buffer"): Promise<Buffer>;
  chmod(path: Buffer, mode: number): Promise<void>;
  rename(from: Buffer, to: Buffer): Promise<void>;
  rm(path: Buffer): Promise<void>;
}

export function childPath(directory: Buffer, name: Buffer | string): Buffer {
  const separator = directory.at(-1) === "/".charCodeAt(0) ? "" : "/";
  return Buffer.concat([directory, Buffer.from(separator), Buffer.from(name)]);
}

/** Calls on an open file do not name it in their errors. */
async function at<T>(path: Buffer, call: Promise<T>): Promise<T> {
  try {
    return await call;
  } catch (error) {
    const { code } = Object.assign(error as NodeJS.ErrnoException, { path: path.toString() });
    throw faultOfErrno(code, explain(error));
  }
}

export const LOCAL: Store = {
  stat: (path) => at(path, fs.stat(path)),
  lstat: (path) => at(path, fs.lstat(path)),
  async *readdir(path) {
    for (const nameBytes of await at(path, fs.readdir(path, "buffer"))) {
      // A name that has gone since is no longer part of the tree.
      const facts = await LOCAL.lstat(childPath(path, nameBytes)).catch(absent);
      if (facts !== undefined) yield Object.assign(facts, { nameBytes });
    }
  },
  async open(path, flags, mode) {
    const file = await at(path, fs.open(path, flags, mode));
    return {
      read: async (into) => (await at(path, file.read(into, 0, into.length, null))).bytesRead,
      write: (bytes) => at(path, file.writeFile(bytes)),
      close: () => at(path, file.close()),
    };
  },
  mkdir: (path, { mode }) => at(path, fs.mkdir(path, mode)).then(() => {}),
  symlink: (target, path) => at(path, fs.symlink(target, path)),
  readlink: (path) => at(path, fs.readlink(path, "buffer")),
  chmod: (path, mode) => at(path, fs.chmod(path, mode)),
  rename: (from, to) => at(to, fs.rename(from, to)),
  rm: (path) => at(path, fs.unlink(path)),
};
