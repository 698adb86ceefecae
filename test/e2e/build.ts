import { execFileSync } from "node:child_process";

/** Builds dist/ once for all tests that run the command. Types are `npm run typecheck`'s business. */
export function setup() {
  execFileSync("node_modules/.bin/tsc", ["--noCheck"], { stdio: "inherit" });
}
