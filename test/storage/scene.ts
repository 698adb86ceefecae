import { ABSENT } from "../../src/chain/contract.ts";
import { usualReader } from "../../src/chain/routing-view.ts";
import { KiB } from "../../src/core/bytes.ts";
import { checksum } from "../../src/core/checksum.ts";
import { listChunks, read, update } from "../../src/protocol/chunks.ts";
import { RpcClient } from "../../src/rpc/client.ts";
import { checkReplicasAgree } from "../sim/checks.ts";
import { SimCluster } from "../sim/cluster.ts";
import { World } from "../sim/world.ts";

export const CHAIN = 1;
/** With this latency, nothing that is asked of a disk finishes within a second. */
export const STUCK_MS = 100_000;

/** A healthy cluster, one of its chains, and ways to act on that chain. Calls need the world to be running. */
export async function scene(shape = {}, seed = 1) {
  const world = new World(seed);
  const cluster = await SimCluster.start(world, { mirror: undefined, ...shape });
  const client = await cluster.connect("client");
  const { chains } = client.link;
  // It knows nothing of the routing, so it keeps calling nodes that the manager has given up on.
  const caller = new RpcClient(world.spawn("prober").host, client.link.credentials);
  const members = cluster.members(CHAIN);
  const chain = () => cluster.observer.routing.chain(CHAIN);

  const write = (key, data, offset = 0) => ({ kind: "write", key, offset, data: Buffer.from(data) });
  const get = async (key, relaxed = false) => {
    const into = Buffer.alloc(256 * KiB);
    const [length] = await chains.read([{ chain: CHAIN, key, offset: 0, into, relaxed }]);
    return length === ABSENT ? undefined : into.toString("latin1", 0, length);
  };

  /** One attempt at one node, whatever the routing says: the text, or why there is none. */
  const readAt = async (node, key, mode = "normal") => {
    const into = Buffer.alloc(256 * KiB);
    const reads = [{ chain: CHAIN, key, offset: 0, length: into.length, mode }];
    const [result] = await caller.call(node.address, read, reads, { timeoutMs: 30_000, receive: [into] });
    return result.status === "found" ? into.toString("latin1", 0, result.length) : result.status;
  };

  return {
    world,
    cluster,
    client,
    chains,
    members,
    head: members[0],
    middle: members[1],
    tail: members.at(-1),
    manager: cluster.managers[0],
    chain,
    write,
    get,
    readAt,
    run: (work, limitMs = 120_000) => world.run(work, limitMs),
    count: (event) => world.metrics.counts.get(event) ?? 0,
    readerOf: (key) => cluster.node(usualReader(cluster.observer.routing.servingNodes(CHAIN), key).id),
    stateOf: (node) => chain().targets.find((target) => target.node === node.id).state,
    put: (key, data, offset = 0) => chains.update(CHAIN, [write(key, data, offset)]),
    agree: () => world.run(() => checkReplicasAgree(cluster), 10_000),

    /** The distinct answers to reads at one node, until one is `text` or 10 s pass. The world need not be running. */
    async answersUntil(node, key, text) {
      const seen = new Set();
      for (const end = world.now + 10_000; world.now < end && !seen.has(text);) {
        const answer = readAt(node, key).catch(() => "NotServing");
        seen.add(await world.run(answer, 120_000));
      }
      return [...seen];
    },

    /** One attempt at a listing, whatever the routing says. */
    listAt(node, start, end) {
      return caller.call(node.address, listChunks, { chain: CHAIN, start, end, limit: 100 }, { timeoutMs: 30_000 });
    },

    /** One attempt at a write, with a slot and sequence of the test's choosing. */
    writeAt(node, key, text, fields = {}) {
      const data = Buffer.from(text);
      const changes = [{ kind: "write", key, offset: 0, checksum: checksum(data) }];
      const request = { chain: CHAIN, chainVersion: chain().version, slot: "slot", sequence: 1, floor: "" };
      const options = { timeoutMs: 30_000, send: [data] };
      return caller.call(node.address, update, { ...request, conditions: [], changes, ...fields }, options);
    },

    /** Cuts both ways between a node and each of the others. */
    cut(node, others) {
      for (const { id } of others) {
        world.network.partition(node.id, id);
        world.network.partition(id, node.id);
      }
    },

    /** The world need not be running. */
    untilState(node, state) {
      return cluster.until(() => chain().targets.some((to) => to.node === node.id && to.state === state), 60_000, 1);
    },
  };
}

/** Lets a test ask, without waiting, how a call has ended. */
export function track(promise) {
  const tracked = { promise, state: "pending" };
  promise.then(
    () => Object.assign(tracked, { state: "done" }),
    (error) => Object.assign(tracked, { state: error.code }),
  );
  return tracked;
}
