/**
 * A program that is killed is let out of its request, and the kernel drops the locks that kept others from overtaking
 * it. Its unlink or truncate may still take effect, and must not hit what a later program has written.
 */
import { constants } from "node:fs";
import type { Header, Operation, Request } from "./request.ts";

const { O_RDWR, O_TRUNC, O_WRONLY } = constants;
const CHANGES = new Set<Operation>([
  "copy",
  "create",
  "fallocate",
  "link",
  "mkdir",
  "mknod",
  "removexattr",
  "rename",
  "rmdir",
  "setattr",
  "setxattr",
  "symlink",
  "unlink",
]);

export function isChange(request: Request): boolean {
  return request.op === "open" ? (request.flags & (O_WRONLY | O_RDWR | O_TRUNC)) !== 0 : CHANGES.has(request.op);
}

/** The changes to names and attributes that are under way. */
export class Changes {
  readonly #underWay = new Map<Header, Promise<void>>();
  readonly #isAwaited: (header: Header) => boolean;

  constructor(isAwaited: (header: Header) => boolean) {
    this.#isAwaited = isAwaited;
  }

  /** Makes a change once those that were abandoned have settled, unless it has itself been abandoned by then. */
  async make(header: Header, change: () => Promise<void> | undefined): Promise<void> {
    for (const [earlier, settled] of this.#underWay) {
      if (!this.#isAwaited(earlier)) await settled.catch(() => {});
    }
    const made = this.#isAwaited(header) ? change() : undefined;
    if (made === undefined) return;
    this.#underWay.set(header, made);
    await made.finally(() => this.#underWay.delete(header));
  }
}
