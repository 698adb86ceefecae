import { expect, test } from "vitest";
import { Fault } from "../../src/core/errors.ts";
import { Metrics } from "../../src/core/metrics.ts";
import { statusPageUrl } from "../../src/dashboard/address.ts";
import { serveDashboard } from "../../src/dashboard/server.ts";

const SECRET = "0123456789abcdef";
const HOSTILE = "/disk/<script>alert(1)</script>";

const targets = [
  { node: "storage-1", disk: 0, incarnation: "", state: "serving" },
  { node: "storage-2", disk: 0, incarnation: "", state: "syncing" },
];
const node = (id: string, role: string, storage?: object) => ({
  info: { id, role, address: "127.0.0.1:1", pid: 1, metrics: "" },
  state: "up",
  storage,
});
const STATUS = {
  healthy: false,
  primary: "manager-1",
  routing: { version: 1, nodes: [], tables: [], chains: [{ id: 7, version: 3, targets }] },
  space: { capacity: 4096, used: 1024, available: 3072 },
  nodes: [
    node("meta-1", "meta"),
    node("storage-2", "storage", {
      disks: [{ path: HOSTILE, used: 0, available: 0, failure: "it caught fire" }],
      targets: [{ chain: 7, sync: { checkedChunks: 12, copiedChunks: 2, copiedBytes: 3 * 2 ** 20 } }],
    }),
  ],
};

test("each scrape has the counts of that moment", async () => {
  const metrics = new Metrics();
  const url = await serveDashboard(0, metrics);
  for (const total of [5, 10]) {
    metrics.count("dirty_read", 5);
    expect(await (await fetch(url)).text()).toContain(
      `# TYPE catena_dirty_read_total counter\ncatena_dirty_read_total ${total}\n`,
    );
  }
  expect((await fetch(statusPageUrl(url, SECRET))).status).toBe(404);
});

test("the page shows failures and resync progress, with names as text", async () => {
  const url = await serveDashboard(0, new Metrics(), { secret: SECRET, read: async () => STATUS });
  const page = await (await fetch(statusPageUrl(url, SECRET))).text();
  expect(page).toContain("Degraded: a target is not serving in 1 of 1 chain");
  expect(page).toContain("failed: it caught fire");
  expect(page).toContain("storage-2 syncing (12 chunks checked, 3.0 MiB copied)");
  expect(page).toContain("alert(1)");
  expect(page).not.toContain("<script");
});

test("the page needs its token, is read-only, and says so when there is no primary", async () => {
  const read = () => Promise.reject(new Fault("NotPrimary", "there is no primary"));
  const url = await serveDashboard(0, new Metrics(), { secret: SECRET, read });
  for (const wrong of [statusPageUrl(url, "another secret"), new URL("/", url), new URL("/status/", url)]) {
    expect((await fetch(wrong)).status).toBe(404);
  }
  expect((await fetch(statusPageUrl(url, SECRET), { method: "POST" })).status).toBe(405);
  const response = await fetch(statusPageUrl(url, SECRET));
  expect([response.status, await response.text()]).toEqual([503, "there is no primary\n"]);
});
