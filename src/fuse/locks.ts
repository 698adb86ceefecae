/** `flock` and `fcntl` locks. Closes give them up too: see `flush` and `release` of the open files. */
import { LOCK } from "./abi.ts";
import type { Context } from "./context.ts";
import type { OpenFiles } from "./open-files.ts";
import type { Request } from "./request.ts";

export async function getlk(context: Context, openFiles: OpenFiles, request: Request<"getlk">): Promise<void> {
  const { files, channel, body } = context;
  const found = await files.locks.test(openFiles.use(request.handle).handle, request.lock);
  if (found === undefined) body.lock(0n, 0n, LOCK.UNLCK, 0);
  else body.lock(found.start, found.end, found.exclusive ? LOCK.WRLCK : LOCK.RDLCK, found.pid);
  channel.reply(request.header, body.take());
}

export async function setlk(context: Context, openFiles: OpenFiles, request: Request<"setlk">): Promise<void> {
  const { files, channel } = context;
  const { header, lock } = request;
  const { handle, node } = openFiles.use(request.handle);
  if (request.unlock) {
    await files.locks.give(handle, lock);
  } else {
    if (lock.family === "fcntl") openFiles.everLocked.add(node);
    const patience = request.wait ? channel.interruption(header) : undefined;
    const stamp = await files.locks.take(handle, lock, patience, () => channel.isAwaited(header));
    await openFiles.pages.refresh(handle.id, node, stamp);
  }
  channel.reply(header);
}
