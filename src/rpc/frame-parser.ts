import { getU32, KiB } from "../core/bytes.ts";
import { type Fault, must } from "../core/errors.ts";
import type { BufferPool } from "../sys/host.ts";
import {
  type Channel,
  type ChannelOwner,
  excessOf,
  FRAME_KINDS,
  type FrameKind,
  type IncomingFrame,
  NO_SEGMENTS,
  protocolBreach,
  tooLarge,
} from "./channel.ts";
import { HEADER, HEADER_LENGTH, SEGMENT_ENTRY_LENGTH } from "./frame.ts";

/** The receive buffer starts small, and doubles whenever small frames fill it. */
const SMALLEST_BUFFER = 2 * KiB;
const LARGEST_BUFFER = 64 * KiB;
/** One frame with this much bulk data foretells another, so little is read ahead and later copied. */
const LARGE_BULK = 32 * KiB;
const MAX_PARTS_PER_RECEIVE = 256;

const NO_LENGTHS: readonly number[] = [];

/** The frame being parsed. Its body is the segments' lengths and the message. */
class Frame implements IncomingFrame {
  kind: FrameKind = "request";
  method = 0;
  id = 0;
  replyRoom = 0;
  segmentCount = 0;
  bodyLength = 0;
  buffer: Buffer;
  messageStart = 0;
  messageEnd = 0;
  segmentLengths = NO_LENGTHS;
  bulkLength = 0;

  constructor(buffer: Buffer) {
    this.buffer = buffer;
  }
}

/**
 * Turns a stream's bytes into frames. One receive may bring many small frames into the buffer.
 * Whatever a frame still lacks after that is received in place, straight into its targets.
 */
export class FrameParser {
  readonly #pool: BufferPool;
  readonly #peer: string;
  readonly #channel: Channel;
  readonly #owner: ChannelOwner;
  readonly #frame: Frame;

  #buffer: Buffer;
  /** Between receives, the bytes from 0 to `#end` are less than a header. */
  #end = 0;

  #awaiting: "header" | "body" | "bulk" = "header";
  /** Set while the body is awaited. */
  #body: Buffer | undefined;
  /** Where the awaited bytes go. Bytes with no target are dropped. */
  #targets: readonly Uint8Array[] | undefined;
  #lengths = NO_LENGTHS;
  /** The first target that is not full, and how much it has. */
  #index = 0;
  #filled = 0;
  #missing = 0;
  /** How much of the receive under way goes straight to targets. */
  #inPlace = 0;

  constructor(pool: BufferPool, peer: string, channel: Channel, owner: ChannelOwner) {
    this.#pool = pool;
    this.#peer = peer;
    this.#channel = channel;
    this.#owner = owner;
    this.#buffer = pool.take(SMALLEST_BUFFER);
    this.#frame = new Frame(this.#buffer);
  }

