import { createHmac } from "node:crypto";
import { type ByteString, fromByteString } from "../core/bytes.ts";

export const METRICS_PATH = "/metrics";

/** The page shows names and paths, so its own path is a token that only holders of the secret can work out. */
export function statusPagePath(secret: ByteString): string {
  const token = createHmac("sha256", fromByteString(secret)).update("catena status page").digest("hex");
  return `/status/${token.slice(0, 32)}`;
}

/** A manager serves the page beside its metrics. */
export function statusPageUrl(managerMetricsUrl: string, secret: ByteString): string {
  return new URL(statusPagePath(secret), managerMetricsUrl).href;
}
