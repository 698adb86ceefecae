import type { IndexStore } from "../kv/index-store.ts";
import type { Disk } from "../sys/disk.ts";
import type { Host } from "../sys/host.ts";
import type { AuditedEngine, EngineEvents, EngineOptions } from "./contract.ts";

/**
 * Formats an empty disk, or recovers a used one. The index must live in the disk's `index` directory.
 * The engine takes over `disk` and `index`: it closes them when it closes, or fails to open.
 */
export declare function openEngine(
  host: Host,
  disk: Disk,
  index: IndexStore,
  options: EngineOptions,
  events: EngineEvents,
): Promise<AuditedEngine>;
