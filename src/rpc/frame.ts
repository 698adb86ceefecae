/**
 * A frame on a byte stream: a header, a u32 length for each segment, the message, then the segments.
 * Integers are little-endian. A change here raises `PROTOCOL_VERSION`.
 */
import { putU32 } from "../core/bytes.ts";
import { FRAME_KINDS, type OutgoingFrame } from "./channel.ts";

/** Offsets of u32s. The low half of the first is a place in `FRAME_KINDS`, and its high half is the method. */
export const HEADER = { kindAndMethod: 0, id: 4, replyRoom: 8, segmentCount: 12, messageLength: 16 } as const;
export const HEADER_LENGTH = 20;
export const SEGMENT_ENTRY_LENGTH = 4;

/** Writes the header and the segments' lengths, and returns where the message goes. */
export function writeHeader(frame: OutgoingFrame, into: Buffer, start: number): number {
  putU32(into, start + HEADER.kindAndMethod, FRAME_KINDS.indexOf(frame.kind) | (frame.method << 16));
  putU32(into, start + HEADER.id, frame.id);
  putU32(into, start + HEADER.replyRoom, frame.replyRoom);
  putU32(into, start + HEADER.segmentCount, frame.segments.length);
  putU32(into, start + HEADER.messageLength, frame.message.length);
  let at = start + HEADER_LENGTH;
  for (const segment of frame.segments) {
    putU32(into, at, segment.length);
    at += SEGMENT_ENTRY_LENGTH;
  }
  return at;
}
