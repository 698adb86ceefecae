/** Fills an empty store from its second copy. The result is the store as it was after one of its commits. */
import { MiB } from "../core/bytes.ts";
import { Fault } from "../core/errors.ts";
import { decode } from "../core/layout.ts";
import { Row } from "../kv/journal.ts";
import { type Kv, transact } from "../kv/kv.ts";
import type { KeyChange } from "../kv/overlay.ts";
import type { Doubt } from "../protocol/routing.ts";
import { FIRST_ERA, Part, type PieceName, Seal, Segment } from "./mirror-format.ts";
import { foundingsOf, isReadable, type Piece, type Shelf } from "./mirror-shelf.ts";
import type { MetaHost } from "./namespace.ts";

const TRANSACTION_BYTES = MiB;

export interface Restored {
  /** When the last commit that was recovered was made, or a later time at which there had been no other. */
  readonly at: number;
  /** No piece is of this era or a later one. */
  readonly nextEra: number;
}

type PieceOf<Kind> = Piece<Extract<PieceName, { kind: Kind }>>;

interface Base {
  readonly seal: Seal;
  readonly parts: readonly Piece[];
}

export async function restore(host: MetaHost, shelf: Shelf, kv: Kv, doubt: Doubt): Promise<Restored> {
  const routing = shelf.routing.current;
  const dead = routing.chains.filter((chain) => !isReadable(chain)).map(({ id }) => id);
  if (dead.length > 0) doubt(`the latest changes may be on chains that do not serve (${dead.join(", ")})`);
  const all = await shelf.all();
  if (all.length === 0) throw unusable("no chain has any of it");

  // An era that never got its first checkpoint cannot be used, so the one before it stands.
  const era = ofKind(all, "seal").reduce((latest, { name }) => Math.max(latest, name.era), FIRST_ERA);
  const pieces = all.filter(({ name }) => name.era === era);
  const { seal, parts } = await findBase(shelf, pieces, era, doubt);
  if (foundingsOf(routing) > seal.foundings) doubt("the latest changes may have been on a chain that was abandoned");
  if (ofKind(all, "segment").some(({ name }) => name.era > era)) {
    doubt("the changes since the last rebuild are lost, since no checkpoint of them is found");
  }

  const loader = new Loader(host, kv);
  for (const part of parts) {
    const pairs = await shelf.get(part, Part);
    if (pairs === undefined) throw unusable(`a part of its checkpoint is damaged, on chain ${part.chain}`);
    await loader.apply(pairs);
  }
  const segments = ofKind(pieces, "segment").sort((a, b) => a.name.first - b.name.first);
  let row = seal.from;
  let { at } = seal;
  for (const segment of segments) {
    const { first, last } = segment.name;
    if (first > row + 1) break;
    if (last <= row) continue;
    // If it is damaged, another may hold the same rows.
    for (const encoded of (await shelf.get(segment, Segment))?.slice(row + 1 - first) ?? []) {
      const next = decode(Row, encoded);
      await loader.apply(next.changes);
      at = Math.max(at, next.at);
      row++;
    }
  }
  await loader.flush();
  if (row < seal.until) throw unusable(`row ${row + 1} of its log is lost`);
  if (segments.some(({ name }) => name.last > row)) {
    doubt(`the log is damaged or missing after ${new Date(at).toISOString()}, and it went on`);
  }
  const latestEra = all.reduce((latest, { name }) => Math.max(latest, name.era), FIRST_ERA);
  // By the clock too, since a chain that does not serve may have pieces of an era that is not seen here.
  return { at, nextEra: Math.max(latestEra + 1, Math.floor(host.clock.wall())) };
}

/** The latest checkpoint that has all its parts. One that was overtaken may have been sealed, and then removed. */
async function findBase(shelf: Shelf, pieces: readonly Piece[], era: number, doubt: Doubt): Promise<Base> {
  // Whichever is used, the log must reach as far as the later ones say that it did.
  let until = 0;
  let damaged = false;
  const use = (seal: Seal, parts: readonly Piece[]): Base => {
    if (damaged) doubt("a later checkpoint is damaged");
    return { seal: { ...seal, until: Math.max(until, seal.until) }, parts };
  };
  for (const piece of ofKind(pieces, "seal").sort((a, b) => b.name.checkpoint - a.name.checkpoint)) {
    const seal = await shelf.get(piece, Seal);
    const own = ofKind(pieces, "part").filter(({ name }) => name.checkpoint === piece.name.checkpoint);
    const parts = new Map(own.map((part) => [part.name.index, part]));
    if (seal?.parts === parts.size) return use(seal, [...parts.values()]);
    until = Math.max(until, seal?.until ?? 0);
    damaged ||= seal === undefined;
  }
  const fromTheStart = era === FIRST_ERA && ofKind(pieces, "segment").some(({ name }) => name.first === 1);
  if (!fromTheStart) throw unusable("its checkpoint is damaged or missing");
  return use({ from: 0, until: 1, parts: 0, at: 0, foundings: 0 }, []);
}

function ofKind<Kind extends PieceName["kind"]>(pieces: readonly Piece[], kind: Kind): PieceOf<Kind>[] {
  return pieces.filter((piece): piece is PieceOf<Kind> => piece.name.kind === kind);
}

function unusable(cause: string): Fault {
  return new Fault("Invalid", `the metadata's second copy cannot be used: ${cause}; bring back any disk that is away`);
}

/** Applies changes in order, many to a transaction. */
class Loader {
  readonly #host: MetaHost;
  readonly #kv: Kv;
  #waiting: KeyChange[] = [];
  #bytes = 0;

  constructor(host: MetaHost, kv: Kv) {
    this.#host = host;
    this.#kv = kv;
  }

  async apply(changes: readonly KeyChange[]): Promise<void> {
    for (const change of changes) {
      this.#waiting.push(change);
      this.#bytes += change.key.length + (change.value?.length ?? 0);
      if (this.#bytes >= TRANSACTION_BYTES) await this.flush();
    }
  }

  async flush(): Promise<void> {
    const changes = this.#waiting;
    this.#waiting = [];
    this.#bytes = 0;
    await transact(this.#host, this.#kv, async (transaction) => {
      for (const { key, value } of changes) value === undefined ? transaction.clear(key) : transaction.set(key, value);
    });
  }
}
