/** Operations on attributes. The kernel has checked the caller's permission. */
import { constants } from "node:fs";
import { Fault, isFault } from "../core/errors.ts";
import { type Inode, type Time, timeFromMs } from "../protocol/meta.ts";
import { CACHE_MS, type Context } from "./context.ts";
import { checkWay } from "./lookup.ts";
import type { Header, Request } from "./request.ts";

export const PERMISSION_BITS = 0o7777;
export const CAPABILITY = "security.capability";
const SETUID = 0o4000;
const SETGID = 0o2000;

/** The mode that a write, truncate or chown leaves, if it is another. Setgid without group execute is no privilege. */
export function modeWithoutPrivileges(mode: number): number | undefined {
  const privileges = mode & (mode & constants.S_IXGRP ? SETUID | SETGID : SETUID);
  return privileges === 0 ? undefined : mode & ~privileges;
}

/** The kernel leaves this to us, and in return asks nothing before a write. */
export function dropPrivileges(context: Context, id: number): Promise<void> | undefined {
  const { files, channel, nodes } = context;
  const node = nodes.get(id);
  const mode = node && modeWithoutPrivileges(node.mode);
  if (node === undefined || mode === undefined) return dropCapability(context, id);
  return files.setattr(id, { mode }).then(async () => {
    node.mode = mode;
    await Promise.all([channel.expireAttributes(id), dropCapability(context, id)]);
  });
}

/** The kernel does this itself, except before a write on a handle that bypasses its pages. */
export function dropCapability({ files, nodes }: Context, id: number): Promise<void> | undefined {
  const node = nodes.get(id);
  if (node === undefined || !node.mayHaveCapability) return undefined;
  const dropped = files.setXattr(id, CAPABILITY).catch((error) => {
    if (!isFault(error, "NoAttribute")) throw error;
  });
  return dropped.then(() => {
    node.mayHaveCapability = false;
  });
}

export function checkFileSize(size: number): void {
  if (!Number.isSafeInteger(size)) throw new Fault("FileTooLarge", "a file must be smaller than 8 PiB");
}

export function replyAttributes(
  { host, channel, body, nodes }: Context,
  header: Header,
  inode: Inode,
  validMs = CACHE_MS,
): void {
  const node = channel.reply(header, body.attributes(inode, validMs).take()) ? nodes.get(inode.id) : undefined;
  if (node === undefined) return;
  node.tell(inode);
  node.toldUntil = host.clock.now() + validMs;
}

export async function getattr(context: Context, { header }: Request<"getattr">): Promise<void> {
  const recent = context.nodes.get(header.node)?.recent;
  const leftMs = recent === undefined ? 0 : recent.until - context.host.clock.now();
  if (recent !== undefined && leftMs > 0) replyAttributes(context, header, recent.inode, Math.min(leftMs, CACHE_MS));
  else replyAttributes(context, header, await context.files.getattr(header.node));
}

export async function setattr(context: Context, request: Request<"setattr">): Promise<void> {
  const { host, files, nodes } = context;
  const { header, size, uid, gid } = request;
  await checkWay(context, header);
  const now = timeFromMs(host.clock.wall());
  const timeOf = (time: Time | "now" | undefined): Time | undefined => (time === "now" ? now : time);
  const unprivileged = request.dropPrivileges ? modeWithoutPrivileges(nodes.get(header.node)?.mode ?? 0) : undefined;
  const changes = {
    mode: request.mode === undefined ? unprivileged : request.mode & PERMISSION_BITS,
    uid,
    gid,
    atime: timeOf(request.atime),
    // A truncate sets it anyway.
    mtime: size !== undefined && request.mtime === "now" ? undefined : timeOf(request.mtime),
  };
  let inode: Inode | undefined;
  if (size !== undefined) {
    checkFileSize(size);
    inode = await files.truncate(header.node, size);
  }
  if (inode === undefined || Object.values(changes).some((value) => value !== undefined)) {
    inode = await files.setattr(header.node, changes);
  }
  replyAttributes(context, header, inode);
}
