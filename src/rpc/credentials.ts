import { createHmac } from "node:crypto";
import { type ByteString, fromByteString } from "../core/bytes.ts";
import type { Credentials, Identity } from "./method.ts";

/** HMAC-SHA-256. The purpose keeps a signature made for one use from serving another. */
export function sign(key: ByteString, purpose: string, subject: Uint8Array): ByteString {
  return createHmac("sha256", fromByteString(key)).update(`catena ${purpose}\0`).update(subject).digest("binary");
}

export function deriveCredentials(secret: ByteString, { role, id }: Identity): Credentials {
  return { role, id, key: sign(secret, "key", Buffer.from(`${role}\0${id}`)) };
}
