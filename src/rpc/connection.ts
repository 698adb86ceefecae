import type { Timer } from "../core/clock.ts";
import { expectFault, Fault, must } from "../core/errors.ts";
import type { Host } from "../sys/host.ts";
import type { Address, Stream } from "../sys/network.ts";
import { type Channel, type ChannelOwner, type IncomingFrame, protocolBreach } from "./channel.ts";
import { introduce } from "./handshake.ts";
import type { Credentials } from "./method.ts";
import type { Notice, PendingCall } from "./outgoing.ts";
import { StreamChannel } from "./stream-channel.ts";
import { Window } from "./window.ts";

const CONNECT_TIMEOUT_MS = 3000;
export const MAX_WAITING_CALLS = 65_536;
/** After one sweep for late calls, the next is at least this far off, so that many timeouts cost few sweeps. */
const SWEEP_GAP_MS = 5;

/** A client's end of one connection, from dialling until it closes. It is never reopened. */
export class Connection implements ChannelOwner {
  readonly #host: Host;
  readonly #address: Address;
  readonly #onClosed: () => void;

  /** Set while the handshake runs. */
  #stream: Stream | undefined;
  #link: { readonly channel: Channel; readonly window: Window } | undefined;
  #aborted = false;

  /** From `#firstWaiting` on, what waits for the handshake or, calls only, for the window. */
  #waiting: (PendingCall | Notice)[] = [];
  #firstWaiting = 0;
  /** By id. A call that timed out stays, and keeps its share of the window, until the server answers it. */
  readonly #inFlight: (PendingCall | undefined)[] = [];
  readonly #freeIds: number[] = [];
  #arriving: PendingCall | undefined;

  /** One timer serves all deadlines. It is not moved when a call finishes, so it mostly finds nothing late. */
  #sweepTimer: Timer | undefined;
  #sweepAt = Infinity;

  constructor(host: Host, address: Address, credentials: Credentials, onClosed: () => void) {
    this.#host = host;
    this.#address = address;
    this.#onClosed = onClosed;
    this.#dial(credentials).catch((error: unknown) => this.close(expectFault(error)));
  }

  get open(): boolean {
    return this.#link === undefined ? !this.#aborted : this.#link.channel.open;
  }

