import { closeSync, fsyncSync, mkdirSync, openSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { dirname } from "node:path";

export const DRAFT_SUFFIX = ".new";

/** After a power cut the file is whole or as it was. Only its owner may read it. One writer at a time. */
export function writeDurably(path: string, text: string): void {
  const draft = path + DRAFT_SUFFIX;
  rmSync(draft, { force: true });
  writeFileSync(draft, text, { mode: 0o600, flag: "wx" });
  flush(draft);
  renameSync(draft, path);
  flush(dirname(path));
}

/** Makes the absolute `path` and its missing parents, for the owner alone and with their names durable. */
export function makeDirectory(path: string): void {
  const first = mkdirSync(path, { recursive: true, mode: 0o700 });
  if (first === undefined) return;
  for (let made = path; made.length >= first.length; made = dirname(made)) flush(dirname(made));
}

function flush(path: string): void {
  const fd = openSync(path, "r");
  try {
    fsyncSync(fd);
  } finally {
    closeSync(fd);
  }
}
