import type { ByteString } from "../core/bytes.ts";
import { byteString, decode, encode, optional, struct, text, u53, type Value } from "../core/layout.ts";
import { type Kv, type Transaction, transact } from "../kv/kv.ts";
import { CLOCK_MARGIN } from "../protocol/manager.ts";
import type { Host } from "../sys/host.ts";

/** Others wait this long after the primary's record last changed. No wall clock is involved. */
export const TERM_MS = 4000;
export const RENEW_MS = 1000;

const RUN_ID_LENGTH = 12;
const PRIMARY_KEY = "PRIM";

const PrimaryRecord = struct({
  /** Absent once it has resigned. */
  holder: optional(struct({ id: text, run: byteString })),
  /** Rises whenever a manager starts to act as primary. Every write of the routing checks it. */
  epoch: u53,
  /** Rises with every write of this record. */
  renewals: u53,
});
type PrimaryRecord = Value<typeof PrimaryRecord>;

export interface Term {
  readonly epoch: number;
  /** The primary acts, and its leases last, until then at most. */
  readonly end: number;
}

/** One manager's part in choosing the primary, through a record in the KV. */
export class Election {
  readonly #host: Host;
  readonly #kv: Kv;
  readonly #id: string;
  readonly #run: ByteString;
  #seenRenewals = -1;
  #rivalEnd = Number.NEGATIVE_INFINITY;
  #justStarted = true;

  constructor(host: Host, kv: Kv, id: string) {
    this.#host = host;
    this.#kv = kv;
    this.#id = id;
    this.#run = host.random.bytes(RUN_ID_LENGTH);
  }

  /** Until then, another manager may be acting as primary. */
  get rivalEnd(): number {
    return this.#rivalEnd;
  }

  /** Extends the term of `epoch`, or starts a new one if it may. Undefined while another manager is primary. */
  async stand(epoch: number | undefined): Promise<Term | undefined> {
    const { clock } = this.#host;
    const term = await transact(this.#host, this.#kv, async (transaction) => {
      const began = clock.now();
      const record = await readRecord(transaction);
      const { holder, renewals } = record;
      if (holder !== undefined && holder.run !== this.#run) {
        if (renewals !== this.#seenRenewals) this.#rivalEnd = clock.now() + TERM_MS;
        this.#seenRenewals = renewals;
        // A restarted primary need not wait for its former self.
        if (began < this.#rivalEnd && !(this.#justStarted && holder.id === this.#id)) return undefined;
      }
      const next = record.epoch === epoch ? epoch : record.epoch + 1;
      writeRecord(transaction, { holder: { id: this.#id, run: this.#run }, epoch: next, renewals: renewals + 1 });
      return { epoch: next, end: began + TERM_MS * CLOCK_MARGIN };
    });
    this.#justStarted = false;
    return term;
  }

  /** Lets another manager take over without waiting. This one must have stopped acting. */
  async resign(): Promise<void> {
    const giveUp = async (transaction: Transaction): Promise<void> => {
      const { holder, epoch, renewals } = await readRecord(transaction);
      if (holder?.run === this.#run) writeRecord(transaction, { epoch, renewals: renewals + 1 });
    };
    await transact(this.#host, this.#kv, giveUp, RENEW_MS);
  }
}

/** The fence: a transaction that finds this true commits only if it still is. */
export async function holdsEpoch(transaction: Transaction, epoch: number): Promise<boolean> {
  return (await readRecord(transaction)).epoch === epoch;
}

async function readRecord(transaction: Transaction): Promise<PrimaryRecord> {
  const value = await transaction.get(PRIMARY_KEY);
  return value === undefined ? { epoch: 0, renewals: 0 } : decode(PrimaryRecord, value);
}

function writeRecord(transaction: Transaction, record: PrimaryRecord): void {
  transaction.set(PRIMARY_KEY, encode(PrimaryRecord, record));
}
