import type { RoutingView } from "../chain/routing-view.ts";
import type { Host } from "../sys/host.ts";
import type { StorageLimits } from "./limits.ts";
import type { Peers } from "./peers.ts";
import type { Throttle } from "./throttle.ts";

/** What all the targets of one storage node share. */
export interface NodeContext {
  readonly host: Host;
  readonly id: string;
  readonly limits: StorageLimits;
  readonly routing: RoutingView;
  /** For updates on their way down a chain. */
  readonly replication: Peers;
  /** For questions that must not wait behind payloads. */
  readonly control: Peers;
  /** For whole chunks, and reads passed upstream. */
  readonly copying: Peers;
  readonly resyncThrottle: Throttle;
  /** The client updates that this node's heads hold. */
  admittedBytes: number;
  isLeased(): boolean;
  /** Until a heartbeat that is sent from now on is answered. */
  renounceLease(): void;
  /** A target's local state has changed, so the manager should hear soon. */
  announce(): void;
}
