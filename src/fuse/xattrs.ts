/** Extended attributes. */
import { ERRNO } from "../sys/libc.ts";
import type { Context } from "./context.ts";
import type { Request } from "./request.ts";

export class Xattrs {
  readonly #context: Context;

  constructor(context: Context) {
    this.#context = context;
  }

  async serve({ header }: Request<"getxattr" | "listxattr" | "setxattr" | "removexattr">): Promise<void> {
    this.#context.channel.fail(header, ERRNO.ENOSYS);
  }
}
