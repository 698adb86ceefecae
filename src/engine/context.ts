import type { Host } from "../sys/host.ts";
import type { BlockFiles } from "./blocks.ts";
import type { Handles } from "./handles.ts";
import type { Health } from "./health.ts";
import type { Reserve } from "./reserve.ts";
import type { EngineSizes } from "./sizes.ts";

/** What all parts of one engine share. */
export interface Context {
  readonly host: Host;
  readonly sizes: EngineSizes;
  readonly health: Health;
  readonly files: BlockFiles;
  readonly handles: Handles;
  /** Every write goes through it. */
  readonly reserve: Reserve;
}
