import { type ByteString, NO_BYTES } from "../core/bytes.ts";
import { PAGE_SIZE } from "../core/checksum.ts";
import { expectFault, Fault, must } from "../core/errors.ts";
import { type Chunk, pageCount, pageOf } from "./chunk.ts";
import type { ChunkIndex } from "./chunk-index.ts";
import type { Context } from "./context.ts";
import type { ChunkBytes, ChunkImage, ChunkInfo, EngineEvents } from "./contract.ts";
import { loadPages, readPages, spanLength, sumChunk, sumRange, view } from "./pages.ts";
import { chunkKey } from "./records.ts";

const MAX_SUSPECTS = 4096;
const NOTHING_READ: ChunkBytes = { data: NO_BYTES, checksum: 0, release() {} };

function describe(key: ByteString, { version, length, attributes }: Chunk): ChunkInfo {
  return { key, version, length, attributes };
}

/** The half of a target's store that looks at its committed chunks. */
export class TargetReader {
  protected readonly context: Context;
  protected readonly chain: number;
  protected readonly events: EngineEvents;
  /** Why nothing more can be asked of it, once the engine is closing. */
  protected closed: Fault | undefined;

  readonly #chunks: ChunkIndex;
  readonly #prefix: ByteString;
  /** Chunks in which damage was seen, and may remain. */
  readonly #suspects = new Set<ByteString>();

  constructor(context: Context, chain: number, chunks: ChunkIndex, events: EngineEvents) {
    this.context = context;
    this.chain = chain;
    this.#chunks = chunks;
    this.events = events;
    this.#prefix = chunkKey(chain, "");
  }

  get(key: ByteString): ChunkInfo | undefined {
    const chunk = this.chunk(key);
    return chunk && describe(key, chunk);
  }

  list(start: ByteString, end: ByteString, limit: number): ChunkInfo[] {
    const found: ChunkInfo[] = [];
    if (limit <= 0) return found;
    for (const [id, chunk] of this.#chunks.scan(this.#prefix + start, this.#prefix + end, limit)) {
      if (found.push(describe(id.slice(this.#prefix.length), chunk)) >= limit) break;
    }
    return found;
  }

  read(
    key: ByteString,
    offset: number,
    length: number,
    verify: boolean,
    done: (result: ChunkBytes | Fault) => void,
  ): void {
    let chunk: Chunk;
    try {
      this.checkUsable();
      chunk = must(this.chunk(key), "a chunk that is read exists");
    } catch (error) {
      done(expectFault(error));
      return;
    }
    const end = Math.min(offset + length, chunk.length);
    if (end <= offset) {
      done(NOTHING_READ);
      return;
    }
    const { pool } = this.context.host;
    const first = pageOf(offset);
    const pages = pool.take(spanLength(chunk, first, pageCount(end)));
    readPages(this.context, chunk, first, pages, (fault) => {
      const checksum = fault ? undefined : sumRange(chunk, offset, end, pages, verify);
      if (checksum !== undefined) {
        done({
          data: view(pages, offset - first * PAGE_SIZE, end - offset),
          checksum,
          release: () => pool.give(pages),
        });
        return;
      }
      pool.give(pages);
      if (!fault) this.reportDamage(key);
      done(fault ?? new Fault("Corrupt", `a chunk of chain ${this.chain} is damaged on this replica`));
    });
  }

  async checksum(key: ByteString): Promise<number | undefined> {
    const chunk = this.chunk(key);
    if (chunk && this.#suspects.has(key)) {
      const image = must(await this.exportChunk(key));
      image.release();
      if (image.lost.length > 0) return undefined;
    }
    return chunk && sumChunk(chunk);
  }

  async exportChunk(key: ByteString): Promise<(ChunkImage & { release(): void }) | undefined> {
    this.checkUsable();
    const chunk = this.chunk(key);
    if (chunk === undefined) return undefined;
    const { version, attributes, length } = chunk;
    if (length === 0) return { version, attributes, data: NO_BYTES, lost: [], release() {} };
    const { pool } = this.context.host;
    const data = pool.take(length);
    const lost = await loadPages(this.context, chunk, 0, data).catch((error) => {
      pool.give(data);
      throw error;
    });
    if (lost.length > 0) this.reportDamage(key);
    else this.#suspects.delete(key);
    return { version, attributes, data, lost, release: () => pool.give(data) };
  }

  /** Makes `checksum` look at the chunk's bytes. */
  suspect(key: ByteString): void {
    this.#suspects.add(key);
    if (this.#suspects.size > MAX_SUSPECTS) this.#suspects.delete(must(this.#suspects.values().next().value));
  }

  protected chunk(key: ByteString): Chunk | undefined {
    return this.#chunks.get(this.#prefix + key);
  }

  protected checkUsable(): void {
    this.context.health.check();
    if (this.closed) throw this.closed;
  }

  protected reportDamage(key: ByteString): void {
    this.context.host.metrics.count("engine_damage_found");
    this.suspect(key);
    this.events.onDamage(this.chain, key);
  }
}
