/** The exchanges under way at a mount's desk. Any local user can begin one, so all that they hold is bounded. */
import { MiB, NO_BYTES } from "../core/bytes.ts";
import type { Clock } from "../core/clock.ts";
import { expectFault, Fault } from "../core/errors.ts";
import { encode } from "../core/layout.ts";
import { BYTES_PER_READ, MAX_REQUEST_BYTES, Outcome } from "./desk-protocol.ts";

export const MAX_EXCHANGES_PER_USER = 64;
const MAX_EXCHANGES = 1024;
/** For all the outcomes that take more than one read. */
const MAX_HELD_BYTES = 128 * MiB;
/** How long an exchange waits for its program's next call. */
export const IDLE_MS = 30_000;

export interface ExchangeId {
  readonly uid: number;
  readonly node: number;
  readonly ticket: string;
}

interface Exchange {
  readonly uid: number;
  request: Buffer;
  outcome: Promise<Buffer> | undefined;
  heldBytes: number;
  /** Never, while its errand runs. */
  endsAt: number;
}

export class Exchanges {
  readonly #clock: Clock;
  readonly #open = new Map<string, Exchange>();

  constructor(clock: Clock) {
    this.#clock = clock;
  }

  add(id: ExchangeId, piece: Buffer): void {
    if (!this.#open.has(keyOf(id))) this.#begin(id);
    const exchange = this.#unstarted(id);
    if (exchange.request.length + piece.length > MAX_REQUEST_BYTES) throw new Fault("TooLarge", "too long a request");
    exchange.request = Buffer.concat([exchange.request, piece]);
  }

  /** `perform` gives the encoded response. */
  start(id: ExchangeId, perform: (request: Buffer) => Promise<Buffer>): void {
    const exchange = this.#unstarted(id);
    exchange.endsAt = Number.POSITIVE_INFINITY;
    exchange.outcome = perform(exchange.request)
      .then((response) => this.#hold(exchange, encode(Outcome, { kind: "done", response })))
      .catch((error) => {
        const { code, message } = expectFault(error);
        return encode(Outcome, { kind: "failed", code, message });
      })
      .finally(() => {
        exchange.endsAt = this.#clock.now() + IDLE_MS;
      });
  }

  async read(id: ExchangeId, offset: number): Promise<Buffer> {
    const exchange = this.#open.get(keyOf(id));
    if (exchange?.outcome === undefined) throw noExchange();
    const part = (await exchange.outcome).subarray(offset, offset + BYTES_PER_READ);
    exchange.endsAt = this.#clock.now() + IDLE_MS;
    if (part.length < BYTES_PER_READ && this.#open.get(keyOf(id)) === exchange) this.#open.delete(keyOf(id));
    return part;
  }

  #begin(id: ExchangeId): void {
    const now = this.#clock.now();
    let own = 0;
    for (const [key, { uid, endsAt }] of this.#open) {
      if (endsAt <= now) this.#open.delete(key);
      else if (uid === id.uid) own++;
    }
    if (own >= MAX_EXCHANGES_PER_USER || (this.#open.size >= MAX_EXCHANGES && id.uid !== 0)) throw busy();
    const exchange = { uid: id.uid, request: NO_BYTES, outcome: undefined, heldBytes: 0, endsAt: now + IDLE_MS };
    this.#open.set(keyOf(id), exchange);
  }

  #unstarted(id: ExchangeId): Exchange {
    const exchange = this.#open.get(keyOf(id));
    if (exchange === undefined || exchange.outcome !== undefined) throw noExchange();
    return exchange;
  }

  #hold(exchange: Exchange, outcome: Buffer): Buffer {
    if (outcome.length <= BYTES_PER_READ) return outcome;
    const held = this.#open.values().reduce((sum, { heldBytes }) => sum + heldBytes, outcome.length);
    if (held > MAX_HELD_BYTES) throw new Fault("TooLarge", "the mount has no room for so long an answer; ask for less");
    exchange.heldBytes = outcome.length;
    return outcome;
  }
}

const keyOf = ({ uid, node, ticket }: ExchangeId): string => `${uid} ${node} ${ticket}`;
const noExchange = (): Fault => new Fault("NoAttribute", "no exchange with this ticket is at that step");
const busy = (): Fault => new Fault("InUse", "too many exchanges are under way");
