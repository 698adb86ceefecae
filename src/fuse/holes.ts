/** Operations that make, find and keep holes. */
import { Fault } from "../core/errors.ts";
import { copyRange } from "../files/copy.ts";
import { ERRNO } from "../sys/libc.ts";
import { FALLOC, SEEK } from "./abi.ts";
import { checkFileSize, dropPrivileges } from "./attributes.ts";
import type { Context } from "./context.ts";
import type { OpenFiles } from "./open-files.ts";
import type { Header, Request } from "./request.ts";

const ZEROING = FALLOC.PUNCH_HOLE | FALLOC.ZERO_RANGE;
const ROOT_USER = 0;

/** Nothing is set aside: a write copies its chunk to a new block anyway. */
export async function fallocate(context: Context, openFiles: OpenFiles, request: Request<"fallocate">): Promise<void> {
  const { header, offset, length, mode } = request;
  const { handle, node } = openFiles.use(request.handle);
  if (mode & ~(ZEROING | FALLOC.KEEP_SIZE)) throw new Fault("Unsupported", "fallocate cannot move or unshare data");
  const grows = (mode & FALLOC.KEEP_SIZE) === 0;
  if (grows) checkFileSize(offset + length);
  await beforeChange(context, header, handle.id);
  if (grows) await handle.extend(offset + length);
  if (mode & ZEROING) await handle.punch(offset, length);
  if (grows) node.length = Math.max(node.length, offset + length);
  context.channel.reply(header);
}

export async function lseek(
  { channel, body }: Context,
  openFiles: OpenFiles,
  request: Request<"lseek">,
): Promise<void> {
  const { header, offset, whence } = request;
  const { handle } = openFiles.use(request.handle);
  const found = offset < 0 ? offset : await handle.seek(offset, whence === SEEK.DATA ? "data" : "hole");
  if (offset < 0 || (whence === SEEK.DATA ? found : offset) >= handle.length) channel.fail(header, ERRNO.ENXIO);
  else channel.reply(header, body.offset(found).take());
}

/** The kernel's own copy would pass every byte through it twice, and write holes out as zeros. */
export async function copy(context: Context, openFiles: OpenFiles, request: Request<"copy">): Promise<void> {
  const { host, channel, body } = context;
  const { header, offset, toOffset, length } = request;
  const { handle } = openFiles.use(request.handle);
  const to = openFiles.use(request.toHandle);
  checkFileSize(toOffset + length);
  await beforeChange(context, header, to.handle.id);
  const copied = await copyRange(host.pool, { handle, offset }, { handle: to.handle, offset: toOffset }, length);
  if (copied > 0) to.node.length = Math.max(to.node.length, toOffset + copied);
  if (to.synchronous) await to.handle.sync();
  channel.reply(header, body.written(copied).take());
}

/** Unlike a write, these requests do not say whether the caller may keep a setuid bit. */
function beforeChange(context: Context, { uid }: Header, inode: number): Promise<void> | undefined {
  return uid === ROOT_USER ? undefined : dropPrivileges(context, inode);
}
