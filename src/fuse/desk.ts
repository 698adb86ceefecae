/** Performs errands for the programs on a mount, with their own rights. `desk-protocol.ts` has the calls. */
import { readFile } from "node:fs/promises";
import { posix } from "node:path";
import { type ByteString, NO_BYTES } from "../core/bytes.ts";
import { Fault, isFault } from "../core/errors.ts";
import { encode } from "../core/layout.ts";
import { listTrash } from "../files/errands.ts";
import { ERRNO } from "../sys/libc.ts";
import { callerOf } from "./callers.ts";
import type { Context } from "./context.ts";
import { decodeRequest, parseDeskName } from "./desk-protocol.ts";
import { Exchanges } from "./exchanges.ts";
import { coveredPaths, parseMountTable } from "./mount-table.ts";
import type { Header, Request } from "./request.ts";

export class Desk {
  readonly #context: Context;
  readonly #exchanges: Exchanges;
  /** A listing of the trash takes memory, so they run one at a time. */
  #lastListing: Promise<unknown> = Promise.resolve();

  constructor(context: Context) {
    this.#context = context;
    this.#exchanges = new Exchanges(context.host.clock);
  }

  /** Gives the value that answers the call, unless it has answered it. */
  async serve({ op, header, name }: Request<"getxattr" | "setxattr">): Promise<Buffer | undefined> {
    const call = parseDeskName(name);
    const id = { uid: header.uid, node: header.node, ticket: call.ticket };
    if (op === "setxattr" && call.verb !== "start") throw new Fault("Unsupported", "this call is a getxattr");
    switch (call.verb) {
      case "add":
        this.#exchanges.add(id, call.piece);
        return NO_BYTES;
      case "start":
        this.#exchanges.start(id, (request) => this.#perform(header, request, op === "setxattr"));
        return NO_BYTES;
      case "read":
        return this.#exchanges.read(id, call.offset);
      case "stale":
        this.#context.channel.fail(header, ERRNO.ESTALE);
        return undefined;
    }
  }

  /** It learns who calls before its first wait, while that thread is still held in the call. */
  async #perform(header: Header, encoded: Buffer, mayChange: boolean): Promise<Buffer> {
    const { files, nodes, channel } = this.#context;
    const caller = callerOf(header);
    const { errand, request } = decodeRequest(encoded);
    const paths = errand.changes?.(request);
    if (paths !== undefined && !mayChange) throw new Fault("NotPermitted", "a change must be started by setxattr");
    if (paths?.length) await this.#checkUncovered(header, paths);

    const cached = new Set<number>();
    const perform = () =>
      errand.perform(
        {
          client: files,
          inode: header.node,
          caller,
          maySetQuotas: caller.uid === 0 || caller.uid === process.geteuid?.(),
          onChanged: (inode) => void (nodes.get(inode) && cached.add(inode)),
        },
        request,
      );
    try {
      const performed = errand.name === listTrash.name ? this.#lastListing.then(perform) : perform();
      if (errand.name === listTrash.name) this.#lastListing = Promise.allSettled([performed]).then(() => {});
      return encode(errand.response, await performed);
    } finally {
      for (const inode of cached) {
        const node = nodes.get(inode);
        if (node !== undefined) node.recent = undefined;
        await channel.expireAttributes(inode);
      }
    }
  }

  /** Where the caller has something else mounted, such as a read-only view, the kernel would not let it reach. */
  async #checkUncovered({ node, thread }: Header, paths: readonly ByteString[]): Promise<void> {
    const table = await readFile(`/proc/${thread}/mountinfo`, "latin1").catch(() => "");
    if (table === "") throw new Fault("NotPermitted", "the mount cannot see this process's mounts in /proc");
    for (const covered of coveredPaths(parseMountTable(table), this.#context.device)) {
      const way = await this.#wayFrom(node, covered);
      if (way !== undefined && paths.some((path) => overlap(way, path))) {
        throw new Fault("InUse", "something is mounted there or below; unmount it, or name a path beside it");
      }
    }
  }

  /** The rest of a path from the mount's root, if it passes through `node`. */
  async #wayFrom(node: number, path: ByteString): Promise<ByteString | undefined> {
    const names = path.split("/").filter((name) => name !== "");
    let at = this.#context.channel.root;
    for (const [i, name] of names.entries()) {
      if (at === node) return names.slice(i).join("/");
      try {
        at = (await this.#context.files.lookup(at, name)).id;
      } catch (error) {
        if (isFault(error, "NotFound") || isFault(error, "NotDirectory") || isFault(error, "StaleFile")) break;
        throw error;
      }
    }
    return undefined;
  }
}

/** Whether one lies at or below the other. */
function overlap(a: ByteString, b: ByteString): boolean {
  const [first, second] = [posix.join("/", a, "/"), posix.join("/", b, "/")];
  return first.startsWith(second) || second.startsWith(first);
}