  /** Where the next receive should put its bytes. */
  room(): Uint8Array[] {
    const parts: Uint8Array[] = [];
    this.#inPlace = 0;
    if (this.#targets !== undefined) {
      for (let i = this.#index, from = this.#filled; i < this.#lengths.length; i++, from = 0) {
        const length = must(this.#lengths[i]);
        if (length === 0) continue;
        const target = must(this.#targets[i]);
        parts.push(from === 0 && length === target.length ? target : target.subarray(from, length));
        this.#inPlace += length - from;
        if (parts.length === MAX_PARTS_PER_RECEIVE) return parts;
      }
    }
    const buffer = this.#buffer;
    const dropping = this.#missing > this.#inPlace;
    const limit = this.#frame.bulkLength >= LARGE_BULK && !dropping ? SMALLEST_BUFFER : buffer.length;
    parts.push(this.#end === 0 && limit === buffer.length ? buffer : buffer.subarray(this.#end, limit));
    return parts;
  }

  /** Takes in what was received into `room()`. Bad input closes the channel. */
  received(length: number): void {
    const inPlace = Math.min(length, this.#inPlace);
    if (inPlace > 0) this.#fill(inPlace, undefined);
    const end = this.#end + length - inPlace;
    const at = this.#parse(end);
    if (!this.#channel.open) return;

    const buffer = this.#buffer;
    const outgrown = end === buffer.length && end < LARGEST_BUFFER && this.#frame.bulkLength < LARGE_BULK;
    if (outgrown) this.#buffer = this.#pool.take(2 * end);
    this.#end = at < end ? buffer.copy(this.#buffer, 0, at, end) : 0;
    if (outgrown) this.#pool.give(buffer);
  }

  /** Once no receive is under way. */
  release(): void {
    this.#pool.give(this.#buffer);
    if (this.#body !== undefined) this.#pool.give(this.#body);
  }

  /** Returns where the bytes that it could not use begin. */
  #parse(end: number): number {
    let at = 0;
    while (this.#channel.open) {
      if (this.#awaiting === "header") {
        if (end - at < HEADER_LENGTH) break;
        at = this.#takeHeader(at, end);
        continue;
      }
      const length = Math.min(this.#missing, end - at);
      this.#fill(length, at);
      at += length;
      if (this.#missing > 0) break;
      if (this.#awaiting === "body") this.#finishBody();
      else this.#finishFrame();
    }
    return at;
  }

  #takeHeader(start: number, end: number): number {
    const buffer = this.#buffer;
    const bodyStart = start + HEADER_LENGTH;
    const fault = this.#readHeader(start);
    const { bodyLength } = this.#frame;
    if (fault !== undefined) {
      this.#channel.close(fault);
    } else if (bodyStart + bodyLength <= end) {
      this.#takeBody(buffer, bodyStart);
      return bodyStart + bodyLength;
    } else {
      this.#body = this.#pool.take(bodyLength);
      this.#await("body", [this.#body], [bodyLength], bodyLength);
    }
    return bodyStart;
  }

  #readHeader(start: number): Fault | undefined {
    const buffer = this.#buffer;
    const kindAndMethod = getU32(buffer, start + HEADER.kindAndMethod);
    const kind = FRAME_KINDS[kindAndMethod & 0xffff];
    if (kind === undefined) return protocolBreach(this.#peer, "a frame of an unknown kind");
    const frame = this.#frame;
    const messageLength = getU32(buffer, start + HEADER.messageLength);
    frame.kind = kind;
    frame.method = kindAndMethod >>> 16;
    frame.id = getU32(buffer, start + HEADER.id);
    frame.replyRoom = getU32(buffer, start + HEADER.replyRoom);
    frame.segmentCount = getU32(buffer, start + HEADER.segmentCount);
    frame.bodyLength = frame.segmentCount * SEGMENT_ENTRY_LENGTH + messageLength;
    return this.#checkLimits(messageLength, frame.segmentCount, frame.replyRoom);
  }

  #checkLimits(messageLength: number, segmentCount: number, bulkLength: number): Fault | undefined {
    const excess = excessOf(messageLength, segmentCount, bulkLength);
    return excess === undefined ? undefined : tooLarge(`a frame from ${this.#peer}`, excess);
  }

  #finishBody(): void {
    const body = must(this.#body);
    this.#body = undefined;
    this.#takeBody(body, 0);
    this.#pool.give(body);
  }

  #takeBody(buffer: Buffer, start: number): void {
    const frame = this.#frame;
    const lengths: number[] = [];
    let bulkLength = 0;
    let at = start;
    for (; lengths.length < frame.segmentCount; at += SEGMENT_ENTRY_LENGTH) {
      const length = getU32(buffer, at);
      lengths.push(length);
      bulkLength += length;
    }
    frame.buffer = buffer;
    frame.messageStart = at;
    frame.messageEnd = start + frame.bodyLength;
    frame.segmentLengths = lengths;
    frame.bulkLength = bulkLength;
    const fault = this.#checkLimits(0, 0, bulkLength);
    if (fault === undefined) this.#await("bulk", this.#owner.place(frame), lengths, bulkLength);
    else this.#channel.close(fault);
  }

  #finishFrame(): void {
    this.#await("header", NO_SEGMENTS, NO_LENGTHS, 0);
    this.#owner.arrived();
  }

  #await(
    what: "header" | "body" | "bulk",
    targets: readonly Uint8Array[] | undefined,
    lengths: readonly number[],
    total: number,
  ): void {
    this.#awaiting = what;
    this.#targets = targets;
    this.#lengths = lengths;
    this.#missing = total;
    this.#index = 0;
    this.#filled = 0;
  }

  /** Moves past `length` awaited bytes. They are copied from the buffer at `from`, unless received in place. */
  #fill(length: number, from: number | undefined): void {
    this.#missing -= length;
    if (this.#targets === undefined) return;
    for (let done = 0; done < length;) {
      const lacking = must(this.#lengths[this.#index]) - this.#filled;
      const step = Math.min(lacking, length - done);
      if (from !== undefined && step > 0) {
        this.#buffer.copy(must(this.#targets[this.#index]), this.#filled, from + done, from + done + step);
      }
      done += step;
      this.#filled += step;
      if (step === lacking) {
        this.#index++;
        this.#filled = 0;
      }
    }
  }
}
