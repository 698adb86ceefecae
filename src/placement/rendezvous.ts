/** Rendezvous hashing: all clients pick the same node for a key, and a node that leaves moves only its own keys. */
import { checksum } from "../core/checksum.ts";
import { mulberry32 } from "./stripe.ts";

const TWO_TO_32 = 2 ** 32;

/** `nodes` is not empty, and its order does not matter. */
export function rendezvous<Node extends { readonly id: string }>(key: number, nodes: readonly Node[]): Node {
  const mixed = mulberry32(key ^ (key / TWO_TO_32))();
  const weight = ({ id }: Node): number => mulberry32(checksum(Buffer.from(id), mixed))();
  return nodes.reduce((best, node) => (weight(node) > weight(best) ? node : best));
}
