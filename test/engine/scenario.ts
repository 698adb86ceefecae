import { expect, test } from "vitest";
import { checksum } from "../../src/core/checksum.ts";
import type { Edit } from "../../src/engine/contract.ts";
import { Rig, read } from "./rig.ts";

export const REMOVE: Edit[] = [{ kind: "remove" }];
export const hex = (bytes: Uint8Array | string) => (typeof bytes === "string" ? bytes : checksum(bytes).toString(16));
export const scenario = (
  name: string,
  script: (rig: Rig) => Promise<void>,
  ...rest: ConstructorParameters<typeof Rig>
) => test(name, () => new Rig(...rest).run(script), 60_000);
export const DEFAULTS = { sizes: {} };

export async function expectChunk(rig: Rig, key: string, data: Uint8Array): Promise<void> {
  expect(hex(await read(rig.target, key))).toBe(hex(data));
}
