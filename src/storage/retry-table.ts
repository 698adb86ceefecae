/**
 * What each client slot last asked of a chain, and the outcome. The records are chunks without data, so they
 * are written with their update, and copied by resync, like anything else. This is a stored format.
 */
import { type ByteString, fromByteString, prefixEnd, toByteString } from "../core/bytes.ts";
import { decode, encode, struct, u53 } from "../core/layout.ts";
import { NO_VERSION, type Version } from "../core/version.ts";
import { Outcome, type UpdateRequest } from "../protocol/chunks.ts";
import type { Draft } from "./draft.ts";

export const FIRST_SLOT_KEY = "\0slot";
export const END_OF_SLOT_KEYS = prefixEnd(FIRST_SLOT_KEY);
/** Its attributes are a version. Records written up to then may have been forgotten. */
export const HORIZON_KEY = "\0horizon";

const SlotRecord = struct({ sequence: u53, outcome: Outcome });

export function slotKey(slot: ByteString): ByteString {
  return FIRST_SLOT_KEY + slot;
}

/** The outcome of an earlier attempt, "new" if there was none, or "forgotten" if there is no telling. */
export function recall(draft: Draft, { slot, sequence, floor }: UpdateRequest): Outcome | "new" | "forgotten" {
  const stored = draft.attributes(slotKey(slot));
  if (stored === undefined) return floor >= horizon(draft) ? "new" : "forgotten";
  const record = decode(SlotRecord, fromByteString(stored));
  if (record.sequence === sequence) return record.outcome;
  return record.sequence < sequence ? "new" : "forgotten";
}

export function remember(draft: Draft, { slot, sequence }: UpdateRequest, outcome: Outcome): void {
  draft.setAttributes(slotKey(slot), toByteString(encode(SlotRecord, { sequence, outcome })));
}

/** Drops records that were all written at or before `version`. */
export function forget(draft: Draft, keys: readonly ByteString[], version: Version): void {
  for (const key of keys) draft.remove(key);
  if (version > horizon(draft)) draft.setAttributes(HORIZON_KEY, version);
}

function horizon(draft: Draft): Version {
  return draft.attributes(HORIZON_KEY) ?? NO_VERSION;
}
