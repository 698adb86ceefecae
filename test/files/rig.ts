import { ROOT_INODE } from "../../src/protocol/meta.ts";
import { type ClientOptions, SimCluster } from "../sim/cluster.ts";
import { World } from "../sim/world.ts";

export const CHUNK = 4096;

/** Set SEEDS to try more. */
export function seeds(count: number) {
  return Array.from({ length: Number(process.env.SEEDS ?? count) }, (_, i) => i + 1);
}

/** Runs `script` in a simulated cluster with more chains than a new file may use. */
export async function simulate(seed: number, script, meta = {}) {
  const world = new World(seed);
  const sim = await SimCluster.start(world, {
    metas: 2,
    chainsPerDisk: 20,
    meta: { layout: LAYOUT, trashMs: 0, ...meta },
  });
  let clients = 0;
  const join = async (options: ClientOptions = {}) => tap(await sim.connect(`client-${++clients}`, options));
  await world.run(() => script({ world, sim, join }));
}

const LAYOUT = { table: 1, chunkSize: CHUNK, stripe: 20 };

/** Lets a test see, delay and fail a client's calls, by the name of their method. */
export function tap({ process, link, client, files }) {
  const calls: string[] = [];
  /** By method, where it was last sent. */
  const addresses = new Map<string, string>();
  const traps = new Map();
  for (const caller of [link.caller, link.writes]) {
    const call = caller.call.bind(caller);
    caller.call = async (address, method, ...rest) => {
      if (method.name !== "watchRouting") calls.push(method.name);
      addresses.set(method.name, address);
      const trap = traps.get(method.name);
      if (trap && trap.count-- > 0) await trap.spring();
      return call(address, method, ...rest);
    };
  }
  return {
    process,
    link,
    client,
    cluster: files,
    addresses,
    takeCalls: () => calls.splice(0),
    failNext: (name, fault, count = 1) => traps.set(name, { count, spring: () => Promise.reject(fault) }),
    /** Holds back the next `count` calls, until the returned function is called. */
    hold(name, count = Infinity) {
      let letGo = () => {};
      const held = new Promise<void>((resolve) => {
        letGo = resolve;
      });
      traps.set(name, { count, spring: () => held });
      return letGo;
    },
  };
}

export async function create({ client }, name, options = {}) {
  return (await client.create(ROOT_INODE, name, { mode: 0o644, uid: 0, gid: 0, write: true, ...options })).handle;
}

export async function readAll({ client }, inode) {
  const handle = await client.open(inode);
  const into = Buffer.alloc(handle.inode.length + 1, 0xcc);
  const length = await handle.read(0, into);
  await handle.close();
  return into.subarray(0, length);
}
