/** Metadata services on a simulated store and chains, and clients that follow the protocol by hand. */
import { sleep } from "../../src/core/clock.ts";
import { isRetryable } from "../../src/core/errors.ts";
import { decode, encode } from "../../src/core/layout.ts";
import { readCounter } from "../../src/kv/kv.ts";
import { Metadata } from "../../src/meta/metadata.ts";
import { TOTAL } from "../../src/meta/records.ts";
import { chunkKey, fenceKey, stripeChains } from "../../src/placement/stripe.ts";
import { ROOT_INODE, SESSION_ID_LENGTH } from "../../src/protocol/meta.ts";
import { FakeKv } from "../sim/kv.ts";
import { World } from "../sim/world.ts";
import { MemoryChains } from "./memory-chains.ts";

export const CHUNK = 8;
export const TABLE = { id: 1, replicas: 1, chains: Array.from({ length: 40 }, (_, i) => 100 + i) };
/** Long enough for sessions, results and fences all to expire. */
export const AGES_MS = 250_000;

export class Rig {
  readonly chains = new MemoryChains();
  services = [];
  space = () => ({ capacity: 1, used: 0, available: 1 });

  constructor(seed = 1, settings = {}) {
    this.world = new World(seed);
    this.store = new FakeKv();
    this.settings = {
      layout: { table: 1, chunkSize: CHUNK, stripe: 4 },
      fenceLingerMs: 100_000,
      trashMs: 0,
      ...settings,
    };
  }

  async start(cluster = "test") {
    const process = this.world.spawn("meta");
    const { host } = process;
    const service = { process, handlers: new Map(), travel: () => sleep(host.clock, this.world.random.between(0, 2)) };
    const around = {
      cluster,
      chains: this.chains.connect((changes) => service.travel(changes)),
      table: (id) => (id === TABLE.id ? TABLE : undefined),
      onDuty: () => true,
      space: async () => this.space(),
    };
    const metadata = await Metadata.open(host, this.store.connect(host), around, this.settings);
    metadata.serve((method, handler) => service.handlers.set(method.name, { method, handler }));
    this.services.push(service);
    return service;
  }

  kill(service) {
    service.process.kill();
    this.services = this.services.filter((each) => each !== service);
  }

  /** One attempt, through the wire format both ways. */
  async ask(service, name, request) {
    const { method, handler } = service.handlers.get(name);
    const response = await handler(decode(method.request, encode(method.request, request)));
    return decode(method.response, encode(method.response, response));
  }

  /** How many keys the store has under each prefix, bar totals that are zero. */
  census() {
    const counts = {};
    const pairs = this.store.dump().filter(({ key, value }) => !key.startsWith(TOTAL) || readCounter(value) !== 0);
    for (const { key } of pairs) counts[key.slice(0, 4)] = (counts[key.slice(0, 4)] ?? 0) + 1;
    return counts;
  }

  counted(name) {
    return this.world.metrics.counts.get(name) ?? 0;
  }
}

/** The census of a file system that was used and emptied: the root, its times and link count, and bookkeeping. */
export const EMPTIED = { CLUS: 1, FRMT: 1, HRZN: 1, NEXT: 1, INOD: 3 };

/** Runs `story` on virtual time, with one service up. */
export async function onRig(story, seed = 1, settings = {}) {
  const rig = new Rig(seed, settings);
  await rig.world.run(async () => {
    await rig.start();
    await story(rig, new Client(rig));
  });
}

const DEFAULTS = {
  parent: ROOT_INODE,
  mode: 0o644,
  uid: 0,
  gid: 0,
  rdev: 0,
  via: [],
  quiet: [],
  written: [],
  exclusive: true,
  truncate: false,
  close: false,
};
const ATTEMPT_MS = 500;

export class Client {
  #sequence = 0;

  constructor(rig) {
    this.rig = rig;
    this.clock = rig.world.spawn("client").host.clock;
    this.session = rig.world.random.bytes(SESSION_ID_LENGTH);
  }

  newId() {
    return { session: this.session, sequence: ++this.#sequence, issuedAt: this.clock.wall() };
  }

  request(fields) {
    return { ...DEFAULTS, id: this.newId(), session: this.session, ...fields };
  }

  /** Asks random services until one answers. */
  async call(name, fields = {}) {
    const { rig } = this;
    const request = this.request(fields);
    const timedOut = Symbol();
    for (;;) {
      try {
        const answer = rig.ask(rig.world.random.pick(rig.services), name, request);
        const response = await Promise.race([answer, sleep(this.clock, ATTEMPT_MS).then(() => timedOut)]);
        if (response !== timedOut) return response;
      } catch (error) {
        if (!isRetryable(error)) throw error;
        await sleep(this.clock, 100);
      }
    }
  }

  async mkdir(name, parent = ROOT_INODE) {
    return (await this.call("mkdir", { name, parent })).inode.id;
  }

  async create(name, fields = {}) {
    const handle = ++this.#sequence;
    return new Writer(this, handle, (await this.call("create", { name, handle, ...fields })).inode);
  }

  async open(inode, truncate = false) {
    const write = { id: this.newId(), handle: ++this.#sequence, truncate, quiet: [] };
    return new Writer(this, write.handle, await this.call("open", { inode, write }));
  }

  /** Makes a closed file, and resolves with its inode id. */
  async put(name, text) {
    const writer = await this.create(name);
    writer.write(0, text);
    return (await writer.sync({ close: true })).id;
  }

  /** The file's bytes, with dots for zeros. */
  async read(id) {
    const { length, file } = await this.call("open", { inode: id });
    const chains = stripeChains(file.layout, TABLE);
    const bytes = Buffer.alloc(length);
    for (let index = 0; index * CHUNK < length; index++) {
      const keys = this.rig.chains.keysOf(chains[index % chains.length]);
      keys.get(chunkKey(id, index))?.copy(bytes, index * CHUNK);
    }
    return bytes.toString().replaceAll("\0", ".");
  }
}

class Writer {
  written = [];

  constructor(client, handle, inode) {
    this.client = client;
    this.handle = handle;
    this.inode = inode;
  }

  /** Throws `StaleFile` if a chain has been fenced. */
  write(offset, text) {
    const { id, file } = this.inode;
    const { generation } = file;
    const chains = stripeChains(file.layout, TABLE);
    for (let done = 0; done < text.length;) {
      const [index, at] = [Math.floor((offset + done) / CHUNK), (offset + done) % CHUNK];
      const data = Buffer.from(text.slice(done, done + CHUNK - at));
      const change = { kind: "write", key: chunkKey(id, index), offset: at, data };
      this.client.rig.chains.apply(chains[index % chains.length], [change], [{ key: fenceKey(id), generation }]);
      done += data.length;
    }
    this.written.push({ generation, end: offset + text.length });
  }

  async sync(fields = {}) {
    this.inode = await this.client.call("sync", { handle: this.handle, written: this.written.splice(0), ...fields });
    return this.inode;
  }

  async truncate(length) {
    await this.sync();
    this.inode = await this.client.call("truncate", { inode: this.inode.id, length, quiet: [this.handle] });
  }

  release(abandoned = false) {
    return this.client.call("release", { handles: [{ handle: this.handle, abandoned }] });
  }
}

/** The code of the fault that `work` ends in, or "ok". */
export function outcome(work) {
  return work.then(
    () => "ok",
    (error) => error.code ?? Promise.reject(error),
  );
}
