import type { ByteString } from "../core/bytes.ts";
import { sumPages } from "../core/checksum.ts";
import { Fault, must } from "../core/errors.ts";
import { decode, encode, u53 } from "../core/layout.ts";
import { NO_VERSION, type Version } from "../core/version.ts";
import type { ChunkChange, Edit, TargetStore, Update } from "../engine/contract.ts";
import {
  type Condition,
  MAX_CHUNK_SIZE,
  MAX_RANGE_REMOVALS,
  type Outcome,
  type UpdateRequest,
  type WireChange,
} from "../protocol/chunks.ts";

/** What an edit adds to a message, at most, beside its key and attributes. */
const EDIT_WEIGHT = 48;

/** A chunk as it will be once the draft is committed. */
interface Sketch {
  readonly base: Version;
  exists: boolean;
  length: number;
  attributes: ByteString;
  edits: Edit[];
}

/**
 * The next update, as the head builds it from requests that may be conditional or relative to what
 * is there. The result is plain edits, which give the same bytes at every target. No key of it may be pending.
 */
export class Draft {
  readonly version: Version;
  /** Roughly the size of the message that will carry it, without the payloads. */
  weight = 0;
  segments = 0;
  readonly #store: TargetStore;
  readonly #chunks = new Map<ByteString, Sketch>();

  constructor(store: TargetStore, version: Version) {
    this.#store = store;
    this.version = version;
  }

  /** Undefined if nothing would change. */
  finish(): Update | undefined {
    const changes: ChunkChange[] = [];
    for (const [key, { base, edits }] of this.#chunks) if (edits.length > 0) changes.push({ key, base, edits });
    return changes.length === 0 ? undefined : { version: this.version, changes };
  }

  /** Undefined if the chunk is absent. */
  attributes(key: ByteString): ByteString | undefined {
    const chunk = this.#chunk(key);
    return chunk.exists ? chunk.attributes : undefined;
  }

  setAttributes(key: ByteString, attributes: ByteString): void {
    // Recovery gives every such edit the final value, so many of them could grow too large to forward.
    const chunk = this.#chunk(key);
    if (chunk.edits.length > 0) chunk.edits = chunk.edits.filter(({ kind }) => kind !== "attributes");
    this.#edit(key, { kind: "attributes", attributes }, 0).attributes = attributes;
    this.weight += attributes.length;
  }

  remove(key: ByteString): void {
    const chunk = this.#chunk(key);
    if (!chunk.exists) return;
    Object.assign(chunk, { exists: false, length: 0, attributes: "", edits: [{ kind: "remove" }] });
    this.weight += key.length + EDIT_WEIGHT;
  }

  /** Applies all of a request or none. Throws `BadChecksum` if a payload is not what the client summed. */
  apply({ conditions, changes }: UpdateRequest, payloads: readonly Uint8Array[], full: boolean): Outcome {
    const unmet = conditions.find((condition) => !this.#holds(condition));
    if (unmet !== undefined) {
      return { kind: "refused", code: unmet.kind === "version" ? "ConditionFailed" : "StaleFile" };
    }
    if (full) return { kind: "refused", code: "NoSpace" };
    const writes = this.#placeWrites(changes, payloads);
    if (writes === undefined) return { kind: "refused", code: "FileTooLarge" };

    let appendedAt = 0;
    let removals = MAX_RANGE_REMOVALS;
    let written = 0;
    for (const change of changes) {
      if (change.kind === "removeRange") removals = this.#removeRange(change.start, change.end, removals);
      else if (change.kind !== "write" && change.kind !== "append") this.#change(change);
      else {
        const write = must(writes[written++]);
        this.#edit(change.key, write, write.offset + write.data.length);
        this.segments++;
        if (change.kind === "append") appendedAt = write.offset;
      }
    }
    return { kind: "done", appendedAt, more: removals < 0 };
  }

  #holds(condition: Condition): boolean {
    if (condition.kind === "generation") return this.#generation(condition.key) <= condition.generation;
    const { exists, edits, base } = this.#chunk(condition.key);
    return condition.version === (!exists ? NO_VERSION : edits.length > 0 ? this.version : base);
  }

  #generation(key: ByteString): number {
    const { attributes } = this.#chunk(key);
    return attributes.length === FENCE_LENGTH ? decode(u53, Buffer.from(attributes, "latin1")) : 0;
  }

