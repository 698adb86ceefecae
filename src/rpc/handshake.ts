/**
 * Each side proves that it knows the client's key, without sending it:
 *
 *   client: hello      who it is, and a nonce
 *   server: challenge  its window, and a nonce
 *   client: proof      a signature of the hello and the challenge
 *   server: verdict    its own signature of them, or nothing if the client's was wrong
 *
 * The server signs last, so a stranger gets nothing to guess the secret against.
 */
import { timingSafeEqual } from "node:crypto";
import { type ByteString, fromByteString } from "../core/bytes.ts";
import type { Clock } from "../core/clock.ts";
import { Fault } from "../core/errors.ts";
import { byteString, decode, encode, type Layout, oneOf, struct, text, u32 } from "../core/layout.ts";
import type { Host } from "../sys/host.ts";
import type { Address, Stream } from "../sys/network.ts";
import { protocolBreach } from "./channel.ts";
import { deriveCredentials, sign } from "./credentials.ts";
import { type Credentials, type Identity, ROLES } from "./method.ts";
import type { WindowSize } from "./window.ts";

export const PROTOCOL_VERSION = 1;
export const HANDSHAKE_TIMEOUT_MS = 5000;

/** Each step starts with the magic, a u16 version and its body's u16 length. No version may change this. */
const MAGIC = Buffer.from("CATENA");
const PREAMBLE = { version: 6, bodyLength: 8, length: 10 } as const;
const MAX_STEP_LENGTH = 512;
const NONCE_LENGTH = 16;

const Hello = struct({ role: oneOf(ROLES), id: text, nonce: byteString });
const Challenge = struct({ window: struct({ requests: u32, bytes: u32 }), nonce: byteString });
const Proof = byteString;
const Verdict = byteString;
const REFUSED = "";

/** The client's side. Resolves with the server's window. The caller closes the stream on failure. */
export function introduce(host: Host, stream: Stream, address: Address, credentials: Credentials): Promise<WindowSize> {
  const { role, id, key } = credentials;
  return new Conversation(stream, address).hold(host.clock, async (talk) => {
    await talk.say(Hello, { role, id, nonce: host.random.bytes(NONCE_LENGTH) });
    const { window } = await talk.hear(Challenge);
    const proofs = talk.proofs(key);
    await talk.say(Proof, proofs.client);
    const verdict = await talk.hear(Verdict);
    if (verdict === REFUSED) {
      throw new Fault("Unauthorized", `${address} refused the secret: use the cluster.toml of its cluster`);
    }
    if (!sameProof(verdict, proofs.server)) {
      throw new Fault("Unauthorized", `${address} does not know the cluster's secret: check what listens there`);
    }
    return window;
  });
}

/** The server's side. Resolves with who the client proved to be. The caller closes the stream on failure. */
export function admit(host: Host, stream: Stream, secret: ByteString, window: WindowSize): Promise<Identity> {
  return new Conversation(stream, "a client").hold(host.clock, async (talk) => {
    const challenge = { window, nonce: host.random.bytes(NONCE_LENGTH) };
    const { role, id } = await talk.hear(Hello).catch(async (error: unknown) => {
      // The preamble of any step tells a client of another version what is wrong.
      if (talk.heardOtherVersion) await talk.say(Challenge, challenge);
      throw error;
    });
    await talk.say(Challenge, challenge);
    const proofs = talk.proofs(deriveCredentials(secret, { role, id }).key);
    const genuine = sameProof(await talk.hear(Proof), proofs.client);
    await talk.say(Verdict, genuine ? proofs.server : REFUSED);
    if (!genuine) throw new Fault("Unauthorized", "a client has the wrong secret: give it this cluster's cluster.toml");
    return { role, id };
  });
}

function sameProof(given: ByteString, expected: ByteString): boolean {
  return given.length === expected.length && timingSafeEqual(fromByteString(given), fromByteString(expected));
}

/** Steps taken in turn, under one deadline. */
class Conversation {
  heardOtherVersion = false;

  readonly #stream: Stream;
  readonly #peer: string;
  readonly #transcript: Buffer[] = [];
  #expired = false;

  constructor(stream: Stream, peer: string) {
    this.#stream = stream;
    this.#peer = peer;
  }

  hold<T>(clock: Clock, script: (talk: Conversation) => Promise<T>): Promise<T> {
    const deadline = clock.after(HANDSHAKE_TIMEOUT_MS, () => {
      this.#expired = true;
      this.#stream.close();
    });
    return script(this).finally(() => deadline.cancel());
  }

  /** Signs all the steps so far. */
  proofs(key: ByteString): { client: ByteString; server: ByteString } {
    const transcript = Buffer.concat(this.#transcript);
    return { client: sign(key, "client proof", transcript), server: sign(key, "server proof", transcript) };
  }

  async say<T>(layout: Layout<T>, value: T): Promise<void> {
    const body = encode(layout, value);
    const step = Buffer.allocUnsafe(PREAMBLE.length + body.length);
    if (step.length > MAX_STEP_LENGTH) {
      throw new Fault("TooLarge", "this process's id is too long for a handshake: keep it under 400 bytes");
    }
    step.set(MAGIC);
    step.writeUInt16LE(PROTOCOL_VERSION, PREAMBLE.version);
    step.writeUInt16LE(body.length, PREAMBLE.bodyLength);
    step.set(body, PREAMBLE.length);
    this.#transcript.push(step);
    if (!(await new Promise((resolve) => this.#stream.send([step], resolve)))) throw this.#cutShort();
  }

  async hear<T>(layout: Layout<T>): Promise<T> {
    const step = Buffer.allocUnsafe(MAX_STEP_LENGTH);
    let filled = 0;
    let length = step.length;
    while (filled < length) {
      const received = await new Promise<number>((resolve) => this.#stream.receive([step.subarray(filled)], resolve));
      if (received === 0) throw this.#cutShort();
      filled += received;
      length = this.#checkPreamble(step.subarray(0, filled)) ?? length;
    }
    this.#transcript.push(step.subarray(0, filled));
    // The peer must wait for its turn, so any bytes past the step are an error, which `decode` finds.
    return decode(layout, step, PREAMBLE.length, filled);
  }

  /** Returns the step's length, once that has arrived. */
  #checkPreamble(start: Buffer): number | undefined {
    const comparable = Math.min(start.length, MAGIC.length);
    if (start.compare(MAGIC, 0, comparable, 0, comparable) !== 0) {
      throw new Fault("Incompatible", `${this.#peer} does not speak Catena's protocol: check the address and port`);
    }
    if (start.length < PREAMBLE.length) return undefined;
    const version = start.readUInt16LE(PREAMBLE.version);
    if (version !== PROTOCOL_VERSION) {
      this.heardOtherVersion = true;
      const versions = `${this.#peer} speaks protocol version ${version} and this program ${PROTOCOL_VERSION}`;
      throw new Fault("Incompatible", `${versions}: run the same release of Catena on both`);
    }
    const length = PREAMBLE.length + start.readUInt16LE(PREAMBLE.bodyLength);
    if (length > MAX_STEP_LENGTH) throw protocolBreach(this.#peer, `a handshake step of ${length} bytes`);
    return length;
  }

  #cutShort(): Fault {
    const what = this.#expired ? `did not finish the handshake in ${HANDSHAKE_TIMEOUT_MS / 1000} s` : "hung up";
    return new Fault("Unreachable", `${this.#peer} ${what}: check that it is a running Catena process`);
  }
}