  call(call: PendingCall): void {
    const waiting = this.#waiting.length - this.#firstWaiting;
    if (waiting >= MAX_WAITING_CALLS) {
      this.#host.metrics.count("rpc_queue_full");
      throw new Fault("Busy", `${waiting} calls already wait for ${this.#address}: make fewer at once`);
    }
    this.#sweepBy(call.deadline);
    if (waiting > 0 || !this.#launch(call)) this.#waiting.push(call);
  }

  notify(notice: Notice): void {
    if (this.#link === undefined) this.#waiting.push(notice);
    else this.#link.channel.send(notice);
  }

  /** Fails every call with `reason`, as soon as its buffers are free. */
  close(reason: Fault): void {
    if (this.#link !== undefined) {
      this.#link.channel.close(reason);
    } else if (!this.#aborted) {
      this.#aborted = true;
      this.#stream?.close();
      this.closed(reason);
    }
  }

  place(frame: IncomingFrame): readonly Uint8Array[] | undefined {
    const call = this.#inFlight[frame.id];
    if (call === undefined || call.answered || (frame.kind !== "reply" && frame.kind !== "fault")) {
      this.close(protocolBreach(this.#address, "a frame that answers no request"));
      return undefined;
    }
    this.#arriving = call;
    return call.place(frame);
  }

  arrived(): void {
    const call = must(this.#arriving);
    this.#arriving = undefined;
    call.receiving = false;
    this.#retireIfDone(call);
  }

  closed(reason: Fault): void {
    this.#sweepTimer?.cancel();
    for (const each of [...this.#inFlight.splice(0), ...this.#takeWaiting()]) {
      if (each?.kind === "request") {
        each.fail(reason);
        each.settle();
      } else {
        each?.released();
      }
    }
    this.#onClosed();
  }

  async #dial(credentials: Credentials): Promise<void> {
    const stream = await this.#host.network.connect(this.#address, CONNECT_TIMEOUT_MS);
    if (this.#aborted) return stream.close();
    this.#stream = stream;
    const window = new Window(await introduce(this.#host, stream, this.#address, credentials));
    if (this.#aborted) return;
    this.#stream = undefined;
    this.#link = { channel: new StreamChannel(this.#host, stream, this.#address, this), window };
    for (const each of this.#takeWaiting()) {
      if (each.kind === "notice") this.notify(each);
      else if (this.#waiting.length > 0 || !this.#launch(each)) this.#waiting.push(each);
    }
  }

  #takeWaiting(): (PendingCall | Notice)[] {
    const waiting = this.#waiting.slice(this.#firstWaiting);
    this.#waiting = [];
    this.#firstWaiting = 0;
    return waiting;
  }

  /** Sends the call if the window has room. */
  #launch(call: PendingCall): boolean {
    const link = this.#link;
    if (link === undefined || !link.channel.open || !link.window.admit(call.weight)) return false;
    call.id = this.#freeIds.pop() ?? this.#inFlight.length;
    call.sending = call.segments.length > 0;
    call.onReleased = this.#retireIfDone;
    this.#inFlight[call.id] = call;
    link.channel.send(call);
    return true;
  }

  /** An answer can come before the stream reports the request sent, so either may be the last step. */
  readonly #retireIfDone = (call: PendingCall): void => {
    if (!call.answered || call.sending || call.receiving) return;
    this.#inFlight[call.id] = undefined;
    this.#freeIds.push(call.id);
    must(this.#link).window.release(1, call.weight);
    call.settle();
    if (this.#waiting.length > 0) this.#launchWaiting();
  };

  #launchWaiting(): void {
    let next = this.#waiting[this.#firstWaiting];
    while (next?.kind === "request" && this.#launch(next)) {
      this.#host.metrics.count("rpc_window_wait");
      next = this.#waiting[++this.#firstWaiting];
    }
    if (2 * this.#firstWaiting >= this.#waiting.length) this.#waiting = this.#takeWaiting();
  }

  #sweepBy(time: number): void {
    if (time >= this.#sweepAt) return;
    const { clock } = this.#host;
    this.#sweepTimer?.cancel();
    this.#sweepAt = time;
    this.#sweepTimer = clock.after(time - clock.now(), this.#sweep);
  }

  readonly #sweep = (): void => {
    const now = this.#host.clock.now();
    const waiting = this.#takeWaiting();
    let nextDeadline = Infinity;
    for (const call of [...this.#inFlight, ...waiting]) {
      if (call?.kind !== "request" || call.settled) continue;
      if (call.deadline > now) nextDeadline = Math.min(nextDeadline, call.deadline);
      else this.#timeOut(call);
    }
    this.#waiting = waiting.filter((each) => each.kind === "notice" || !each.settled);
    this.#launchWaiting();
    this.#dropIfOnlyLateCallsRemain();
    this.#sweepAt = Infinity;
    this.#sweepBy(Math.max(nextDeadline, now + SWEEP_GAP_MS));
  };

  #timeOut(call: PendingCall): void {
    this.#host.metrics.count("rpc_timeout");
    call.timeOut(this.#address);
    if (call.sending || call.receiving) {
      // Only ending the stream gets the caller's buffers back.
      this.#host.metrics.count("rpc_timeout_mid_transfer");
      this.#drop("a transfer stalled");
    } else {
      call.settle();
    }
  }

  /** The peer may have lost power, in which case no byte will ever say so. A new connection finds out. */
  #dropIfOnlyLateCallsRemain(): void {
    const calls = this.#inFlight.filter((call) => call !== undefined);
    if (calls.length > 0 && calls.every((call) => call.settled)) this.#drop("every request on it timed out");
  }

  #drop(why: string): void {
    this.#host.metrics.count("rpc_connection_dropped");
    this.close(new Fault("Unreachable", `the connection to ${this.#address} was dropped because ${why}`));
  }
}
