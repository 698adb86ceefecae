import { Fault } from "../core/errors.ts";
import { listChunks, read, update } from "../protocol/chunks.ts";
import { attach, digest, fetchChunk, forward, invite, ping, probe, settle } from "../protocol/replication.ts";
import type { Call } from "../rpc/method.ts";
import type { RpcServer } from "../rpc/server.ts";
import type { Bay } from "./bay.ts";
import { serveDigest, serveFetch } from "./copy.ts";
import type { Post } from "./post.ts";
import { listRange, ReadBatch } from "./reads.ts";
import type { Replica } from "./replica.ts";
import type { Upstream } from "./upstream.ts";
import { validateListing, validateReads, validateUpdate } from "./validate.ts";

/** Takes each request to the target that it is for. */
export function handleChains(server: RpcServer, node: string, bays: readonly Bay[]): void {
  const find = (chain: number): Replica | undefined => {
    for (const { replicas } of bays) {
      const replica = replicas.get(chain);
      if (replica !== undefined) return replica;
    }
    return undefined;
  };
  const replicaOf = (chain: number): Replica => {
    const replica = find(chain);
    if (replica === undefined) throw new Fault("NotServing", `${node} has no working target of it`);
    return replica;
  };
  /** Runs one step of a link from upstream, and then whatever that step has made possible. */
  const onLink = <T>(
    at: { chain: number; chainVersion: number },
    { peer }: Call,
    step: (upstream: Upstream, post: Post) => T,
  ): T => {
    const replica = replicaOf(at.chain);
    const post = replica.postAt(at.chainVersion);
    if (post.upstream === undefined || post.predecessor !== peer.id) {
      throw new Fault("StaleChain", `${node} does not come after ${peer.id} in the chain`);
    }
    const result = step(post.upstream, post);
    replica.advance();
    return result;
  };

  server.handle(update, (request, call) => {
    validateUpdate(request, call.bulk.length);
    return replicaOf(request.chain).postAt(request.chainVersion).update(request, call);
  });
  server.handle(read, (reads, call) => {
    validateReads(reads);
    return new ReadBatch(reads, call, find).reply();
  });
  server.handle(listChunks, ({ chain, start, end, limit }) => {
    validateListing(start, end, limit);
    return listRange(replicaOf(chain), start, end, limit);
  });

  server.handle(attach, (request, call) =>
    onLink(request, call, (upstream, { room }) => ({ ...upstream.attach(request), room })),
  );
  server.handle(forward, (message, call) => void onLink(message, call, (upstream) => upstream.forward(message, call)));
  server.handle(settle, (request, call) =>
    onLink(request, call, (upstream, post) => upstream.settle(request).then(() => ({ room: post.room }))),
  );
  server.handle(invite, ({ chain, chainVersion }) => void replicaOf(chain).postAt(chainVersion).downstream?.invited());
  server.handle(probe, ({ chain, chainVersion }) => replicaOf(chain).probed(chainVersion));
  server.handle(digest, (request) => serveDigest(replicaOf(request.chain), request));
  server.handle(fetchChunk, (request, call) => serveFetch(replicaOf(request.chain), request, call));
  server.handle(ping, () => undefined);
}
