/** How `ls` and `stat` show a file. */
import { isUtf8 } from "node:buffer";
import type { Stats } from "../index.ts";
import { escapeBytes, printable } from "./terminal.ts";

const TYPE_LETTERS: Record<Stats["type"], string> = {
  file: "-",
  directory: "d",
  symlink: "l",
  fifo: "p",
  socket: "s",
  character: "c",
  block: "b",
};

/** Such as drwxr-xr-x. */
export function formatMode({ type, mode }: Stats): string {
  const triples = [..."sst"].map((special, i) => {
    const bits = mode >> (6 - 3 * i);
    const execute = mode & (0o4000 >> i) ? special.toUpperCase() + special : "-x";
    return `${bits & 4 ? "r" : "-"}${bits & 2 ? "w" : "-"}${execute[bits & 1]}`;
  });
  return TYPE_LETTERS[type] + triples.join("");
}

export function formatTime(time: Date): string {
  return time.toJSON()?.replace(/\.\d+Z$/, "Z") ?? "out of range";
}

/** A terminal gets text that cannot drive it. A program gets the bytes themselves. */
export function showName(name: Buffer): Buffer {
  if (!process.stdout.isTTY) return name;
  const escapeHigh = (byte: string) => escapeBytes([byte.charCodeAt(0)]);
  return Buffer.from(
    printable(isUtf8(name) ? name.toString() : name.toString("latin1").replace(/[^ -~]/g, escapeHigh)),
  );
}
