import { constants } from "node:os";
import { open, type RootDatabase } from "lmdb";
import { fromByteString, toByteString } from "../core/bytes.ts";
import { Fault } from "../core/errors.ts";
import type { IndexEntry, IndexStore } from "./index-store.ts";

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
        throw indexFault(dir, (await commitError?.catch((cause: unknown) => cause)) ?? error);
      }
    },

    close: async () => opened?.close(),
  };
}

function indexFault(dir: string, error: unknown): Fault {
  const { code, message } = error as { code?: number | string; message: string };
  if (code === constants.errno.ENOSPC || code === "ENOSPC") {
    return new Fault("NoSpace", `no space is left for the index in ${dir}: free some on its device`);
  }
  return new Fault("DiskFailed", `the index in ${dir} failed (${message}): check the device, or replace it`);
}
