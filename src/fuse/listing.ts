import type { DirectoryEntry, Inode } from "../protocol/meta.ts";

export interface Page {
  readonly directory: Inode;
  readonly entries: readonly DirectoryEntry[];
  readonly more: boolean;
}

/**
 * The entries of an open directory, as far as they have been read. An offset is a place in this list, which only
 * grows until the program rewinds, so offsets hold while the directory changes.
 */
export class Listing {
  readonly #dots: readonly DirectoryEntry[];
  #entries: DirectoryEntry[] = [];
  #more = true;

  constructor({ id, directory }: Inode) {
    this.#dots = [
      { name: ".", id, type: "directory" },
      { name: "..", id: directory?.parent ?? id, type: "directory" },
    ];
    this.#rewind();
  }

  /**
   * Gives up to `limit` entries from `offset` on, and none only at the end. Only those fetched by this very call carry
   * attributes, because the kernel would take older ones for news.
   */
  async read(offset: number, limit: number, fetch: (after: string) => Promise<Page>): Promise<DirectoryEntry[]> {
    if (offset === 0) this.#rewind();
    let fresh: readonly DirectoryEntry[] = [];
    while (this.#more && this.#entries.length <= Math.max(offset, this.#dots.length)) {
      const entries = this.#entries;
      const last = entries.length > this.#dots.length ? entries.at(-1) : undefined;
      const page = await fetch(last?.name ?? "");
      // An interrupted call may come back after a later one has moved on.
      if (entries !== this.#entries || (last ?? this.#dots.at(-1)) !== entries.at(-1)) continue;
      fresh = page.entries;
      for (const { name, id, type } of fresh) entries.push({ name, id, type });
      this.#more = page.more;
    }
    const firstFresh = this.#entries.length - fresh.length;
    return this.#entries.slice(offset, offset + limit).map((entry, i) => fresh[offset + i - firstFresh] ?? entry);
  }

  #rewind(): void {
    this.#entries = [...this.#dots];
    this.#more = true;
  }
}
