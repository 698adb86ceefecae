/** Operands that are not UTF-8. Node hands them over spoilt, so they are read again from the kernel. */
import { isUtf8 } from "node:buffer";
import { readFileSync } from "node:fs";

/** Such an operand's bytes above 127 are held as surrogates without partners, which no text has. */
const ESCAPE_BASE = 0xdc00;
const ESCAPED = /([\udc80-\udcff])/u;

export function exactArguments(): string[] {
  const given = process.argv.slice(2);
  if (!given.some((word) => word.includes("\ufffd"))) return given;
  const words = readFileSync("/proc/self/cmdline", "latin1").split("\0").slice(0, -1).slice(-given.length);
  const escaped = (byte: string) => String.fromCharCode(ESCAPE_BASE + byte.charCodeAt(0));
  return words.map((word) => {
    const bytes = Buffer.from(word, "latin1");
    return isUtf8(bytes) ? bytes.toString() : word.replace(/[\x80-\xff]/g, escaped);
  });
}

export function bytesOf(operand: string): Buffer {
  const parts = operand.split(ESCAPED);
  return Buffer.concat(
    parts.map((part, i) => (i % 2 ? Buffer.of(part.charCodeAt(0) - ESCAPE_BASE) : Buffer.from(part))),
  );
}

/** As the library takes it. */
export function pathOf(operand: string): string | Buffer {
  return operand.isWellFormed() ? operand : bytesOf(operand);
}
