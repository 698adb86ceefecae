/** Whole trees, by inode number. */
import type { Changed, ResponseOf } from "../protocol/meta.ts";
import * as trees from "../protocol/trees.ts";
import type { Place } from "./client.ts";
import type { MetaClient } from "./meta-client.ts";

export type Measured = ResponseOf<typeof trees.usage>;

export class Trees {
  readonly #meta: MetaClient;

  constructor(meta: MetaClient) {
    this.#meta = meta;
  }

  /** As `usage` in the protocol describes. */
  measure(inode: number, exact: boolean): Promise<Measured> {
    return this.#meta.call(trees.usage, { inode, exact });
  }

  /** Returns at once, whatever the directory holds. To this client's open files it is as another client's delete. */
  remove({ parent, name }: Place, caller: trees.Caller): Promise<Changed> {
    return this.#meta.mutate(trees.removeTree, { parent, name, caller });
  }
}
