import { isFault } from "../core/errors.ts";
import type { FileClient, Place } from "./client.ts";

/** The files of one page are removed side by side. */
const PAGE_LENGTH = 128;

/** Removes a directory and all in it. Follows no symlink, and accepts what others remove meanwhile. */
export async function removeTree(client: FileClient, { parent, name }: Place, directory: number): Promise<void> {
  for (let after = "", more = true; more;) {
    const page = await client.readdir(directory, after, PAGE_LENGTH, false).catch(acceptGone);
    if (page === undefined) return;
    const files = page.entries.filter(({ type }) => type !== "directory");
    await Promise.all(files.map((file) => client.unlink(directory, file.name).catch(acceptGone)));
    for (const entry of page.entries) {
      if (entry.type === "directory") await removeTree(client, { parent: directory, name: entry.name }, entry.id);
      after = entry.name;
    }
    more = page.more;
  }
  await client.rmdir(parent, name).catch(acceptGone);
}

function acceptGone(error: unknown): undefined {
  if (!isFault(error, "NotFound") && !isFault(error, "StaleFile")) throw error;
}
