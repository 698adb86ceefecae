/** What a client sends: calls and notices, from when they are made until they settle. */
import { totalLength } from "../core/bytes.ts";
import { expectFault, Fault } from "../core/errors.ts";
import { decode, encode } from "../core/layout.ts";
import { decodeFault, excessOf, type IncomingFrame, NO_SEGMENTS, type OutgoingFrame, tooLarge } from "./channel.ts";
import type { CallOptions, Method } from "./method.ts";

export class Notice implements OutgoingFrame {
  readonly kind = "notice";
  readonly method: number;
  readonly id = 0;
  readonly replyRoom = 0;
  readonly message: Buffer;
  readonly segments: readonly Uint8Array[];
  readonly released: () => void;

  constructor(method: number, message: Buffer, segments: readonly Uint8Array[], released: () => void) {
    this.method = method;
    this.message = message;
    this.segments = segments;
    this.released = released;
  }
}

export class PendingCall<Request = unknown, Response = unknown> implements OutgoingFrame {
  readonly kind = "request";
  readonly method: number;
  id = 0;
  readonly replyRoom: number;
  readonly message: Buffer;
  readonly segments: readonly Uint8Array[];
  readonly weight: number;
  readonly deadline: number;

  /** Whether the channel has borrowed `send`, or `receive`. The call cannot settle meanwhile. */
  sending = false;
  receiving = false;
  /** The server's answer has begun to arrive. */
  answered = false;
  settled = false;
  /** Told when the channel lets go of the request's segments. */
  onReleased: ((call: PendingCall) => void) | undefined;

  readonly #declared: Method<Request, Response>;
  readonly #receive: readonly Uint8Array[];
  readonly #timeoutMs: number;
  readonly #resolve: (response: never) => void;
  readonly #reject: (fault: Fault) => void;
  #response: Response | undefined;
  #fault: Fault | undefined;

  /** Throws `TooLarge` for a call past the limits. */
  constructor(
    declared: Method<Request, Response>,
    request: Request,
    { send = NO_SEGMENTS, receive = NO_SEGMENTS, timeoutMs }: CallOptions,
    now: number,
    resolve: (response: Response) => void,
    reject: (fault: Fault) => void,
  ) {
    const bulkLength = totalLength(send);
    this.method = declared.id;
    this.replyRoom = totalLength(receive);
    this.message = encode(declared.request, request);
    this.segments = send;
    this.weight = this.message.length + bulkLength + this.replyRoom;
    this.deadline = now + timeoutMs;
    this.#declared = declared;
    this.#receive = receive;
    this.#timeoutMs = timeoutMs;
    this.#resolve = resolve;
    this.#reject = reject;
    const excess =
      excessOf(this.message.length, send.length, bulkLength) ?? excessOf(0, receive.length, this.replyRoom);
    if (excess !== undefined) throw tooLarge(`a ${declared.name} request`, excess);
  }

  released(): void {
    if (!this.sending) return;
    this.sending = false;
    this.onReleased?.(this);
  }

  /** Reads the answer's message, and says where its segments go. */
  place(frame: IncomingFrame): readonly Uint8Array[] | undefined {
    this.answered = true;
    this.receiving = true;
    if (this.#fault !== undefined) return undefined;
    try {
      if (frame.kind === "fault") this.#fault = decodeFault(frame);
      else this.#readReply(frame);
    } catch (error) {
      this.#fault = expectFault(error);
    }
    return this.#fault === undefined ? this.#receive : undefined;
  }

  #readReply({ buffer, messageStart, messageEnd, segmentLengths }: IncomingFrame): void {
    for (let i = 0; i < segmentLengths.length; i++) {
      const room = this.#receive[i]?.length ?? 0;
      if ((segmentLengths[i] ?? 0) > room) {
        throw tooLarge(`a ${this.#declared.name} reply`, `segment ${i} is over its ${room} bytes of room`);
      }
    }
    this.#response = decode(this.#declared.response, buffer, messageStart, messageEnd);
  }

  /** Decides the outcome, unless a fault already has. `settle` delivers it. */
  fail(fault: Fault): void {
    this.#fault ??= fault;
  }

  timeOut(peer: string): void {
    this.fail(new Fault("Timeout", `${peer} did not answer a ${this.#declared.name} request in ${this.#timeoutMs} ms`));
  }

  /** Only once the channel borrows nothing of the call's. A second time does nothing. */
  settle(): void {
    this.settled = true;
    if (this.#fault === undefined) this.#resolve(this.#response as never);
    else this.#reject(this.#fault);
  }
}
