/**
 * A network namespace for a sandbox, in which calls between its nodes can be dropped. They all share one address, so
 * a caller is known by its group id, which each process sets from its name as it starts. Needs root.
 */
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { type Sandbox, until } from "./sandbox.ts";

const FIRST_GID = 61_000;

export class Partitions {
  readonly #box: Sandbox;
  readonly #names: string[];

  private constructor(box: Sandbox, names: string[]) {
    this.#box = box;
    this.#names = names;
  }

  /** Comes before the cluster starts. `names` are ids of services, and "mount". The namespace ends with the sandbox. */
  static async enter(box: Sandbox, names: string[], timeoutMs: number) {
    const script = "ip link set lo up && echo ready && exec sleep infinity";
    const { child, output, ended } = box.start("unshare", ["--net", "sh", "-c", script], { timeoutMs });
    await until("the namespace is made", () => output.stdout || child.exitCode !== null);
    if (!output.stdout) throw new Error(`cannot make a network namespace: ${(await ended).stderr}`);
    box.wrapper = ["nsenter", `--net=/proc/${child.pid}/ns/net`];
    writeFileSync(
      box.path("group.cjs"),
      `const index = ${JSON.stringify(names)}.indexOf(process.argv[2]);
      if (index >= 0 && process.argv[1].endsWith("daemon.js")) process.setgid(${FIRST_GID} + index);`,
    );
    box.env.NODE_OPTIONS = `--require "${box.path("group.cjs")}"`;
    return new Partitions(box, names);
  }

  /** Silently drops what the callers send on their connections to the servers. Calls the other way still work. */
  async cut(callers: string[], servers: string[]) {
    const { services } = JSON.parse(readFileSync(join(this.#box.dir, "plan.json"), "utf8"));
    const ports = services.filter(({ id }) => servers.includes(id)).map(({ port }) => port);
    const gids = callers.map((name) => FIRST_GID + this.#names.indexOf(name));
    // A packet that is dropped as it leaves is an error to its sender, so it is marked, and dropped as it arrives.
    await this.#box.sh(`nft -f - <<END
      table ip cuts {
        chain leaving {
          type filter hook output priority 0
          meta skgid { ${gids} } tcp dport { ${ports} } meta mark set 1
        }
        chain arriving {
          type filter hook input priority 0
          meta mark 1 counter drop
        }
      }\nEND`);
  }

  async separate(some: string[], others: string[]) {
    await this.cut(some, others);
    await this.cut(others, some);
  }

  async hasDropped() {
    return /counter packets [1-9]/.test(await this.#box.sh("nft list table ip cuts"));
  }

  async heal() {
    await this.#box.sh("nft delete table ip cuts");
  }
}
