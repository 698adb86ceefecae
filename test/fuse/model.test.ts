import { expect, test } from "vitest";
import { twoMounts } from "./two-mounts.ts";

const { sh } = twoMounts();
const SEEDS = Array.from({ length: Number(process.env.SEEDS ?? 2) }, (_, i) => i + 1);
const STEPS = 1000;

for (const pace of ["patient", "hasty"]) {
  test.for(SEEDS)(`two mounts do as a local directory does, for a ${pace} program, seed %i`, async (seed) => {
    const program = `"${process.execPath}" "${import.meta.dirname}/model-program.ts"`;
    const changesMade = await sh(`${program} ${pace} ${seed} ${STEPS} "$(mktemp -d -p .)" "$A" "$B"`);
    expect(Number(changesMade)).toBeGreaterThan(STEPS / 10);
  });
}
