/** Open directories. */
import { Fault, isFault } from "../core/errors.ts";
import { type Inode, MAX_LIST_LENGTH } from "../protocol/meta.ts";
import { ENTRY_OUT } from "./abi.ts";
import { CACHE_MS, type Context, nameLifetime, noteEntry } from "./context.ts";
import { type Listed, Listing } from "./listing.ts";
import { stalePath, stepsHold, stepsToCheck } from "./lookup.ts";
import { direntLength, MAX_BODY_LENGTH } from "./reply.ts";
import type { Request } from "./request.ts";

export class Directories {
  readonly #context: Context;
  readonly #open = new Map<number, Listing>();
  #nextHandle = 1;

  constructor(context: Context) {
    this.#context = context;
  }

  async open({ header }: Request<"opendir">): Promise<void> {
    const { channel, body } = this.#context;
    if (!(await stepsHold(this.#context, stepsToCheck(this.#context, header) ?? []))) throw stalePath();
    const handle = this.#nextHandle++;
    if (!channel.reply(header, body.opened(handle, 0).take())) return;
    this.#open.set(handle, new Listing(channel.root));
    this.#countOpen(header.node, 1);
  }

  async read({ header, handle, offset, size, plus }: Request<"readdir">): Promise<void> {
    const { files, channel, body } = this.#context;
    if (offset === 0 && this.#open.has(handle)) this.#open.set(handle, new Listing(channel.root));
    const listing = this.#open.get(handle);
    if (listing === undefined) throw new Fault("BadHandle", "the directory is not open");
    const room = Math.min(size, MAX_BODY_LENGTH);
    const prefix = plus ? ENTRY_OUT.SIZE : 0;
    const likelyToFit = Math.max(1, Math.floor(room / (prefix + direntLength(listing.lastName || "a"))));
    // Attributes that do not fit in this reply go to waste. Names wait for the next.
    const limit = plus ? Math.min(likelyToFit, MAX_LIST_LENGTH) : MAX_LIST_LENGTH;
    const entries = await listing
      .read(offset, (after) => files.readdir(header.node, after, limit, plus))
      .catch(emptyIfRemoved);

    const found: [string, Inode, number][] = [];
    for (const { name, id, type, inode, next } of entries) {
      if (body.length + prefix + direntLength(name) > room) break;
      if (plus && inode !== undefined) {
        const nameMs = nameLifetime(this.#context, header.node, name, inode);
        body.entry(inode, nameMs, CACHE_MS);
        found.push([name, inode, nameMs]);
      } else if (plus) {
        body.blankEntry();
      }
      body.dirent(name, id, type, next);
    }
    if (!channel.reply(header, body.take())) return;
    for (const [name, inode, nameMs] of found) noteEntry(this.#context, header.node, name, inode, nameMs);
  }

  release({ header, handle }: Request<"releasedir">): void {
    if (this.#open.delete(handle)) this.#countOpen(header.node, -1);
    this.#context.channel.reply(header);
  }

  #countOpen(id: number, change: number): void {
    const node = this.#context.nodes.get(id);
    if (node !== undefined) node.opens += change;
  }
}

function emptyIfRemoved(error: unknown): Listed[] {
  if (isFault(error, "StaleFile")) return [];
  throw error;
}
