import type { ByteString } from "../core/bytes.ts";
import type { FileClient } from "../files/client.ts";
import type { Inode } from "../protocol/meta.ts";
import type { Host } from "../sys/host.ts";
import { Attachment } from "./attachment.ts";
import { Callers } from "./callers.ts";
import type { Channel } from "./channel.ts";
import { type Node, Nodes } from "./nodes.ts";
import { Body } from "./reply.ts";
import { Retries } from "./retries.ts";

/** How long the kernel keeps a name or attributes, and so how stale `stat` can be. An open is never stale. */
export const CACHE_MS = 1000;
/** How long after a name has expired a request that passed through it may still arrive. */
const ARRIVAL_MS = 10_000;

/** What the operations of one mount share. */
export interface Context {
  readonly host: Host;
  readonly files: FileClient;
  readonly channel: Channel;
  readonly body: Body;
  readonly nodes: Nodes;
  readonly retries: Retries;
  readonly callers: Callers;
  /** `major:minor`, as the table of mounts has it. */
  readonly device: string | undefined;
}

export function makeContext(host: Host, files: FileClient, channel: Channel): Context {
  const attachment = channel instanceof Attachment ? channel : undefined;
  const nodes = new Nodes(channel.root, (idle) => attachment?.prune(idle));
  const body = new Body((directory) => nodes.get(directory)?.generation ?? 0);
  const [retries, callers] = [new Retries(host.clock), new Callers(host.clock)];
  return { host, files, channel, body, nodes, retries, callers, device: attachment?.device };
}

/** A symlink is not among the steps to the file that it leads to, so no open would notice a stale one. */
export function nameLifetime(context: Context, parent: number, name: ByteString, inode: Inode): number {
  return inode.type === "symlink" || hasOtherName(context, parent, name, inode) ? 0 : CACHE_MS;
}

/**
 * Whether the kernel may be trusting another name for the inode. It answers a rename between two such names itself,
 * by doing nothing, though one of them may be stale. So it is given only one at a time to keep.
 */
export function hasOtherName({ host, nodes }: Context, parent: number, name: ByteString, { id }: Inode): boolean {
  const kept = nodes.get(id)?.keptName;
  if (kept === undefined || (kept.parent === parent && kept.name === name)) return false;
  return host.clock.now() < kept.trustedUntil - ARRIVAL_MS + CACHE_MS;
}

/** Records an entry that the kernel has taken, and may keep for `nameMs`. */
export function noteEntry(context: Context, parent: number, name: ByteString, inode: Inode, nameMs: number): Node {
  const now = context.host.clock.now();
  const node = context.nodes.found(parent, name, inode, nameMs === 0 ? 0 : now + nameMs + ARRIVAL_MS);
  node.toldUntil = now + CACHE_MS;
  return node;
}

/** Records an inode, other than a file, as a change made here left it. Once it has no name, this is all there is. */
export function noteChanged({ host, nodes }: Context, inode: Inode): void {
  const node = nodes.get(inode.id);
  if (node === undefined || inode.type === "file") return;
  node.recent = { inode, until: inode.nlink === 0 ? Number.POSITIVE_INFINITY : host.clock.now() + CACHE_MS };
}
