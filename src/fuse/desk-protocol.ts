/**
 * How a program hands an errand to a mount: by extended attributes whose names are `system.catena.VERB.TICKET[.ARGUMENT]`.
 * The kernel checks no permission on these, bar that a `setxattr` needs a mount that may be written to. The ticket is
 * the program's own choice, and holds for one user on one inode.
 *
 * | Call     | Verb    | Argument           | Does                                                                     |
 * |----------|---------|--------------------|--------------------------------------------------------------------------|
 * | getxattr | `add`   | Bytes, base64url   | Adds to the request. A name is all that a read-only mount lets through   |
 * | getxattr | `start` |                    | Starts an errand that only reads                                         |
 * | setxattr | `start` |                    | Starts any errand. It returns at once, as it holds the directory's lock  |
 * | getxattr | `read`  | An offset          | Waits, and gives a part of the outcome. A short part ends the exchange   |
 * | getxattr | `stale` |                    | Fails with ESTALE, so that the kernel looks the path up afresh           |
 */
import { type ByteString, KiB } from "../core/bytes.ts";
import { Fault } from "../core/errors.ts";
import { bytes, decode, encode, struct, text, union } from "../core/layout.ts";
import { ERRANDS, type Errand } from "../files/errands.ts";

export const DESK_PREFIX = "system.catena.";
export const TICKET_BYTES = 8;
/** What fits in a name of 255 bytes. */
export const BYTES_PER_ADD = 162;
/** Two paths, and a little more. */
export const MAX_REQUEST_BYTES = 9 * KiB;
export const BYTES_PER_READ = 64 * KiB;

const NAME = /^system\.catena\.([a-z]+)\.([0-9a-f]{16})(?:\.([\w-]+))?$/;
const OFFSET = /^\d{1,15}$/;

const Envelope = struct({ errand: text, request: bytes });
export const Outcome = union({ done: { response: bytes }, failed: { code: text, message: text } });

export type DeskCall = { readonly ticket: string } & (
  | { readonly verb: "add"; readonly piece: Buffer }
  | { readonly verb: "read"; readonly offset: number }
  | { readonly verb: "start" | "stale" }
);

export function deskName(call: DeskCall): string {
  const name = `${DESK_PREFIX}${call.verb}.${call.ticket}`;
  if (call.verb === "add") return `${name}.${call.piece.toString("base64url")}`;
  return call.verb === "read" ? `${name}.${call.offset}` : name;
}

export function parseDeskName(name: ByteString): DeskCall {
  const [, verb, ticket = "", argument] = NAME.exec(name) ?? [];
  if (argument === undefined) {
    if (verb === "start" || verb === "stale") return { verb, ticket };
  } else if (verb === "add") {
    return { verb, ticket, piece: Buffer.from(argument, "base64url") };
  } else if (verb === "read" && OFFSET.test(argument)) {
    return { verb, ticket, offset: Number(argument) };
  }
  throw new Fault("Unsupported", "the mount has no such call");
}

export function encodeRequest<Request>(errand: Errand<Request, unknown>, request: Request): Buffer {
  return encode(Envelope, { errand: errand.name, request: encode(errand.request, request) });
}

export function decodeRequest(encoded: Buffer): { errand: Errand<unknown, unknown>; request: unknown } {
  const envelope = decode(Envelope, encoded);
  const errand = ERRANDS.find(({ name }) => name === envelope.errand);
  if (errand === undefined) throw new Fault("Unsupported", "the mount cannot do this; mount it with this Catena");
  return { errand, request: decode(errand.request, envelope.request) };
}
