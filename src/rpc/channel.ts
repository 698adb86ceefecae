/** The seam between calls and the transport that moves their bytes. */
import { MiB } from "../core/bytes.ts";
import { Fault, isFaultCode } from "../core/errors.ts";
import { decode, encode, struct, text } from "../core/layout.ts";

export const MAX_MESSAGE_LENGTH = 32 * MiB;
export const MAX_SEGMENTS = 4096;
/** For all the segments of one frame: the largest chunk, and room to spare. */
export const MAX_BULK_LENGTH = 80 * MiB;

/** A reply or a fault answers the request with the same id. A notice gets no answer. */
export const FRAME_KINDS = ["request", "notice", "reply", "fault"] as const;
export type FrameKind = (typeof FRAME_KINDS)[number];

export interface FrameHead {
  readonly kind: FrameKind;
  readonly method: number;
  readonly id: number;
  /** In a request, how many bytes of bulk data the caller can take back. */
  readonly replyRoom: number;
}

export interface OutgoingFrame extends FrameHead {
  readonly message: Uint8Array;
  /** Borrowed until `released`. */
  readonly segments: readonly Uint8Array[];
  /** Runs once, when the frame is sent or never will be, and not before `send` returns. */
  released(): void;
}

export interface IncomingFrame extends FrameHead {
  /** Holds the message from `messageStart` to `messageEnd`, only while `place` runs. */
  readonly buffer: Buffer;
  readonly messageStart: number;
  readonly messageEnd: number;
  readonly segmentLengths: readonly number[];
  readonly bulkLength: number;
}

/** Frames come one at a time: `place`, then `arrived`, unless the channel closes in between. */
export interface ChannelOwner {
  /** Says where the segments go, each at the start of its buffer, or `undefined` to drop them. */
  place(frame: IncomingFrame): readonly Uint8Array[] | undefined;
  /** The segments are in place, and their buffers are free. */
  arrived(): void;
  /** Every frame given to `send` so far is about to leave. */
  flushing?(): void;
  /** Runs once, last, when no buffer is borrowed any more. */
  closed(reason: Fault): void;
}

/** Carries frames in order, both ways. */
export interface Channel {
  readonly open: boolean;
  /** Only while it is open. Frames given in one turn leave together. */
  send(frame: OutgoingFrame): void;
  /** The first reason given is the one that the owner hears, later. */
  close(reason: Fault): void;
}

export const NO_SEGMENTS: readonly Buffer[] = [];

/** Says which limit a frame is past, if any. */
export function excessOf(messageLength: number, segmentCount: number, bulkLength: number): string | undefined {
  if (messageLength > MAX_MESSAGE_LENGTH) return `a message of ${messageLength} bytes, over ${MAX_MESSAGE_LENGTH}`;
  if (segmentCount > MAX_SEGMENTS) return `${segmentCount} segments, over ${MAX_SEGMENTS}`;
  if (bulkLength > MAX_BULK_LENGTH) return `${bulkLength} bytes of data, over ${MAX_BULK_LENGTH}`;
  return undefined;
}

export function tooLarge(subject: string, excess: string): Fault {
  return new Fault("TooLarge", `${subject} is too large (${excess}): split it into smaller ones`);
}

export function protocolBreach(peer: string, deed: string): Fault {
  return new Fault("Malformed", `${peer} sent ${deed}: check its version, and the network between`);
}

const WireFault = struct({ code: text, message: text });

export function encodeFault(fault: Fault): Buffer {
  return encode(WireFault, fault);
}

export function decodeFault({ buffer, messageStart, messageEnd }: IncomingFrame): Fault {
  const { code, message } = decode(WireFault, buffer, messageStart, messageEnd);
  return new Fault(isFaultCode(code) ? code : "Internal", message);
}
