/**
 * Finding names, and noticing when the cached names that led to a directory have gone stale. Missing names are never
 * cached, so every create of a file follows a miss, and the check that the miss makes covers it. Calls that make other
 * names do not walk again when that miss fails, but only when their own request does, so that checks for them.
 */
import { sleep } from "../core/clock.ts";
import { expectFault, Fault, isFault } from "../core/errors.ts";
import type { Inode, Step } from "../protocol/meta.ts";
import { ERRNO } from "../sys/libc.ts";
import { CACHE_MS, type Context, hasOtherName, nameLifetime, noteEntry } from "./context.ts";
import type { Header, Request } from "./request.ts";
import type { Cause } from "./retries.ts";
import { isCalling, MAKING_NAMES, RENAMING } from "./threads.ts";

const DROP_NAME_MS = 1000;

export function stalePath(): Fault {
  return new Fault("StaleFile", "the path has changed since the kernel cached it");
}

/** Before a request gets ESTALE. `others` are the nodes that it has walked to besides its own. */
export function expectSecondWalk(context: Context, header: Header, others: readonly number[], cause: Cause): void {
  const { host, nodes, retries } = context;
  host.metrics.count("fuse_walk_repeated");
  const parents = nodes.get(header.node)?.links.map(({ parent }) => parent) ?? [];
  retries.begin(header.thread, [header.node, ...parents, ...others], nodes.above(header.node), cause);
}

/** The cached names that an open or a removal must check, or undefined for a second walk, which has just looked them all up. */
export function stepsToCheck(context: Context, { thread, node }: Header): Step[] | undefined {
  return context.retries.end(thread, node) ? undefined : stepsTo(context, node);
}

/** The same for a change that may follow a miss. A rename or a link has walked to `other` too. */
export function stepsAfterMiss(context: Context, { thread, node }: Header, other = node): Step[] {
  const unchecked = context.retries.endAfterMiss(thread, other === node ? [node] : [node, other]);
  return unchecked.flatMap((each) => stepsTo(context, each));
}

/**
 * Before a change of attributes, which must not hit a file that another mount has moved away from the path. A call on
 * a descriptor looks the same and would not survive ESTALE, so whatever may be open here goes unchecked. If the same
 * call may send `more` changes, a second walk stays believed for them.
 */
export async function checkWay(context: Context, header: Header, more = false): Promise<void> {
  const node = context.nodes.get(header.node);
  if (node === undefined || node.opens > 0 || !node.opensAreSeen) return;
  if (more && context.retries.of(header.thread)?.nodes.has(header.node)) return;
  await context.files.checkPath(header.node, stepsToCheck(context, header) ?? []);
}

function stepsTo({ host, nodes }: Context, node: number): Step[] {
  const steps = nodes.stepsTo(node, host.clock.now());
  if (steps === undefined) throw stalePath();
  return steps;
}

export async function stepsHold(context: Context, steps: readonly Step[]): Promise<boolean> {
  const found = await Promise.all(steps.map(({ parent, name }) => context.files.lookup(parent, name).catch(missing)));
  return steps.every((step, i) => found[i]?.id === step.inode);
}

/**
 * The kernel has one entry for a directory, and moves it when it finds the directory elsewhere. Within a rename it
 * cannot, and fails with ESTALE. If that rename holds the former directory's lock, the drop gets in before its retry.
 */
async function dropFormerNames({ host, nodes, channel }: Context, directory: number, parent: number): Promise<void> {
  const former = nodes.get(directory)?.links.filter((link) => link.parent !== parent) ?? [];
  if (former.length === 0) return;
  host.metrics.count("fuse_directory_moved");
  const dropped = Promise.all(former.map((link) => channel.dropName(link.parent, link.name).catch(expectFault)));
  await Promise.race([dropped, sleep(host.clock, DROP_NAME_MS)]);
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
  if (inode !== undefined && !secondWalk && hasOtherName(context, parent, name, inode)) {
    stale ||= await isCalling(thread, RENAMING);
  }

  if (inode !== undefined && !stale) {
    if (inode.type === "directory" && cached?.inode !== inode.id) await dropFormerNames(context, inode.id, parent);
    const nameMs = secondWalk ? 0 : nameLifetime(context, parent, name, inode);
    if (secondWalk) retries.advance(thread, secondWalk, inode);
    if (channel.reply(header, body.entry(inode, nameMs, CACHE_MS).take())) {
      noteEntry(context, parent, name, inode, nameMs);
    }
  } else if (cached !== undefined) {
    // The kernel was checking an entry of its own. It drops that on any error and asks again, within the same walk.
    if (nodes.linkAt(parent, name) === cached) nodes.unlink(parent, name);
    channel.fail(header, stale ? ERRNO.ESTALE : ERRNO.ENOENT);
  } else if (stale && !(await isCalling(thread, MAKING_NAMES))) {
    expectSecondWalk(context, header, [], (await isCalling(thread, RENAMING)) ? "renameLookup" : undefined);
    channel.fail(header, ERRNO.ESTALE);
  } else {
    retries.miss(thread, parent);
    channel.fail(header, ERRNO.ENOENT);
  }
}
