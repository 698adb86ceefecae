/**
 * A frame on a byte stream: a header, a u32 length for each segment, the message, then the segments.
 * Integers are little-endian. A change here raises `PROTOCOL_VERSION`.
 */
import { FRAME_KINDS, type OutgoingFrame } from "./channel.ts";

/** Offsets. The first two fields are u16s and the rest u32s. `kind` is a place in `FRAME_KINDS`. */
export const HEADER = { kind: 0, method: 2, id: 4, replyRoom: 8, segmentCount: 12, messageLength: 16 } as const;
export const HEADER_LENGTH = 20;
export const SEGMENT_ENTRY_LENGTH = 4;

/** Writes the header and the segments' lengths, and returns where the message goes. */
export function writeHeader(frame: OutgoingFrame, into: Buffer, start: number): number {
  into.writeUInt16LE(FRAME_KINDS.indexOf(frame.kind), start + HEADER.kind);
  into.writeUInt16LE(frame.method, start + HEADER.method);
  into.writeUInt32LE(frame.id, start + HEADER.id);
  into.writeUInt32LE(frame.replyRoom, start + HEADER.replyRoom);
  into.writeUInt32LE(frame.segments.length, start + HEADER.segmentCount);
  let at = into.writeUInt32LE(frame.message.length, start + HEADER.messageLength);
  for (const segment of frame.segments) at = into.writeUInt32LE(segment.length, at);
  return at;
}
