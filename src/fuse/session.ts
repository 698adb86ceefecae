/** Answers the kernel's requests for one mount. */

import { MiB } from "../core/bytes.ts";
import { expectFault, FAULTS, Fault } from "../core/errors.ts";
import type { FileClient } from "../files/client.ts";
import type { Host } from "../sys/host.ts";
import { ERRNO } from "../sys/libc.ts";
import { FEATURE, FEATURE2, MAJOR, OLDEST_MINOR } from "./abi.ts";
import { getattr, setattr } from "./attributes.ts";
import { Changes, isChange } from "./changes.ts";
import type { Channel, Served } from "./channel.ts";
import { type Context, makeContext } from "./context.ts";
import { Directories } from "./directories.ts";
import { copy, fallocate, lseek } from "./holes.ts";
import { getlk, setlk } from "./locks.ts";
import { expectSecondWalk, lookup } from "./lookup.ts";
import { link, mkdir, mknod, readlink, rename, rmdir, symlink, unlink } from "./names.ts";
import { OpenFiles } from "./open-files.ts";
import type { Request } from "./request.ts";
import { statfs } from "./space.ts";
import { Xattrs } from "./xattrs.ts";

export const READ_AHEAD = 4 * MiB;
/** Read-ahead, asynchronous I/O and releases under way. Any other request holds a thread, so all are bounded. */
const MAX_BACKGROUND = 128;
const FEATURES = Object.values(FEATURE).reduce((all, feature) => all | feature, 0);

export class Session {
  readonly openFiles: OpenFiles;
  readonly #directories: Directories;
  readonly #xattrs: Xattrs;
  readonly #changes: Changes;
  readonly #context: Context;
  #onStart: (fault?: Fault) => void = () => {};

  constructor(host: Host, files: FileClient, channel: Channel) {
    this.#context = makeContext(host, files, channel);
    this.#xattrs = new Xattrs(this.#context);
    this.openFiles = new OpenFiles(this.#context);
    this.#directories = new Directories(this.#context);
    this.#changes = new Changes((header) => channel.isAwaited(header));
  }

  /** Resolves once the kernel and we have agreed on the protocol. */
  start(): Promise<void> {
    return new Promise((resolve, reject) => {
      this.#onStart = (fault) => (fault ? reject(fault) : resolve());
      this.#context.channel.start((request) => this.#serve(request));
    });
  }

  #serve(request: Served): void {
    const served = isChange(request)
      ? this.#changes.make(request.header, () => this.#dispatch(request))
      : this.#dispatch(request);
    served?.catch((error) => this.#fail(request, expectFault(error)));
  }

  #dispatch(request: Served): Promise<void> | undefined {
    const context = this.#context;
    switch (request.op) {
      case "read":
        return this.openFiles.read(request);
      case "write":
        return this.openFiles.write(request);
      case "lookup":
        return lookup(context, request);
      case "getattr":
        return getattr(context, request);
      case "measure":
        return this.openFiles.measure(request);
      case "open":
        return this.openFiles.open(request);
      case "create":
        return this.openFiles.create(request);
      case "flush":
        return this.openFiles.flush(request);
      case "fsync":
        return this.openFiles.fsync(request);
      case "release":
        return this.openFiles.release(request);
      case "getlk":
        return getlk(context, this.openFiles, request);
      case "setlk":
        return setlk(context, this.openFiles, request);
      case "fallocate":
        return fallocate(context, this.openFiles, request);
      case "lseek":
        return lseek(context, this.openFiles, request);
      case "copy":
        return copy(context, this.openFiles, request);
      case "opendir":
        return this.#directories.open(request);
      case "readdir":
        return this.#directories.read(request);
      case "setattr":
        return setattr(context, request);
      case "statfs":
        return statfs(context, request);
      case "mkdir":
        return mkdir(context, request);
      case "mknod":
        return mknod(context, request);
      case "symlink":
        return symlink(context, request);
      case "readlink":
        return readlink(context, request);
      case "link":
        return link(context, request);
      case "unlink":
        return unlink(context, request);
      case "rmdir":
        return rmdir(context, request);
      case "rename":
        return rename(context, request);
      case "getxattr":
      case "listxattr":
      case "setxattr":
      case "removexattr":
        return this.#xattrs.serve(request);
      case "releasedir":
        this.#directories.release(request);
        break;
      case "forget":
        for (const { node, lookups } of request.nodes) context.nodes.forget(node, lookups);
        break;
      case "init":
        this.#init(request);
        break;
      case "unsupported":
        // The kernel stops asking. It takes FSYNCDIR for done, which it is: a change of names is durable when answered.
        context.channel.fail(request.header, ERRNO.ENOSYS);
        break;
      case "malformed":
        context.channel.fail(request.header, ERRNO.EPROTO);
        break;
    }
    return undefined;
  }

  #init({ header, major, minor, features, features2 }: Request<"init">): void {
    const { channel, body } = this.#context;
    if (major !== MAJOR || minor < OLDEST_MINOR) {
      channel.fail(header, ERRNO.EPROTO);
      this.#onStart(new Fault("Incompatible", `the kernel speaks FUSE ${major}.${minor}: use Linux 4.0 or later`));
      return;
    }
    const agreed = { features: features & FEATURES, features2: features2 & FEATURE2.DIRECT_IO_ALLOW_MMAP };
    this.openFiles.mapsDirect = agreed.features2 !== 0;
    channel.reply(header, body.init({ ...agreed, readAhead: READ_AHEAD, maxBackground: MAX_BACKGROUND }).take());
    this.#onStart();
  }

  #fail(request: Served, fault: Fault): void {
    const { host, channel } = this.#context;
    const { header } = request;
    const errno = ERRNO[FAULTS[fault.code].errno as keyof typeof ERRNO];
    if (errno === ERRNO.ESTALE && !("handle" in request)) {
      const other = request.op === "rename" ? [request.newParent] : request.op === "link" ? [request.inode] : [];
      expectSecondWalk(this.#context, header, other, request.op === "link" ? "link" : undefined);
    }
    // EIO alone tells a program's user nothing.
    if (errno === ERRNO.EIO) host.log.warn({ operation: request.op, inode: header.node }, fault.message);
    channel.fail(header, errno);
  }
}
