/** Operations that make, move and remove names. */
import { constants } from "node:fs";
import { type ByteString, fromByteString } from "../core/bytes.ts";
import { Fault } from "../core/errors.ts";
import type { NewEntry, Removal } from "../files/client.ts";
import type { Changed, RenameMode, Step } from "../protocol/meta.ts";
import { RENAME } from "./abi.ts";
import { PERMISSION_BITS } from "./attributes.ts";
import { CACHE_MS, type Context, nameLifetime, noteChanged, noteEntry } from "./context.ts";
import { stepsAfterMiss, stepsToCheck } from "./lookup.ts";
import { TYPE_BITS } from "./reply.ts";
import type { Header, Request } from "./request.ts";

const MKNOD_TYPES = ["file", "fifo", "socket", "character", "block"] as const;
const RENAME_MODES = new Map<number, RenameMode>([
  [0, "replace"],
  [RENAME.NOREPLACE, "noreplace"],
  [RENAME.EXCHANGE, "exchange"],
]);

/** The kernel has applied the umask. */
export function newEntry({ uid, gid }: Header, mode: number): NewEntry {
  return { uid, gid, mode: mode & PERMISSION_BITS };
}

function replyMade(context: Context, header: Header, name: ByteString, { inode, parent }: Changed): void {
  const nameMs = nameLifetime(context, header.node, name, inode);
  noteChanged(context, parent);
  if (context.channel.reply(header, context.body.entry(inode, nameMs, CACHE_MS).take())) {
    noteEntry(context, header.node, name, inode, nameMs);
  }
}

function replyRemoved(context: Context, header: Header, name: ByteString, { inode, parent }: Changed): void {
  noteChanged(context, parent);
  noteChanged(context, inode);
  if (context.channel.reply(header)) noteDead(context, context.nodes.unlink(header.node, name));
}

/** The kernel marks whatever it had under the name, and nothing can be made in a dead directory again. */
function noteDead({ nodes }: Context, link: Step | undefined): void {
  const node = link && nodes.get(link.inode);
  if (node !== undefined) node.generation++;
}

function removal(context: Context, header: Header): Removal {
  return { remover: context.callers.remover(header), via: stepsToCheck(context, header) };
}

export async function mkdir(context: Context, { header, name, mode }: Request<"mkdir">): Promise<void> {
  const entry = { ...newEntry(header, mode), via: stepsAfterMiss(context, header) };
  replyMade(context, header, name, await context.files.mkdir(header.node, name, entry));
}

export async function mknod(context: Context, { header, name, mode, rdev }: Request<"mknod">): Promise<void> {
  const type = MKNOD_TYPES.find((each) => TYPE_BITS[each] === (mode & constants.S_IFMT));
  if (type === undefined) throw new Fault("Invalid", "mknod cannot make this type of file");
  // A bind never walks again, so its program would get the ESTALE.
  const via = type === "socket" ? [] : stepsAfterMiss(context, header);
  const entry = { ...newEntry(header, mode), type, rdev, via };
  replyMade(context, header, name, await context.files.mknod(header.node, name, entry));
}

export async function symlink(context: Context, { header, name, target }: Request<"symlink">): Promise<void> {
  const entry = { ...header, via: stepsAfterMiss(context, header) };
  replyMade(context, header, name, await context.files.symlink(header.node, name, target, entry));
}

export async function readlink({ files, channel }: Context, { header }: Request<"readlink">): Promise<void> {
  channel.reply(header, fromByteString(await files.readlink(header.node)));
}

export async function link(context: Context, { header, name, inode }: Request<"link">): Promise<void> {
  const via = stepsAfterMiss(context, header, inode);
  replyMade(context, header, name, await context.files.hardLink(inode, header.node, name, via));
}

export async function unlink(context: Context, { header, name }: Request<"unlink">): Promise<void> {
  replyRemoved(context, header, name, await context.files.unlink(header.node, name, removal(context, header)));
}

export async function rmdir(context: Context, { header, name }: Request<"rmdir">): Promise<void> {
  replyRemoved(context, header, name, await context.files.rmdir(header.node, name, removal(context, header)));
}

export async function rename(context: Context, request: Request<"rename">): Promise<void> {
  const { header, name, newParent, newName } = request;
  const mode = RENAME_MODES.get(request.flags);
  if (mode === undefined) throw new Fault("Invalid", "rename does not support these flags");
  const { files, channel, nodes, callers } = context;
  const [from, to] = [
    { parent: header.node, name },
    { parent: newParent, name: newName },
  ];
  const via = stepsAfterMiss(context, header, newParent);
  const renamed = await files.rename(from, to, mode, { remover: callers.remover(header), via });
  for (const inode of [renamed.fromParent, renamed.toParent, renamed.inode, renamed.displaced]) {
    if (inode !== undefined) noteChanged(context, inode);
  }
  if (!channel.reply(header)) return;
  if (mode === "replace") noteDead(context, nodes.linkAt(newParent, newName));
  nodes.rename(header.node, name, newParent, newName, mode === "exchange");
}
