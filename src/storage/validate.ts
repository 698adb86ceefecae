/** Refuses client requests that pass the protocol's limits, before a target acts on any part of them. */
import type { ByteString } from "../core/bytes.ts";
import { Fault } from "../core/errors.ts";
import {
  END_OF_CHUNK_KEYS,
  FIRST_USER_KEY,
  MAX_ATTRIBUTES_LENGTH,
  MAX_BATCH_LENGTH,
  MAX_CHUNK_SIZE,
  MAX_KEY_LENGTH,
  MAX_READ_BYTES,
  MAX_UPDATE_TEXT,
  type UpdateRequest,
  type WireRead,
} from "../protocol/chunks.ts";

const MAX_SLOT_LENGTH = 64;

export function validateUpdate({ slot, conditions, changes }: UpdateRequest, payloads: number): void {
  within(slot.length, MAX_SLOT_LENGTH, "bytes in its slot");
  within(conditions.length, MAX_BATCH_LENGTH, "conditions");
  within(changes.length, MAX_BATCH_LENGTH, "changes");
  for (const { key } of conditions) validateKey(key);
  let text = 0;
  let writes = 0;
  for (const change of changes) {
    if (change.kind === "removeRange") {
      text += validateKey(change.start) + validateEnd(change.end);
      continue;
    }
    text += validateKey(change.key);
    if (change.kind === "write" || change.kind === "append") writes++;
    if (change.kind === "lose") within(change.offset + change.length, MAX_CHUNK_SIZE, "bytes in a chunk");
    if (change.kind === "attributes")
      text += within(change.attributes.length, MAX_ATTRIBUTES_LENGTH, "attribute bytes");
    if (change.kind === "append" && changes.some((other) => other.kind !== "append" && resizes(other, change.key))) {
      throw new Fault("Invalid", "an update cannot both append to a chunk and change its data in another way");
    }
  }
  within(text, MAX_UPDATE_TEXT, "bytes of keys and attributes");
  if (writes !== payloads) throw new Fault("Invalid", `an update with ${writes} writes came with ${payloads} payloads`);
}

export function validateReads(reads: readonly WireRead[]): void {
  within(reads.length, MAX_BATCH_LENGTH, "reads");
  let total = 0;
  for (const { key, offset, length } of reads) {
    validateKey(key);
    within(offset + length, MAX_CHUNK_SIZE, "bytes in a chunk");
    total += length;
  }
  within(total, MAX_READ_BYTES, "bytes to read");
}

export function validateListing(start: ByteString, end: ByteString, limit: number): void {
  validateKey(start);
  validateEnd(end);
  within(limit, MAX_BATCH_LENGTH, "chunks to list");
}

function resizes(change: UpdateRequest["changes"][number], key: ByteString): boolean {
  if (change.kind === "removeRange") return key >= change.start && key < change.end;
  return change.key === key && change.kind !== "attributes";
}

function validateKey(key: ByteString): number {
  if (key < FIRST_USER_KEY || key >= END_OF_CHUNK_KEYS) {
    throw new Fault("Invalid", "a chunk's key must start with a byte from 1 to 254");
  }
  return within(key.length, MAX_KEY_LENGTH, "bytes in a key");
}

function validateEnd(end: ByteString): number {
  return end === END_OF_CHUNK_KEYS ? end.length : validateKey(end);
}

function within(amount: number, limit: number, what: string): number {
  if (amount > limit) throw new Fault("TooLarge", `a request has ${amount} ${what}, and the limit is ${limit}`);
  return amount;
}
