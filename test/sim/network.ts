/** TCP between simulated machines, at addresses `machine:port`. */
import { KiB, NO_BYTES, totalLength } from "../../src/core/bytes.ts";
import { checksum } from "../../src/core/checksum.ts";
import { assert, Fault } from "../../src/core/errors.ts";
import type { Address, Listener, Network, Stream } from "../../src/sys/network.ts";
import type { SimProcess, World } from "./world.ts";

export interface NetworkOptions {
  /** Each packet takes between these two. */
  minDelayMs: number;
  maxDelayMs: number;
  /** That a packet is cut at a random byte, and that a receive stops short. */
  splitChance: number;
  /** How many bytes may be sent on a stream and not yet received. */
  bufferBytes: number;
}

const DEFAULTS: NetworkOptions = { minDelayMs: 0.05, maxDelayMs: 0.5, splitChance: 0.1, bufferBytes: 256 * KiB };
const FIRST_FREE_PORT = 32768;

interface Binding {
  readonly owner: SimProcess;
  readonly accept: (stream: Stream) => void;
}

export class FakeNetwork {
  /** May be changed at any time. */
  readonly options: NetworkOptions;
  /** The ends that are open. */
  readonly streams = new Set<FakeStream>();
  /** Sees each packet as it leaves, and may spoil it. */
  tamper: ((bytes: Buffer) => void) | undefined;

  readonly #world: World;
  readonly #bindings = new Map<Address, Binding>();
  readonly #partitions = new Set<string>();
  readonly #poweredOff = new Set<string>();
  /** Tried again whenever a route may have opened. */
  readonly #stalled = new Set<() => void>();
  #nextPort = FIRST_FREE_PORT;

  constructor(world: World, options: Partial<NetworkOptions> = {}) {
    this.#world = world;
    this.options = { ...DEFAULTS, ...options };
  }

  /** Holds all that machine `from` sends to machine `to`, until healed. The other way stays open. */
  partition(from: string, to: string): void {
    this.#partitions.add(`${from}>${to}`);
  }

  /** Heals one direction, or with no arguments every partition. */
  heal(from?: string, to?: string): void {
    if (from === undefined) this.#partitions.clear();
    else this.#partitions.delete(`${from}>${to}`);
    this.#retryStalled();
  }

  /** Resets a machine's connections, or only those with `other`. Bytes on their way are lost. */
  breakConnections(machine: string, other?: string): void {
    for (const stream of this.streams) {
      if (stream.owner.machine !== machine) continue;
      if (other === undefined || stream.peer.owner.machine === other) stream.break();
    }
  }

  powerOff(machine: string): void {
    this.#poweredOff.add(machine);
    for (const stream of this.streams) if (stream.owner.machine === machine) stream.vanish();
  }

