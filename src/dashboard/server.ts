/** Each process's HTTP server, on loopback. What it serves is loaded at the first request, not at start-up. */
import { timingSafeEqual } from "node:crypto";
import { once } from "node:events";
import { createServer, type IncomingMessage } from "node:http";
import type { AddressInfo } from "node:net";
import type { ByteString } from "../core/bytes.ts";
import { expectFault, Fault } from "../core/errors.ts";
import type { Metrics } from "../core/metrics.ts";
import type { ClusterStatus } from "../protocol/manager.ts";
import { METRICS_PATH, statusPagePath } from "./address.ts";
import type { Exporter } from "./metrics.ts";

const LOOPBACK = "127.0.0.1";
const MAX_CONNECTIONS = 64;
const IDLE_TIMEOUT_MS = 30_000;

const HEADERS = {
  "cache-control": "no-store",
  "content-security-policy": "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'",
  "referrer-policy": "no-referrer",
  "x-content-type-options": "nosniff",
};

export interface StatusSource {
  readonly secret: ByteString;
  read(): Promise<ClusterStatus>;
}

interface Reply {
  readonly code: number;
  readonly body: string;
  readonly type?: string;
}

/** Serves metrics until the process ends, and the status page if given its source. Returns the metrics' URL. */
export async function serveDashboard(port: number, metrics: Metrics, status?: StatusSource): Promise<string> {
  let exporter: Promise<Exporter> | undefined;

  async function answer({ method, url = "" }: IncomingMessage): Promise<Reply> {
    if (method !== "GET" && method !== "HEAD") return { code: 405, body: "Only GET is served here.\n" };
    const [path = ""] = url.split("?");
    if (path === METRICS_PATH) {
      exporter ??= import("./metrics.ts").then(({ Exporter }) => new Exporter(metrics));
      const loaded = await exporter;
      return { code: 200, body: await loaded.scrape(), type: loaded.contentType };
    }
    if (status !== undefined && sameToken(path, statusPagePath(status.secret))) return statusPage(status);
    return { code: 404, body: 'Not found. "catena status --json" lists the URLs.\n' };
  }

  const server = createServer(async (request, response) => {
    const { code, body, type = "text/plain; charset=utf-8" } = await answer(request);
    response.writeHead(code, { ...HEADERS, "content-type": type }).end(body);
  });
  server.maxConnections = MAX_CONNECTIONS;
  server.timeout = IDLE_TIMEOUT_MS;
  try {
    await once(server.listen(port, LOOPBACK).unref(), "listening");
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code !== "EADDRINUSE") throw error;
    throw new Fault("InUse", `${LOOPBACK}:${port}, its port for metrics, is in use; stop the program that holds it`);
  }
  return `http://${LOOPBACK}:${(server.address() as AddressInfo).port}${METRICS_PATH}`;
}

function sameToken(given: string, wanted: string): boolean {
  const bytes = Buffer.from(given);
  return bytes.length === wanted.length && timingSafeEqual(bytes, Buffer.from(wanted));
}

async function statusPage(status: StatusSource): Promise<Reply> {
  const { renderPage } = await import("./page.ts");
  try {
    return { code: 200, body: renderPage(await status.read()), type: "text/html; charset=utf-8" };
  } catch (error) {
    return { code: 503, body: `${expectFault(error).message}\n` };
  }
}
