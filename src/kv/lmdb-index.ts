import { statfs } from "node:fs/promises";
import { constants } from "node:os";
import { open, type RootDatabase } from "lmdb";
import { fromByteString, MiB, toByteString } from "../core/bytes.ts";
import { Fault } from "../core/errors.ts";
import type { IndexEntry, IndexStore } from "./index-store.ts";

const { EIO, ENOSPC } = constants.errno;
const NEARLY_FULL_BYTES = 64 * MiB;

/** `dir` is created at first use, so a disk that the engine refuses is left as it was. */
export function openLmdbIndex(dir: string): IndexStore {
  let opened: RootDatabase<Buffer, Buffer> | undefined;

  function using<T>(action: (db: RootDatabase<Buffer, Buffer>) => T): T {
    try {
      opened ??= open<Buffer, Buffer>({
        path: dir,
        noSubdir: false,
        keyEncoding: "binary",
        encoding: "binary",
        // Otherwise a commit resolves before its flush.
        overlappingSync: false,
        // Otherwise a failed commit also rejects a promise that nobody holds.
        eventTurnBatching: false,
      });
      return action(opened);
    } catch (error) {
      throw indexFault(dir, error);
    }
  }

  return {
    get: (key) => using((db) => db.getBinary(fromByteString(key))),

    range: (start, end, limit) =>
      using((db) => {
        const entries: IndexEntry[] = [];
        for (const { key, value } of db.getRange({ start: fromByteString(start), end: fromByteString(end), limit })) {
          entries.push({ key: toByteString(key), value });
        }
        return entries;
      }),

    async write(batch) {
      const committed = using((db) =>
        db.batch(() => {
          for (const { key, value } of batch) {
            if (value === undefined) db.remove(fromByteString(key));
            else db.put(fromByteString(key), value);
          }
        }),
      );
      try {
        await committed;
      } catch (error) {
        const { commitError } = error as { commitError?: Promise<never> };
        const cause = (await commitError?.catch((reason: unknown) => reason)) ?? error;
        // LMDB reports a write that a full device cut short as an I/O error.
        if ((cause as { code?: number }).code === EIO && (await isNearlyFull(dir))) throw noSpace(dir);
        throw indexFault(dir, cause);
      }
    },

    close: async () => opened?.close(),
  };
}

function isNearlyFull(dir: string): Promise<boolean> {
  return statfs(dir).then(
    ({ bavail, bsize }) => bavail * bsize < NEARLY_FULL_BYTES,
    () => false,
  );
}

function noSpace(dir: string): Fault {
  return new Fault("NoSpace", `no space is left for the index in ${dir}: free some on its device`);
}

function indexFault(dir: string, error: unknown): Fault {
  const { code, message } = error as { code?: number | string; message: string };
  if (code === ENOSPC || code === "ENOSPC") return noSpace(dir);
  return new Fault("DiskFailed", `the index in ${dir} failed (${message}): check the device, or replace it`);
}
