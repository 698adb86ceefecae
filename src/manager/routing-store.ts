/** The routing in the KV: a key for each node, chain and table, so that a change writes only what it touches. */
import { type ByteString, encodeUtf8, keyAfter, ordered32, prefixEnd } from "../core/bytes.ts";
import { Fault, must } from "../core/errors.ts";
import { decode, encode, type Layout, struct, text, u32, u53 } from "../core/layout.ts";
import type { Transaction } from "../kv/kv.ts";
import { Chain, ChainTable, RoutedNode, type Routing } from "../protocol/routing.ts";

const FORMAT = 1;
const PAGE_LENGTH = 1000;

const HEADER_KEY = "ROUT";
/** The format stays first in every later one. */
const Header = struct({ format: u32, cluster: text, version: u53 });

interface Section<T> {
  readonly prefix: ByteString;
  readonly layout: Layout<T>;
  key(item: T): ByteString;
}

const NODES: Section<RoutedNode> = { prefix: "NODE", layout: RoutedNode, key: ({ id }) => encodeUtf8(id) };
const CHAINS: Section<Chain> = { prefix: "CHAN", layout: Chain, key: ({ id }) => ordered32(id) };
const TABLES: Section<ChainTable> = { prefix: "TABL", layout: ChainTable, key: ({ id }) => ordered32(id) };

/** Refuses a store of another cluster, or of a newer format. */
export async function readRoutingVersion(transaction: Transaction, cluster: string): Promise<number> {
  const value = await transaction.get(HEADER_KEY);
  if (value === undefined) return 0;
  const format = value.readUInt32LE();
  if (format > FORMAT) {
    throw new Fault("WrongFormat", `the manager's state has format ${format}, from a newer Catena; upgrade this one`);
  }
  const header = decode(Header, value);
  if (header.cluster !== cluster) {
    throw new Fault("Invalid", `the manager's state belongs to cluster ${header.cluster}; give this cluster its own`);
  }
  return header.version;
}

export async function readRouting(transaction: Transaction, cluster: string): Promise<Routing> {
  return {
    version: await readRoutingVersion(transaction, cluster),
    nodes: await readSection(transaction, NODES),
    chains: await readSection(transaction, CHAINS),
    tables: await readSection(transaction, TABLES),
  };
}

/** Items that did not change are the same objects in both routings. */
export function writeRouting(transaction: Transaction, cluster: string, before: Routing, next: Routing): void {
  transaction.set(HEADER_KEY, encode(Header, { format: FORMAT, cluster, version: next.version }));
  writeSection(transaction, NODES, before.nodes, next.nodes);
  writeSection(transaction, CHAINS, before.chains, next.chains);
  writeSection(transaction, TABLES, before.tables, next.tables);
}

async function readSection<T>(transaction: Transaction, { prefix, layout }: Section<T>): Promise<T[]> {
  const items: T[] = [];
  for (let start = prefix; ;) {
    const page = await transaction.range(start, prefixEnd(prefix), PAGE_LENGTH);
    for (const { value } of page) items.push(decode(layout, value));
    if (page.length < PAGE_LENGTH) return items;
    start = keyAfter(must(page.at(-1)).key);
  }
}

function writeSection<T>(to: Transaction, section: Section<T>, before: readonly T[], next: readonly T[]): void {
  const stored = new Set(before);
  for (const item of next) {
    if (!stored.has(item)) to.set(section.prefix + section.key(item), encode(section.layout, item));
  }
}
