import { close, write } from "node:fs";
import * as libc from "../sys/libc.ts";
import type { SystemHost } from "../sys/system.ts";
import { OUT_HEADER, setInt64 } from "./abi.ts";
import { Channel } from "./channel.ts";
import { notice } from "./notices.ts";

/** FUSE_NOTIFY_PRUNE and `struct fuse_notify_prune_out`, of Linux 6.18. Node ids of eight bytes follow. */
const PRUNE = { code: 9, count: 0, SIZE: 16, NODE_SIZE: 8 };

/** A channel whose mount is in the tree. */
export class Attachment extends Channel {
  /** `major:minor`, as the table of mounts has it. */
  readonly device: string | undefined;
  readonly #descriptor: number;

  constructor(host: SystemHost, descriptor: number, root: number, device: string | undefined) {
    super(host, descriptor, root);
    this.#descriptor = descriptor;
    this.device = device;
  }

  /**
   * Asks the kernel to forget those of these nodes that nothing uses. Unlike the invalidation of a name, this takes no
   * directory's lock, so it cannot wait for a request that we must answer. Older kernels refuse it, and keep the nodes.
   */
  prune(nodes: readonly number[]): void {
    // The channel may close its own descriptor before the write has begun.
    const descriptor = this.isOpen ? libc.duplicate(this.#descriptor) : -1;
    if (descriptor < 0) return;
    const start = OUT_HEADER.SIZE + PRUNE.SIZE;
    const message = notice(PRUNE.code, PRUNE.SIZE + nodes.length * PRUNE.NODE_SIZE);
    message.setUint32(OUT_HEADER.SIZE + PRUNE.count, nodes.length, true);
    for (const [i, node] of nodes.entries()) setInt64(message, start + i * PRUNE.NODE_SIZE, node);
    write(descriptor, message, () => close(descriptor, () => {}));
  }
}
