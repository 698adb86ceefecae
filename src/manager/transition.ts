import type { ByteString } from "../core/bytes.ts";
import { type Chain, SAFE_COPIES, TARGET_STATES, type Target, type TargetState } from "../protocol/routing.ts";

/** What the manager knows of one target. */
export type Sighting =
  /** It holds no lease, or has given its own up, and has not since `since`. */
  | { readonly health: "gone"; readonly since: number }
  /** It may hold a lease, but has said nothing of this chain version. */
  | { readonly health: "unheard" }
  | {
      readonly health: "online" | "up-to-date";
      readonly heardAt: number;
      readonly incarnation: ByteString;
      /** It and a serving target cannot reach each other, so joining would stall the chain. */
      readonly cutOff: boolean;
    };

/** The chain's next state, from all of its targets at once. Returns `chain` itself if nothing changes. */
export function nextChain(chain: Chain, sight: (target: Target) => Sighting): Chain {
  const members = chain.targets.map((target) => ({ target, seen: sight(target) }));
  const complete = members.filter(
    ({ target: { state }, seen }) => state === "serving" || (state === "syncing" && seen.health === "up-to-date"),
  );
  const survivors = complete.filter(({ seen }) => seen.health !== "gone");

  // When the power fails, leases end one by one. Waiting for proof of life keeps every copy eligible to restart.
  const losses = complete.flatMap(({ seen }) => (seen.health === "gone" ? [seen.since] : []));
  if (losses.length > 0 && survivors.length > 0) {
    const lastLoss = Math.max(...losses);
    if (!survivors.some(({ seen }) => "heardAt" in seen && seen.heardAt >= lastLoss)) return chain;
  }

  const revived = members.filter(({ target, seen }) => target.state === "lastsrv" && "heardAt" in seen);
  const serving = new Set([...survivors, ...revived]);
  const served = serving.size > 0;
  let slotFree = served && !members.some(({ target, seen }) => stillSyncing(target, seen));

  const targets = members.map((member): Target => {
    const { target, seen } = member;
    const hadAll = target.state === "serving" || target.state === "lastsrv";
    const heir = serving.size < SAFE_COPIES && !serving.has(member) && (hadAll || target.heir);
    const become = (state: TargetState): Target =>
      state === target.state && heir === target.heir ? target : { ...target, state, heir };
    if (serving.has(member)) return become("serving");
    if (hadAll) return become(served ? "offline" : "lastsrv");
    if (seen.health === "gone") return become("offline");
    if (target.state === "syncing") return become(served ? "syncing" : "waiting");
    if (seen.health === "unheard") return become(target.state);
    if (!slotFree || seen.cutOff) return become("waiting");
    slotFree = false;
    const { incarnation } = seen;
    return { ...target, state: "syncing", incarnation, heir: heir && incarnation === target.incarnation };
  });

  if (targets.every((target, i) => target === chain.targets[i])) return chain;
  // The sort is stable: targets that go on serving keep their order, so each has all that those after it have.
  targets.sort((a, b) => TARGET_STATES.indexOf(a.state) - TARGET_STATES.indexOf(b.state));
  return { ...chain, version: chain.version + 1, targets };
}

function stillSyncing({ state }: Target, { health }: Sighting): boolean {
  return state === "syncing" && (health === "online" || health === "unheard");
}