  /** Checks and sums every payload before anything changes. An append's key is changed by appends alone. */
  #placeWrites(changes: readonly WireChange[], payloads: readonly Uint8Array[]): WriteEdit[] | undefined {
    const writes: WriteEdit[] = [];
    let ends: Map<ByteString, number> | undefined;
    for (const change of changes) {
      if (change.kind !== "write" && change.kind !== "append") continue;
      const data = must(payloads[writes.length]);
      const offset =
        change.kind === "write" ? change.offset : (ends?.get(change.key) ?? this.#chunk(change.key).length);
      if (offset + data.length > MAX_CHUNK_SIZE) return undefined;
      if (change.kind === "append") ends = (ends ?? new Map()).set(change.key, offset + data.length);
      const { sums, whole } = sumPages(offset, data);
      if (whole !== change.checksum) throw new Fault("BadChecksum", "the data changed on its way to the chain");
      writes.push({ kind: "write", offset, data, sums });
    }
    return writes;
  }

  #change(change: Exclude<WireChange, { kind: "write" | "append" | "removeRange" }>): void {
    const { key } = change;
    const chunk = this.#chunk(key);
    switch (change.kind) {
      case "truncate":
        if (change.length < chunk.length) this.#edit(key, { kind: "truncate", length: change.length }, 0);
        chunk.length = Math.min(chunk.length, change.length);
        return;
      case "punch": {
        const length = Math.min(change.length, chunk.length - change.offset);
        if (length > 0) this.#edit(key, { kind: "punch", offset: change.offset, length }, 0);
        return;
      }
      case "lose":
        this.#edit(key, { kind: "lose", offset: change.offset, length: change.length }, change.offset + change.length);
        return;
      case "attributes":
        this.setAttributes(key, change.attributes);
        return;
      case "remove":
        this.remove(key);
        return;
      case "fence":
        if (change.generation > this.#generation(key)) {
          this.setAttributes(key, encode(u53, change.generation).toString("latin1"));
        }
    }
  }

  /** Returns what is left of `budget`, or -1 if chunks may remain. */
  #removeRange(start: ByteString, end: ByteString, budget: number): number {
    if (budget < 0) return budget;
    const stored = this.#store.list(start, end, budget + 1).map(({ key }) => key);
    const drafted = [...this.#chunks.keys()].filter((key) => key >= start && key < end);
    const keys = [...new Set([...stored, ...drafted])].sort();
    for (const key of keys.slice(0, budget)) this.remove(key);
    return Math.max(-1, budget - keys.length);
  }

  #edit(key: ByteString, edit: Edit, end: number): Sketch {
    const chunk = this.#chunk(key);
    chunk.exists = true;
    chunk.length = Math.max(chunk.length, end);
    chunk.edits.push(edit);
    this.weight += key.length + EDIT_WEIGHT;
    return chunk;
  }

  #chunk(key: ByteString): Sketch {
    let chunk = this.#chunks.get(key);
    if (chunk === undefined) {
      const info = this.#store.get(key);
      const { version = NO_VERSION, length = 0, attributes = "" } = info ?? {};
      chunk = { base: version, exists: info !== undefined, length, attributes, edits: [] };
      this.#chunks.set(key, chunk);
    }
    return chunk;
  }
}

type WriteEdit = Extract<Edit, { kind: "write" }>;

/** A fence is a chunk without data, whose attributes are its generation as a u53. */
const FENCE_LENGTH = 8;
