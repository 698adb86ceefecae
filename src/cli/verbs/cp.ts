import { Fault, must } from "../../core/errors.ts";
import { Copier, type Place, sibling } from "../copier.ts";
import { showProgress } from "../progress.ts";
import {
  absent,
  type ClusterFlags,
  complainOrGiveUp,
  destinationsOf,
  isRemote,
  remotePath,
  splitOperands,
  withCluster,
} from "../remote.ts";
import { childPath, type Facts, LOCAL } from "../store.ts";
import { complain } from "../terminal.ts";

const STREAM_MODE = 0o666;

export function run(operands: string[], flags: ClusterFlags & { recursive?: boolean }): Promise<void> {
  const { sources, destination } = splitOperands(operands);
  if (!isRemote(destination) && !sources.every(isRemote)) {
    throw new Fault("Invalid", "both ends of the copy are local; write a path in the cluster as catena:/path");
  }
  const pathOf = (operand: string) => (isRemote(operand) ? remotePath(operand) : operand);
  // Modes are kept as they are.
  const umask = process.umask(0);

  return withCluster(flags, async (cluster) => {
    const placeOf = (operand: string, path = pathOf(operand)): Place => ({
      store: isRemote(operand) ? cluster : LOCAL,
      path: Buffer.from(path),
    });
    const intoDirectory = (await lookAt(placeOf(destination)))?.isDirectory() ?? false;
    const targets = destinationsOf(sources.map(pathOf), pathOf(destination), intoDirectory);

    const copier = new Copier((fault) => {
      progress.hide();
      complain(fault);
    });
    const progress = showProgress(copier.done);
    for (const signal of ["SIGINT", "SIGTERM"]) {
      process.once(signal, () => copier.abandon(new Fault("Closed", "the copy was interrupted")));
    }
    try {
      for (const [i, source] of sources.entries()) {
        const [from, to] = [placeOf(source), placeOf(destination, must(targets[i]))];
        await copyOperand(copier, from, to, flags.recursive ?? false, umask).catch((error) => {
          progress.hide();
          complainOrGiveUp(error);
        });
      }
    } finally {
      await copier.finish().finally(() => progress.end());
    }
  });
}

function lookAt({ store, path }: Place): Promise<Facts | undefined> {
  return store.stat(path).catch(absent);
}

/** Unlike the names in a tree, an operand may be a pipe or a device, and a symbolic link to a file is followed. */
async function copyOperand(copier: Copier, from: Place, to: Place, recursive: boolean, umask: number): Promise<void> {
  const facts = await (recursive ? from.store.lstat(from.path) : from.store.stat(from.path));
  if (facts.isDirectory()) {
    if (!recursive) throw new Fault("IsDirectory", `${from.path} is a directory; copy it with -r`);
    if (from.store === to.store) await checkOutside(from, facts, to);
    return copier.add(from, facts, to);
  }
  const existing = await lookAt(to);
  if (existing === undefined && to.path.toString().endsWith("/")) {
    throw new Fault("NotFound", `the directory ${to.path} does not exist; make it first`);
  }
  if (facts.isSymbolicLink()) return copier.add(from, facts, to);
  if (existing !== undefined && !existing.isFile() && !existing.isDirectory()) return copier.stream(from, to);
  const target = existing === undefined ? to : await follow(to);
  if (facts.isFile()) return copier.add(from, facts, target);
  return copier.file(from, target, STREAM_MODE & ~umask);
}

/** The place that a chain of symbolic links leads to. `stat` has shown that the chain ends. */
async function follow(place: Place): Promise<Place> {
  const { store, path } = place;
  if (!(await store.lstat(path)).isSymbolicLink()) return place;
  const target = await store.readlink(path, "buffer");
  return follow(target.indexOf("/") === 0 ? { store, path: target } : sibling(place, target));
}

/** A directory copied into itself would grow without end. */
async function checkOutside(from: Place, source: Facts, to: Place): Promise<void> {
  const named = { ...to, path: Buffer.from(to.path.toString().replace(/(?<=.)\/+$/, "")) };
  let { path } = (await lookAt(to))?.isDirectory() ? to : sibling(named, ".");
  for (let below: number | undefined; ; path = childPath(path, "..")) {
    const { ino } = await to.store.stat(path);
    if (ino === source.ino) throw new Fault("Invalid", `cannot copy ${from.path} into itself; choose another place`);
    if (ino === below) return;
    below = ino;
  }
}
