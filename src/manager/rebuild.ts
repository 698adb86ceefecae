/**
 * Makes the routing again from what the disks remember. A target stores each version of its chain before it acts on
 * it, and a write needs two targets. So unless two of a chain's disks are absent, no write was acknowledged at a later
 * version than the newest that is found, and that version says truly which copies are complete.
 */
import { NO_ROUTING } from "../chain/routing-view.ts";
import { Fault } from "../core/errors.ts";
import { type Kv, transact } from "../kv/kv.ts";
import {
  type Chain,
  type DiskMemory,
  type Doubt,
  type Routing,
  SAFE_COPIES,
  type Target,
} from "../protocol/routing.ts";
import type { Host } from "../sys/host.ts";
import { writeRouting } from "./routing-store.ts";

/** Above any version that only an absent disk or a client has seen. */
const VERSION_LEAP = 2 ** 16;

type Place = Pick<Target, "node" | "disk">;

/** The disks are of one cluster, which is stopped. */
export function recoverRouting(disks: readonly DiskMemory[], wallMs: number, doubt: Doubt): Routing {
  const [first] = disks;
  if (first === undefined) {
    throw new Fault(
      "NotFound",
      "no storage disk remembers the chains; bring the disks back, and name them with --disk",
    );
  }
  const guessed = new Map<number, Place[]>();
  const chains = Array.from(
    Map.groupBy(first.places, ({ chain }) => chain),
    ([id, places]) => recoverChain(id, places, disks, (absent) => guessed.set(id, absent)),
  );
  if (guessed.size > 0) {
    const absent = new Set([...guessed.values()].flat().map(({ node, disk }) => `disk ${disk} of ${node}`));
    const copies = `the remaining copies of ${guessed.size} of the ${chains.length} chains`;
    doubt(`${copies} may lack writes that only absent disks have (${[...absent].join(", ")})`);
  }
  const nodes = first.nodes.map((node) => ({ ...node, role: "storage", state: "up" }) as const);
  // No disk keeps the routing's version. It rises by one at a time, so the clock is far ahead of it.
  return { version: Math.floor(wallMs), nodes, chains, tables: first.tables };
}

/** Into an empty store. */
export function storeRouting(host: Host, kv: Kv, cluster: string, routing: Routing): Promise<void> {
  return transact(host, kv, async (transaction) => writeRouting(transaction, cluster, NO_ROUTING, routing));
}

function recoverChain(
  id: number,
  places: readonly Place[],
  disks: readonly DiskMemory[],
  onGuess: (absent: Place[]) => void,
): Chain {
  const noteAt = (place: Place) => {
    const found = disks.find(({ node, disk }) => node === place.node && disk === place.disk);
    const note = found?.targets.find(({ chain }) => chain.id === id);
    return note && { ...note, incarnation: found?.incarnation };
  };
  const [newest] = places.flatMap((place) => noteAt(place)?.chain ?? []).sort((a, b) => b.version - a.version);
  if (newest === undefined) {
    const lost = ({ node, disk }: Place): Target => ({ node, disk, incarnation: "", state: "lastsrv", heir: false });
    return { id, version: VERSION_LEAP, targets: places.map(lost), foundedAt: 0 };
  }
  const version = newest.version + VERSION_LEAP;
  const absent = places.filter((place) => noteAt(place) === undefined);
  if (absent.length < SAFE_COPIES) return { ...newest, version };

  // Each serving target has all that those after it have.
  const founder = newest.targets.find((target) => {
    const note = noteAt(target);
    const complete = target.state === "serving" || target.state === "lastsrv" || target.heir;
    return complete && note?.whole && note.incarnation === target.incarnation;
  });
  if (founder === undefined) return { ...newest, version };
  onGuess(absent);
  // A new history, so that an absent disk which returns with more is made like the rest.
  const others = newest.targets.filter((target) => target !== founder);
  const targets: Target[] = [
    { ...founder, state: "serving", heir: false },
    ...others.map((target): Target => ({ ...target, state: "offline", heir: false })),
  ];
  return { ...newest, version, targets, foundedAt: version };
}
