/** Extended attributes. The kernel has checked the caller's permission. */
import { fromByteString, NO_BYTES } from "../core/bytes.ts";
import { isFault } from "../core/errors.ts";
import { checkXattrName } from "../files/xattr-names.ts";
import type { XattrMode } from "../protocol/xattrs.ts";
import { ERRNO } from "../sys/libc.ts";
import { XATTR } from "./abi.ts";
import { CAPABILITY } from "./attributes.ts";
import { type Context, noteChanged } from "./context.ts";
import { Desk } from "./desk.ts";
import { DESK_PREFIX } from "./desk-protocol.ts";
import { checkWay } from "./lookup.ts";
import type { Header, Request } from "./request.ts";

/** `ls -l` asks each file for this, until it hears that the file system has none. */
const LABEL = "security.selinux";
const FOR_ROOT = "trusted.";
/** How long a write waits to hear whether its file has gained capabilities. */
const CAPABILITY_MS = 500;

export class Xattrs {
  readonly #context: Context;
  readonly #desk: Desk;

  constructor(context: Context) {
    this.#context = context;
    this.#desk = new Desk(context);
  }

  async serve(request: Request<"getxattr" | "listxattr" | "setxattr" | "removexattr">): Promise<void> {
    if (request.op === "listxattr") return this.#list(request);
    const { header, name } = request;
    if (request.op !== "removexattr" && name.startsWith(DESK_PREFIX)) return this.#callDesk(request);
    checkXattrName(name);
    if (request.op === "removexattr") return this.#change(header, name);
    if (request.op === "setxattr") return this.#set(request);
    if (this.#hasNone(header)) this.#context.channel.fail(header, name === LABEL ? ERRNO.EOPNOTSUPP : ERRNO.ENODATA);
    else if (name === CAPABILITY) await this.#getCapability(request);
    else await this.#get(request);
  }

  async #callDesk(request: Request<"getxattr" | "setxattr">): Promise<void> {
    const value = await this.#desk.serve(request);
    if (value === undefined) return;
    if (request.op === "getxattr") replyValue(this.#context, request.header, request.size, value);
    else this.#context.channel.reply(request.header);
  }

  #hasNone({ node: id }: Header): boolean {
    const node = this.#context.nodes.get(id);
    return node !== undefined && !node.hadXattrs && this.#context.host.clock.now() < node.toldUntil;
  }

  async #get({ header, name, size }: Request<"getxattr">): Promise<void> {
    replyValue(this.#context, header, size, await this.#context.files.getXattr(header.node, name));
  }

  /** The kernel asks this before a write, and overwriting an open file must not depend on the metadata service. */
  async #getCapability(request: Request<"getxattr">): Promise<void> {
    const { host, channel, nodes } = this.#context;
    const node = nodes.get(request.header.node);
    if (node === undefined) return this.#get(request);
    const timer = host.clock.after(CAPABILITY_MS, () => {
      if (!node.mayHaveCapability) channel.fail(request.header, ERRNO.ENODATA);
    });
    try {
      await this.#get(request);
      node.mayHaveCapability = true;
    } catch (error) {
      if (isFault(error, "NoAttribute")) node.mayHaveCapability = false;
      throw error;
    } finally {
      timer.cancel();
    }
  }

  async #list({ header, size }: Request<"listxattr">): Promise<void> {
    if (this.#hasNone(header)) return replyValue(this.#context, header, size, NO_BYTES);
    const names = await this.#context.files.listXattrs(header.node);
    const shown = names.filter((name) => header.uid === 0 || !name.startsWith(FOR_ROOT));
    replyValue(this.#context, header, size, fromByteString(shown.map((name) => `${name}\0`).join("")));
  }

  async #set({ header, name, value, flags }: Request<"setxattr">): Promise<void> {
    const mode = flags & XATTR.CREATE ? "create" : flags & XATTR.REPLACE ? "replace" : "any";
    if (mode === "create" && flags & XATTR.REPLACE) {
      // With both flags it fails either way.
      await this.#context.files.getXattr(header.node, name);
      this.#context.channel.fail(header, ERRNO.EEXIST);
    } else {
      await this.#change(header, name, value, mode);
    }
  }

  async #change(header: Header, name: string, value?: Buffer, mode?: XattrMode): Promise<void> {
    const { files, channel, nodes } = this.#context;
    // A chown or a truncate removes capabilities first.
    await checkWay(this.#context, header, name === CAPABILITY && value === undefined);
    const node = nodes.get(header.node);
    if (node !== undefined && value !== undefined) {
      node.hadXattrs = true;
      if (name === CAPABILITY) node.mayHaveCapability = true;
    }
    noteChanged(this.#context, await files.setXattr(header.node, name, value, mode));
    channel.reply(header);
  }
}

/** A `size` of zero asks for the length alone. */
function replyValue({ channel, body }: Context, header: Header, size: number, value: Buffer): void {
  if (size === 0) channel.reply(header, body.valueLength(value.length).take());
  else if (value.length > size) channel.fail(header, ERRNO.ERANGE);
  else channel.reply(header, value);
}
