/** The chains, as a place to keep the mirror's pieces. Any chain will do for any piece. */
import type { Chains } from "../chain/contract.ts";
import { chunksIn } from "../chain/listing.ts";
import { type RoutingView, serving, takesWrites } from "../chain/routing-view.ts";
import type { ByteString } from "../core/bytes.ts";
import { expectFault, Fault } from "../core/errors.ts";
import type { Layout } from "../core/layout.ts";
import { forEachLimited } from "../core/tasks.ts";
import type { Chain, Routing } from "../protocol/routing.ts";
import { END_OF_PIECES, PIECES, type PieceName, parsePieceKey, pieceKey, unwrap, wrap } from "./mirror-format.ts";

const CHAINS_AT_ONCE = 32;
const DAMAGE = ["BadChecksum", "Malformed"];

export type Span = readonly [start: ByteString, end: ByteString];

export interface Piece<Name extends PieceName = PieceName> {
  readonly name: Name;
  readonly chain: number;
  readonly length: number;
}

/** Rises whenever a chain is abandoned, which may take any piece that was on it. */
export function foundingsOf({ chains }: Routing): number {
  return chains.reduce((sum, { foundedAt }) => sum + foundedAt, 0);
}

export function isReadable(chain: Chain | undefined): boolean {
  return chain !== undefined && chain.abandonedAt === undefined && serving(chain).length > 0;
}

export class Shelf {
  readonly routing: RoutingView;
  /** Pieces go here until it fails, so that the loss of any other chain does not matter. */
  home = 0;
  readonly #chains: Chains;

  constructor(chains: Chains, routing: RoutingView) {
    this.#chains = chains;
    this.routing = routing;
  }

  get readable(): number[] {
    return this.routing.current.chains.filter(isReadable).map(({ id }) => id);
  }

  get writable(): number[] {
    return this.routing.current.chains.filter((chain) => isReadable(chain) && takesWrites(chain)).map(({ id }) => id);
  }

  /** Resolves with the chain that has it. After a failure, the next call tries another. */
  async put<T>(name: PieceName, layout: Layout<T>, value: T, fromReserve: boolean): Promise<Piece> {
    const { writable } = this;
    const chain = writable.find((id) => id >= this.home) ?? writable[0];
    if (chain === undefined) throw new Fault("Degraded", "no chain takes writes; start the storage nodes");
    const key = pieceKey(name);
    const data = wrap(key, layout, value);
    this.home = chain;
    try {
      await this.#chains.update(chain, [{ kind: "write", key, offset: 0, data }], [], { fromReserve });
    } catch (error) {
      if (this.home === chain) this.home++;
      throw error;
    }
    return { name, chain, length: data.length };
  }

  /** Undefined if every replica of it is damaged, or if it is gone. */
  async get<T>({ name, chain, length }: Piece, layout: Layout<T>): Promise<T | undefined> {
    const key = pieceKey(name);
    const into = Buffer.alloc(length);
    try {
      const [got] = await this.#chains.read([{ chain, key, offset: 0, into }]);
      return got === length ? unwrap(key, layout, into) : undefined;
    } catch (error) {
      if (!DAMAGE.includes(expectFault(error).code)) throw error;
      return undefined;
    }
  }

  /** Fails unless each of the chains answers. */
  async all(chains = this.readable, spans: readonly Span[] = [[PIECES, END_OF_PIECES]]): Promise<Piece[]> {
    const pieces: Piece[] = [];
    await forEachLimited(chains, CHAINS_AT_ONCE, async (chain) => {
      for (const span of spans) {
        for await (const { key, length } of chunksIn(this.#chains, chain, ...span)) {
          pieces.push({ name: parsePieceKey(key), chain, length });
        }
      }
    });
    return pieces;
  }

  /** A chain that fails keeps its pieces until the next time. */
  remove(spans: readonly Span[]): Promise<void> {
    const changes = spans.flatMap(([start, end]) => (start < end ? { kind: "removeRange" as const, start, end } : []));
    const removeFrom = async (chain: number): Promise<void> => {
      // Most chains have none, and a look costs them no flush.
      if ((await this.#chains.list(chain, PIECES, END_OF_PIECES, 1)).length === 0) return;
      while ((await this.#chains.update(chain, changes)).more);
    };
    return forEachLimited(this.writable, CHAINS_AT_ONCE, (chain) => removeFrom(chain).catch(expectFault));
  }
}
