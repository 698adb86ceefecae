/**
 * Finding names, and noticing when the cached names that led to a directory have gone stale. Missing names are never
 * cached, so every create follows a miss, and the check that the miss makes covers it.
 */
import { Fault, isFault } from "../core/errors.ts";
import type { Inode, Step } from "../protocol/meta.ts";
import { ERRNO } from "../sys/libc.ts";
import { CACHE_MS, type Context, nameLifetime, noteEntry } from "./context.ts";
import type { Header, Request } from "./request.ts";

export function stalePath(): Fault {
  return new Fault("StaleFile", "the path has changed since the kernel cached it");
}

/** The cached names that an open must check, or undefined for a second walk, which has just looked them all up. */
export function stepsToCheck({ host, nodes, retries }: Context, { thread, node }: Header): Step[] | undefined {
  if (retries.end(thread, node)) return undefined;
  const steps = nodes.stepsTo(node, host.clock.now());
  if (steps === undefined) throw stalePath();
  return steps;
}

export async function stepsHold(context: Context, steps: readonly Step[]): Promise<boolean> {
  const found = await Promise.all(steps.map(({ parent, name }) => context.files.lookup(parent, name).catch(missing)));
  return steps.every((step, i) => found[i]?.id === step.inode);
}

function missing(error: unknown): undefined {
  if (isFault(error, "NotFound") || isFault(error, "StaleFile")) return undefined;
  throw error;
}

export async function lookup(context: Context, { header, name }: Request<"lookup">): Promise<void> {
  const { host, files, channel, body, nodes, retries } = context;
  const { node: parent, thread } = header;
  const secondWalk = retries.of(thread);
  const cached = nodes.linkAt(parent, name);
  // After a miss or a symlink, no open will follow in this directory to check the way here.
  const checksWay = !secondWalk?.nodes.has(parent);
  const steps = checksWay ? nodes.stepsTo(parent, host.clock.now()) : [];
  let stale = false;
  const inode: Inode | undefined = await files.lookup(parent, name, steps).catch((error) => {
    // With steps, this says that one has changed: the last of them names the directory itself.
    stale = isFault(error, "StaleFile") && steps !== undefined && steps.length > 0;
    return missing(error);
  });
  stale ||= steps === undefined && (inode === undefined || inode.type === "symlink");

  if (inode !== undefined && !stale) {
    const nameMs = secondWalk ? 0 : nameLifetime(inode);
    if (secondWalk) retries.advance(thread, secondWalk, inode.id);
    if (channel.reply(header, body.entry(inode, nameMs, CACHE_MS).take())) {
      noteEntry(context, parent, name, inode, nameMs);
    }
  } else if (cached !== undefined) {
    // The kernel was checking an entry of its own. It drops that on any error and asks again, within the same walk.
    if (nodes.linkAt(parent, name) === cached) nodes.unlink(parent, name);
    channel.fail(header, stale ? ERRNO.ESTALE : ERRNO.ENOENT);
  } else if (stale) {
    throw stalePath();
  } else {
    retries.end(thread, parent);
    channel.fail(header, ERRNO.ENOENT);
  }
}
