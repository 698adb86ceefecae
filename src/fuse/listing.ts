import type { ByteString } from "../core/bytes.ts";
import type { DirectoryPage } from "../files/client.ts";
import type { DirectoryEntry, Inode } from "../protocol/meta.ts";

/**
 * The entries of an open directory, as far as they have been read. An offset is a place in this list, which only
 * grows until the program rewinds, so offsets hold while the directory changes.
 */
export class Listing {
  #entries: DirectoryEntry[] = [];
  /** The name after which the next page starts. Undefined once the last page is in. */
  #after: ByteString | undefined = "";

  /**
   * Gives up to `limit` entries from `offset` on, and none only at the end. Only those fetched by this very call carry
   * attributes, because the kernel would take older ones for news.
   */
  async read(
    offset: number,
    limit: number,
    fetch: (after: ByteString) => Promise<DirectoryPage>,
  ): Promise<DirectoryEntry[]> {
    if (offset === 0) {
      this.#entries = [];
      this.#after = "";
    }
    const entries = this.#entries;
    let fresh: readonly DirectoryEntry[] = [];
    while (this.#after !== undefined && entries.length <= offset) {
      const known = entries.length;
      const page: DirectoryPage = await fetch(this.#after);
      // This call was interrupted, and a later one has moved on.
      if (entries !== this.#entries) return [];
      if (entries.length !== known) continue;
      if (known === 0) entries.push(...dots(page.directory));
      fresh = page.entries;
      for (const { name, id, type } of fresh) entries.push({ name, id, type });
      this.#after = page.more ? fresh.at(-1)?.name : undefined;
    }
    const firstFresh = entries.length - fresh.length - offset;
    return entries
      .slice(offset, offset + limit)
      .map((entry, i) => (i < firstFresh ? entry : (fresh[i - firstFresh] ?? entry)));
  }
}

function dots({ id, directory }: Inode): DirectoryEntry[] {
  return [
    { name: ".", id, type: "directory" },
    { name: "..", id: directory?.parent ?? id, type: "directory" },
  ];
}
