/**
 * Bytes held in a string, one character each. Keys and names use it because it
 * sorts in byte order with `<`, compares with `===` and works as a Map key.
 */
export type ByteString = string;

export const KiB = 1024;
export const MiB = 1024 * KiB;
export const GiB = 1024 * MiB;

export const NO_BYTES: Buffer = Buffer.alloc(0);

const TWO_TO_32 = 2 ** 32;

/** A Buffer over the same memory. */
export function asBuffer(bytes: Uint8Array): Buffer {
  return Buffer.isBuffer(bytes) ? bytes : Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length);
}

export function toByteString(bytes: Uint8Array): ByteString {
  return asBuffer(bytes).toString("latin1");
}

export function fromByteString(bytes: ByteString): Buffer {
  return Buffer.from(bytes, "latin1");
}

export function encodeUtf8(text: string): ByteString {
  return Buffer.from(text).toString("latin1");
}

export function decodeUtf8(bytes: ByteString): string {
  return fromByteString(bytes).toString();
}

/** Big-endian, so that numbers sort as their keys do. */
export function ordered32(value: number): ByteString {
  return String.fromCharCode(value >>> 24, (value >>> 16) & 0xff, (value >>> 8) & 0xff, value & 0xff);
}

/** Big-endian, for integers below 2^53. */
export function ordered64(value: number): ByteString {
  return ordered32(Math.floor(value / TWO_TO_32)) + ordered32(value >>> 0);
}

/** Reads back `ordered32` (width 4) or `ordered64` (width 8). */
export function readOrdered(bytes: ByteString, at: number, width: number): number {
  let value = 0;
  for (let i = at; i < at + width; i++) value = value * 256 + bytes.charCodeAt(i);
  return value;
}

/** The first key after `key`. */
export function keyAfter(key: ByteString): ByteString {
  return `${key}\0`;
}

/** The first key after all that start with `prefix`, which must have a byte below 0xff. */
export function prefixEnd(prefix: ByteString): ByteString {
  let last = prefix.length - 1;
  while (prefix.charCodeAt(last) === 0xff) last--;
  return prefix.slice(0, last) + String.fromCharCode(prefix.charCodeAt(last) + 1);
}

/** Little-endian and unchecked. Buffer's own accessors make five calls each, which was half of all calls in a write. */
export function getU32(bytes: Uint8Array, at: number): number {
  const low = (bytes[at] as number) | ((bytes[at + 1] as number) << 8);
  return (low | ((bytes[at + 2] as number) << 16) | ((bytes[at + 3] as number) << 24)) >>> 0;
}

export function putU32(bytes: Uint8Array, at: number, value: number): void {
  bytes[at] = value;
  bytes[at + 1] = value >>> 8;
  bytes[at + 2] = value >>> 16;
  bytes[at + 3] = value >>> 24;
}

export function totalLength(parts: readonly Uint8Array[]): number {
  let length = 0;
  for (const part of parts) length += part.length;
  return length;
}
