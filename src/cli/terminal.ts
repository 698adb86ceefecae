/** All that the command prints goes through here. */
import { getSystemErrorMap } from "node:util";
import { Fault } from "../core/errors.ts";

/** Controls, line breaks, and the marks that reorder text: a name holding them could pose as other output. */
const UNSAFE = /[\p{Cc}\p{Zl}\p{Zp}\p{Bidi_Control}]/gu;

export function printable(text: string): string {
  return text.replace(UNSAFE, (character) => escapeBytes(Buffer.from(character)));
}

export function escapeBytes(bytes: ArrayLike<number>): string {
  return Array.from(bytes, (byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("");
}

/** As one word of a shell command that the user may paste. */
export function quoted(word: string): string {
  return /^[\w./:@%+=,-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
}

export function say(line = ""): void {
  process.stdout.write(`${printable(line)}\n`);
}

export function warn(line: string): void {
  process.stderr.write(`catena: ${printable(line)}\n`);
}

/** Reports an expected failure, and lets the command go on to fail at its end. */
export function complain(error: unknown): void {
  warn(explain(error));
  process.exitCode = 1;
}

/** One line for a Fault or a refused system call. Anything else is a bug, and is thrown again. */
export function explain(error: unknown): string {
  if (error instanceof Fault) return error.message;
  const { errno, syscall, path } = error as NodeJS.ErrnoException;
  if (errno === undefined || syscall === undefined) throw error;
  const reason = getSystemErrorMap().get(errno)?.[1] ?? (error as Error).message;
  return `${path ?? syscall}: ${reason}`;
}

export function isErrno(error: unknown, ...codes: string[]): boolean {
  return codes.includes((error as NodeJS.ErrnoException).code ?? "");
}

export function sayColumns(rows: readonly (readonly string[])[]): void {
  const cells = rows.map((row) => row.map(printable));
  const widths: number[] = [];
  for (const row of cells) for (const [i, cell] of row.entries()) widths[i] = Math.max(widths[i] ?? 0, cell.length);
  for (const row of cells) {
    const padded = row.map((cell, i) => cell.padEnd(widths[i] ?? 0));
    say(padded.join("  ").trimEnd());
  }
}

/** Resolves once the bytes have left, so that a slow reader slows the command and the buffer may be reused. */
export function emit(bytes: Uint8Array | string): Promise<void> {
  // A failure reaches the stream's error handler, which ends the process.
  return new Promise((resolve) => process.stdout.write(bytes, () => resolve()));
}
