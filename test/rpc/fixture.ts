import { sleep } from "../../src/core/clock.ts";
import { Fault } from "../../src/core/errors.ts";
import { byteString, list, nothing, struct, text, u32 } from "../../src/core/layout.ts";
import { RpcClient } from "../../src/rpc/client.ts";
import { deriveCredentials } from "../../src/rpc/credentials.ts";
import { method, ROLES } from "../../src/rpc/method.ts";
import { RpcServer } from "../../src/rpc/server.ts";
import { World } from "../sim/world.ts";

export const SECRET = "0123456789abcdef";
export const CREDENTIALS = deriveCredentials(SECRET, { role: "client", id: "tester" });
export const PATIENT = { timeoutMs: 50_000 };

let nextId = 1;
const declare = (name, request, response, roles = ROLES) => method({ id: nextId++, name, roles, request, response });

export const echo = declare("echo", byteString, byteString);
/** Answers with the request's segments after `delayMs`, and with their lengths. */
export const mirror = declare("mirror", struct({ delayMs: u32 }), list(u32));
/** Answers with segments of these lengths, segment i holding the byte i + 1. */
export const fetch = declare("fetch", list(u32), nothing);
export const whoAmI = declare("whoAmI", nothing, text);
export const refuse = declare("refuse", nothing, nothing);
export const note = declare("note", u32, nothing);
export const adminOnly = declare("adminOnly", nothing, nothing, ["admin"]);
export const spare = declare("spare", nothing, nothing);

export function makeServer(host, options = {}) {
  const server = new RpcServer(host, SECRET, options);
  const seen = { notes: [], busy: 0, mostBusy: 0 };
  server.handle(echo, (value) => value);
  server.handle(mirror, async ({ delayMs }, call) => {
    seen.mostBusy = Math.max(seen.mostBusy, ++seen.busy);
    if (delayMs > 0) await sleep(host.clock, delayMs);
    seen.busy--;
    call.attach(call.bulk, call.keep());
    return call.bulk.map((segment) => segment.length);
  });
  server.handle(fetch, (lengths, call) => {
    const segments = lengths.map((length, i) => host.pool.take(length).fill((i + 1) & 0xff));
    call.attach(segments, () => {
      for (const segment of segments) host.pool.give(segment);
    });
  });
  server.handle(whoAmI, (_, { peer }) => `${peer.role} ${peer.id}`);
  server.handle(refuse, () => {
    throw new Fault("NotFound", "no such thing");
  });
  server.handle(note, (value) => void seen.notes.push(value));
  server.handle(adminOnly, () => {});
  return { server, seen };
}

/** A server and a client on two machines of a fake world. */
export async function simulate(seed, { network = {}, ...options } = {}) {
  const lines = [];
  const world = new World(seed, { network, log: (line) => lines.push(line) });
  const [near, far] = [world.spawn("client"), world.spawn("server")];
  const { server, seen } = makeServer(far.host, options);
  const address = await world.run(server.listen("server:0"));
  const client = new RpcClient(near.host, CREDENTIALS);
  return {
    ...{ world, near, far, server, seen, address, client, lines },
    call: (declared, request, extra = {}) => client.call(address, declared, request, { ...PATIENT, ...extra }),
    /** What is still held once the client has closed and things have calmed down. */
    async leftovers() {
      client.close();
      await world.advance(20_000);
      return near.pool.outstanding + far.pool.outstanding + world.network.streams.size;
    },
  };
}

/** The fault that a call fails with, or "ok". */
export const outcome = (promise) =>
  promise.then(
    () => "ok",
    (fault) => `${fault.code}: ${fault.message}`,
  );

export const sendRaw = (stream, bytes) => new Promise((resolve) => stream.send([bytes], resolve));

/** Resolves with all that the peer sent, once it hangs up. */
export async function drain(stream) {
  const pieces = [];
  for (;;) {
    const piece = Buffer.alloc(1024);
    const length = await new Promise((resolve) => stream.receive([piece], resolve));
    if (length === 0) break;
    pieces.push(piece.subarray(0, length));
  }
  stream.close();
  return Buffer.concat(pieces);
}

/** Shows `watch` every send and receive on the streams that a host connects, and lets it alter them. */
export function tapped(host, watch) {
  const connect = async (address, timeoutMs) => {
    const stream = await host.network.connect(address, timeoutMs);
    return {
      close: () => stream.close(),
      send(parts, done) {
        watch.send?.(parts);
        const copy = Buffer.concat(parts);
        watch.alter?.(copy);
        stream.send([copy], done);
      },
      receive: (into, done) =>
        stream.receive(into, (length) => {
          watch.received?.(into, length);
          done(length);
        }),
    };
  };
  return { ...host, network: { connect } };
}
