import type { ClusterLink } from "../chain/link.ts";
import { MiB } from "../core/bytes.ts";
import { Budget } from "./budget.ts";
import { MetaClient } from "./meta-client.ts";
import { Room } from "./room.ts";
import { Session } from "./session.ts";

const DEFAULTS = {
  /** Writes wait while the client holds this much that is not yet durable. */
  dirtyBytes: 64 * MiB,
  /** A larger chunk is written in spans of this size, side by side. */
  spanBytes: 4 * MiB,
  /** How long a write may wait for others to join it. */
  writeDelayMs: 50,
  /** How soon other clients learn the length and mtime of a file that is being written and never synced. */
  reportDelayMs: 5000,
};

export type FileOptions = Partial<Readonly<typeof DEFAULTS>>;

/** A cache of file data above the client, such as the kernel's. */
export interface PageCache {
  /** Resolves once what was changed in the cache alone has been written to the client. */
  writeBack(inode: number): Promise<void> | undefined;
  /** Readies the cache to be told of this length. Returns nothing if it is ready. */
  beforeLength(inode: number, length: number): Promise<void> | undefined;
}

/** What all the files of one client share. */
export interface FileContext extends Required<FileOptions> {
  readonly link: ClusterLink;
  readonly meta: MetaClient;
  readonly session: Session;
  readonly budget: Budget;
  readonly room: Room;
  pages?: PageCache;
}

export function makeContext(link: ClusterLink, options: FileOptions): FileContext {
  const sizes = { ...DEFAULTS, ...options };
  const meta = new MetaClient(link);
  const session = new Session(link.host, meta);
  return { ...sizes, link, meta, session, budget: new Budget(sizes.dirtyBytes), room: new Room(link.host, meta) };
}
