/** Usage, layouts, quotas and the trash, by path. The library's `Cluster` has these calls, and so has a mount. */
import { type ByteString, decodeUtf8, fromByteString } from "../core/bytes.ts";
import { Fault } from "../core/errors.ts";
import type { DirectoryLayout, InodeType } from "../protocol/meta.ts";
import { MAX_TRASH_MS, type Usage } from "../protocol/trees.ts";
import { checkInteger, checkOptions, checkTime, type Path, pathBytes } from "./arguments.ts";
import * as errands from "./errands.ts";
import { naming } from "./path-fault.ts";
import { joinPath } from "./stats.ts";

const MAX_U32 = 2 ** 32 - 1;

/** Where errands are performed. */
export interface Site {
  /** On what the path leads to, through symlinks. */
  run<Request, Response>(
    path: ByteString,
    errand: errands.Errand<Request, Response>,
    request: Request,
  ): Promise<Response>;
  /** For a path that need not exist: the top of its file system, and the way from there. */
  locate(path: ByteString): Promise<{ readonly top: ByteString; readonly way: ByteString }>;
}

export interface QuotaReport {
  /** Of the directory that it is set on. */
  readonly ino: number;
  /** Null where there is none. */
  readonly limit: { readonly bytes: number | null; readonly inodes: number | null };
  readonly used: Usage;
}

/** A deleted name. A directory's `bytes` and `inodes` count all that went with it. */
export interface TrashEntry extends Usage {
  /** Decoded as UTF-8, with U+FFFD for bytes that are not. */
  readonly path: string;
  readonly pathBytes: Buffer;
  readonly ino: number;
  readonly type: InodeType;
  readonly uid: number;
  readonly deleted: Date;
  /** Null for a directory that stays only for the sake of what was in it. */
  readonly expires: Date | null;
}

export interface TrashListing {
  /** Oldest first. */
  readonly entries: TrashEntry[];
  /** How many older ones did not fit. */
  readonly omitted: number;
}

export interface RestoreOptions {
  /** Another path to put it at. Its directory must exist. */
  readonly to?: Path;
  /** Chooses among several that had the path. By default, the last one deleted. */
  readonly ino?: number;
  /** Brings back all that was deleted in the directory since then. It may itself still be there. */
  readonly since?: Date | number;
}

export interface RestoreReport {
  /** How many names came back. */
  readonly restored: number;
  /** How many could not, and stay in the trash. */
  readonly refused: number;
  readonly firstRefusal: { readonly path: string; readonly message: string } | undefined;
  /** How many other names were deleted in its directories, earlier or by other programs. */
  readonly passedOver: number;
}

export class Steward {
  readonly #site: Site;

  constructor(site: Site) {
    this.#site = site;
  }

