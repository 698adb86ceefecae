/** What the client works out from a file's inode. */
import type { ClusterLink } from "../chain/link.ts";
import { Fault, must } from "../core/errors.ts";
import { type FileLayout, stripeChains } from "../placement/stripe.ts";
import type { FileState, Inode } from "../protocol/meta.ts";

export type FileInode = Inode & { readonly file: FileState };

export function isFile(inode: Inode): inode is FileInode {
  return inode.file !== undefined;
}

export function expectFile(inode: Inode): FileInode {
  if (isFile(inode)) return inode;
  if (inode.type === "directory") throw new Fault("IsDirectory", "it is a directory");
  throw new Fault("Invalid", `it is a ${inode.type}, not a regular file`);
}

/** Replies can pass each other. This gives `reply`, but with the content that `known` tells of if that is later. */
export function catchUpInode(reply: FileInode, known: FileInode | undefined): FileInode {
  if (known === undefined) return reply;
  const lead =
    known.file.generation - reply.file.generation ||
    known.file.contentVersion - reply.file.contentVersion ||
    known.length - reply.length;
  return lead > 0 ? { ...reply, length: known.length, mtime: known.mtime, file: known.file } : reply;
}

/** The chain of each chunk of one file. */
export class Stripe {
  readonly chunkSize: number;
  readonly #chains: readonly number[];

  constructor(link: ClusterLink, layout: FileLayout) {
    const table = link.routing.table(layout.table);
    if (table === undefined) throw new Fault("NotServing", `chain table ${layout.table} is not in the routing yet`);
    this.chunkSize = layout.chunkSize;
    this.#chains = stripeChains(layout, table);
  }

  chainOf(chunk: number): number {
    return must(this.#chains[chunk % this.#chains.length]);
  }
}