  powerOn(machine: string): void {
    if (this.#poweredOff.delete(machine)) this.#retryStalled();
  }

  /** The network as one process sees it. */
  attach(owner: SimProcess): Network {
    owner.onKill(() => {
      for (const [address, binding] of this.#bindings) if (binding.owner === owner) this.#bindings.delete(address);
      for (const stream of this.streams) if (stream.owner === owner) stream.close();
    });
    return {
      listen: (address, accept) => this.#listen(address, { owner, accept }),
      connect: (address, timeoutMs) => this.#connect(owner, address, timeoutMs),
    };
  }

  delay(): number {
    return this.#world.random.between(this.options.minDelayMs, this.options.maxDelayMs);
  }

  /** Whether packets get through now. If not, `retry` runs once they might. */
  passes(from: string, to: string, retry: () => void): boolean {
    if (this.#partitions.size === 0 && this.#poweredOff.size === 0) return true;
    if (!this.#poweredOff.has(to) && !this.#partitions.has(`${from}>${to}`)) return true;
    this.#stalled.add(retry);
    return false;
  }

  #retryStalled(): void {
    for (const retry of this.#stalled) this.#world.after(this.delay(), retry);
    this.#stalled.clear();
  }

  #listen(wanted: Address, binding: Binding): Promise<Listener> {
    return new Promise((resolve, reject) => {
      const bind = (): void => {
        const address = wanted.endsWith(":0") ? `${machineOf(wanted)}:${this.#nextPort++}` : wanted;
        if (this.#bindings.has(address)) {
          reject(new Fault("InUse", `${address} is in use: stop what listens there, or choose another port`));
          return;
        }
        this.#bindings.set(address, binding);
        const close = (): void => {
          if (this.#bindings.get(address) === binding) this.#bindings.delete(address);
        };
        resolve({ address, close });
      };
      this.#world.after(0, bind, binding.owner);
    });
  }

  #connect(owner: SimProcess, address: Address, timeoutMs: number): Promise<Stream> {
    const world = this.#world;
    return new Promise((resolve, reject) => {
      let waiting = true;
      const fail = (reason: string): void => {
        waiting = false;
        reject(new Fault("Unreachable", `cannot connect to ${address}: ${reason}`));
      };
      const timer = owner.host.clock.after(timeoutMs, () => fail("no answer"));
      const arrive = (): void => {
        if (!waiting || owner.state === "dead") return;
        const binding = this.#bindings.get(address);
        const machine = binding?.owner.machine ?? machineOf(address);
        if (!this.passes(owner.machine, machine, arrive) || !this.passes(machine, owner.machine, arrive)) return;
        timer.cancel();
        if (binding === undefined) {
          world.after(this.delay(), () => fail("connection refused"), owner);
          return;
        }
        const near = new FakeStream(world, owner);
        const far = new FakeStream(world, binding.owner, near);
        const accept = (): void => (this.#bindings.get(address) === binding ? binding.accept(far) : far.close());
        world.after(this.delay(), () => resolve(near), owner);
        world.after(this.delay(), accept, binding.owner);
      };
      world.after(this.delay(), arrive);
    });
  }
}

function machineOf(address: Address): string {
  return address.slice(0, address.lastIndexOf(":"));
}

interface Packet {
  readonly arrivesAt: number;
  /** Absent in the packet that says that the sender has closed. */
  readonly bytes: Buffer | undefined;
}

/** One end of a connection. It touches borrowed buffers as late as it may, to expose early reuse. */
export class FakeStream implements Stream {
  readonly owner: SimProcess;
  peer: FakeStream = this;

  readonly #world: World;
  /** `ended`: the peer is known to be gone, but what it sent before can still be received. */
  #state: "open" | "ended" | "closed" = "open";
  #saidGoodbye = false;
  #held = false;
  #onTheWire: Packet[] = [];
  #arrived: Buffer[] = [];
  /** Sent from this end and not yet received at the other. */
  #unreceived = 0;
  #sending: { parts: readonly Uint8Array[]; at: number; left: number; done: (sent: boolean) => void } | undefined;
  #receiving: { into: readonly Uint8Array[]; done: (length: number) => void } | undefined;
  #sendIsBlocked = false;
  #receiveIsBlocked = false;

  constructor(world: World, owner: SimProcess, peer?: FakeStream) {
    this.#world = world;
    this.owner = owner;
    if (peer) [this.peer, peer.peer] = [peer, this];
    world.network.streams.add(this);
  }

  send(parts: readonly Uint8Array[], done: (sent: boolean) => void): void {
    assert(this.#sending === undefined, "one send is under way at a time");
    this.#sending = { parts, at: 0, left: totalLength(parts), done };
    this.#world.after(0, this.#continueSend, this.owner);
  }

  receive(into: readonly Uint8Array[], done: (length: number) => void): void {
    assert(this.#receiving === undefined, "one receive is under way at a time");
    assert(totalLength(into) > 0, "a receive has room for a byte");
    this.#receiving = { into, done };
    this.#receiveIsBlocked = true;
    if (this.#arrived.length > 0 || this.#state !== "open") this.#wakeReceive();
  }

  close(): void {
    if (this.#state === "closed") return;
    this.vanish();
    this.#sayGoodbye();
  }

  /** Keeps what this end sends on the wire until `letGo`, while other connections pass. */
  hold(): void {
    this.#held = true;
  }

  letGo(): void {
    this.#held = false;
    this.#world.after(0, this.#deliver);
  }

  /** Resets the connection at both ends. */
  break(): void {
    for (const end of [this, this.peer]) {
      end.#onTheWire = [];
      end.#end();
    }
  }

  /** Closes without a word. The peer learns of it only when its next packet gets here. */
  vanish(): void {
    this.#end();
    this.#state = "closed";
    this.#arrived = [];
    this.#world.network.streams.delete(this);
    this.peer.#wakeSend();
  }

  #end(): void {
    if (this.#state === "open") this.#state = "ended";
    this.#wakeSend();
    this.#wakeReceive();
  }

  #sayGoodbye(): void {
    if (!this.#saidGoodbye) this.#transmit(undefined);
    this.#saidGoodbye = true;
  }

  #wakeSend(): void {
    if (this.#sendIsBlocked) this.#world.after(0, this.#continueSend, this.owner);
    this.#sendIsBlocked = false;
  }

  #wakeReceive(): void {
    if (this.#receiveIsBlocked) this.#world.after(0, this.#finishReceive, this.owner);
    this.#receiveIsBlocked = false;
  }

  /** All of `length`, or sometimes less. */
  #cut(length: number): number {
    const { random, network } = this.#world;
    return length > 1 && random.chance(network.options.splitChance) ? 1 + random.below(length - 1) : length;
  }

  readonly #continueSend = (): void => {
    const sending = this.#sending;
    assert(sending, "a send is under way");
    while (this.#state === "open" && sending.left > 0) {
      const room = this.#world.network.options.bufferBytes - this.#unreceived;
      if (room <= 0) {
        this.#sendIsBlocked = true;
        // TCP probes a full window, and so learns of a peer that lost power and came back.
        if (this.peer.#state === "closed") this.#transmit(NO_BYTES);
        return;
      }
      const bytes = Buffer.allocUnsafe(this.#cut(Math.min(room, sending.left)));
      gather(sending.parts, sending.at, bytes);
      sending.at += bytes.length;
      sending.left -= bytes.length;
      this.#unreceived += bytes.length;
      this.#world.network.tamper?.(bytes);
      this.#world.record(checksum(bytes));
      this.#transmit(bytes);
    }
    this.#sending = undefined;
    sending.done(this.#state === "open");
  };

  #transmit(bytes: Buffer | undefined): void {
    const world = this.#world;
    const arrivesAt = Math.max(world.now + world.network.delay(), this.#onTheWire.at(-1)?.arrivesAt ?? 0);
    this.#onTheWire.push({ arrivesAt, bytes });
    world.at(arrivesAt, this.#deliver);
  }

  readonly #deliver = (): void => {
    const { peer } = this;
    const { network, now } = this.#world;
    if (this.#held || !network.passes(this.owner.machine, peer.owner.machine, this.#deliver)) return;
    while (this.#onTheWire.length > 0 && this.#onTheWire[0].arrivesAt <= now) {
      const bytes = this.#onTheWire.shift()?.bytes;
      if (bytes === undefined) peer.#end();
      else if (peer.#state === "open") peer.#arrived.push(bytes);
      else if (peer.#state === "closed") peer.#sayGoodbye();
    }
    if (peer.#arrived.length > 0) peer.#wakeReceive();
  };

  readonly #finishReceive = (): void => {
    const receiving = this.#receiving;
    assert(receiving, "a receive is under way");
    this.#receiving = undefined;
    const length = this.#cut(Math.min(totalLength(this.#arrived), totalLength(receiving.into)));
    let left = length;
    for (const part of receiving.into) {
      for (let at = 0; at < part.length && left > 0;) {
        const first = this.#arrived[0];
        const copied = first.copy(part, at, 0, Math.min(left, first.length));
        if (copied === first.length) this.#arrived.shift();
        else this.#arrived[0] = first.subarray(copied);
        at += copied;
        left -= copied;
      }
    }
    this.peer.#unreceived -= length;
    this.peer.#wakeSend();
    receiving.done(length);
  };
}

/** Fills `into` from the bytes of `parts` that follow the first `skip`. */
function gather(parts: readonly Uint8Array[], skip: number, into: Buffer): void {
  let start = -skip;
  for (const part of parts) {
    const end = start + part.length;
    if (start >= 0 && end <= into.length) into.set(part, start);
    else if (end > 0) into.set(part.subarray(Math.max(0, -start), into.length - start), Math.max(0, start));
    if (end >= into.length) return;
    start = end;
  }
}
