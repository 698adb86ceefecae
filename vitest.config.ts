import { defineConfig } from "vitest/config";

/** These start real processes from dist/. They run last, one file at a time, so that nothing starves a lease. */
const PROCESS_TESTS = ["test/{cli,e2e,fuse}/**/*.test.ts", "test/files/connect.test.ts"];

export default defineConfig({
  test: {
    testTimeout: 60_000,
    hookTimeout: 60_000,
    projects: [
      { extends: true, test: { name: "units", include: ["test/**/*.test.ts"], exclude: PROCESS_TESTS } },
      {
        extends: true,
        test: {
          name: "processes",
          include: PROCESS_TESTS,
          globalSetup: "test/e2e/build.ts",
          fileParallelism: false,
          sequence: { groupOrder: 1 },
          testTimeout: 180_000,
        },
      },
    ],
  },
});
