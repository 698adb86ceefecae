import { afterAll, beforeEach } from "vitest";
import { needsFuse, Sandbox } from "../e2e/harness.ts";
import { complaints, startPython } from "./python.ts";

/** One cluster for a whole test file. Each test gets an empty directory, which is A on one mount and B on the other. */
export function twoMounts() {
  let box: Sandbox | undefined;
  let tests = 0;
  const views = () => ["a", "b"].map((mount) => box.path(`${mount}/${tests}`));

  beforeEach(async (context) => {
    needsFuse(context);
    if (box === undefined) {
      box = new Sandbox();
      await box.up();
      await Promise.all([box.mount("a"), box.mount("b")]);
    }
    await box.sh(`mkdir a/${++tests}`);
  });
  afterAll(() => box?.close());

  return {
    box: () => box,
    sh: (script: string) => box.sh(script, { env: { A: views()[0], B: views()[1] } }),
    python: (script: string) => complaints(startPython(box, script, views())),
  };
}