  /** What lies in a directory at any depth, without a walk. Bytes are files' lengths. */
  usage(path: Path): Promise<Usage> {
    return naming("measure", [path], () => this.#site.run(pathBytes(path), errands.measure, undefined));
  }

  /** How a file is striped, or what a directory hands down to new files. */
  layout(path: Path): Promise<DirectoryLayout> {
    return naming("read the layout of", [path], async () => {
      const { layout } = await this.#describe(path);
      if (layout === undefined) throw new Fault("Invalid", "only files and directories have one");
      return { table: layout.table, chunkSize: layout.chunkSize, stripe: layout.stripe };
    });
  }

  /** For what is made in the directory from now on. What is left out stays as it is. */
  setLayout(path: Path, layout: Partial<DirectoryLayout>): Promise<void> {
    return naming("set the layout of", [path], () => {
      for (const [name, value] of Object.entries(checkOptions(layout, "table", "chunkSize", "stripe"))) {
        if (value !== undefined) checkInteger(name, value, MAX_U32);
      }
      return this.#site.run(pathBytes(path), errands.setLayout, layout);
    });
  }

  /** All that hold at the path, nearest first. */
  quotas(path: Path): Promise<QuotaReport[]> {
    return naming("read the quotas of", [path], async () =>
      (await this.#describe(path)).quotas.map(({ directory, limit: { bytes = null, inodes = null }, used }) => ({
        ino: directory,
        limit: { bytes, inodes },
        used,
      })),
    );
  }

  /** Null lifts a limit. What is left out stays as it is. */
  setQuota(path: Path, limits: { bytes?: number | null; inodes?: number | null }): Promise<void> {
    return naming("set the quota of", [path], () => {
      checkOptions(limits, "bytes", "inodes");
      const [bytes, inodes] = (["bytes", "inodes"] as const).map((name) => {
        const limit = limits[name];
        return limit === undefined ? undefined : { value: limit === null ? undefined : checkInteger(name, limit) };
      });
      return this.#site.run(pathBytes(path), errands.setQuota, { bytes, inodes });
    });
  }

  /** How long the trash keeps what is deleted there. */
  trashTime(path: Path): Promise<{ ms: number; inherited: boolean }> {
    return naming("read the trash time of", [path], async () => {
      const { trashMs, inheritsTrash } = await this.#describe(path);
      return { ms: trashMs, inherited: inheritsTrash };
    });
  }

  /** Zero turns the trash off, and null lets the parent decide. */
  setTrashTime(path: Path, ms: number | null): Promise<void> {
    return naming("set the trash time of", [path], () => {
      const request = { ms: ms === null ? undefined : checkInteger("the time in milliseconds", ms, MAX_TRASH_MS) };
      return this.#site.run(pathBytes(path), errands.setTrashTime, request);
    });
  }

  /** What was deleted at or below the path. Unless `each`, what went with a directory counts as part of it. */
  listTrash(path: Path = "/", options: { each?: boolean } = {}): Promise<TrashListing> {
    return naming("list the trash of", [path], async () => {
      const each = Boolean(checkOptions(options, "each").each);
      const { top, way } = await this.#site.locate(pathBytes(path));
      const { items, omitted } = await this.#site.run(top, errands.listTrash, { path: way, each });
      const entries = items.map(({ path: below, inode, type, holds, uid, removedAt, keptUntil }): TrashEntry => {
        const bytes = fromByteString(joinPath(top, below));
        const times = { deleted: new Date(removedAt), expires: keptUntil === 0 ? null : new Date(keptUntil) };
        return { path: bytes.toString(), pathBytes: bytes, ino: inode, type, uid, ...holds, ...times };
      });
      return { entries, omitted };
    });
  }

  /** A directory comes back with all that the same program deleted in it. Nothing is ever replaced. */
  restore(path: Path, options: RestoreOptions = {}): Promise<RestoreReport> {
    return naming("restore", [path], async () => {
      const { to, ino, since } = checkOptions(options, "to", "ino", "since");
      const { top, way } = await this.#site.locate(pathBytes(path));
      const target = to === undefined ? undefined : await this.#site.locate(pathBytes(to, "the destination"));
      if (target !== undefined && target.top !== top) throw new Fault("Invalid", "the destination is on another mount");
      const { count, refused, firstRefusal, passedOver } = await this.#site.run(top, errands.restore, {
        path: way,
        to: target?.way,
        inode: ino === undefined ? undefined : checkInteger("ino", ino),
        since: since === undefined ? undefined : wholeMs(since),
      });
      const first = firstRefusal && { ...firstRefusal, path: decodeUtf8(joinPath(top, firstRefusal.path)) };
      return { restored: count, refused, firstRefusal: first, passedOver };
    });
  }

  /** Ends for good what was deleted at or below the path. Resolves with how many names. */
  emptyTrash(path: Path): Promise<number> {
    return naming("empty the trash of", [path], async () => {
      const { top, way } = await this.#site.locate(pathBytes(path));
      return this.#site.run(top, errands.emptyTrash, { path: way });
    });
  }

  #describe(path: Path): Promise<errands.Description> {
    return this.#site.run(pathBytes(path), errands.describe, undefined);
  }
}

function wholeMs(since: Date | number): number {
  const { seconds, nanos } = checkTime("since", since);
  return Math.max(0, seconds * 1000 + Math.round(nanos / 1e6));
}
