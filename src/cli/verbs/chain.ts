import { createInterface } from "node:readline";
import { decodeUtf8 } from "../../core/bytes.ts";
import { Fault } from "../../core/errors.ts";
import { formatBytes, plural } from "../../dashboard/report.ts";
import { Abandonment, type Damage } from "../../files/abandon.ts";
import { readClusterFile } from "../../files/cluster-file.ts";
import { asAdmin, withHost } from "../admin.ts";
import type { ClusterFlags } from "../remote.ts";
import { emit, printable, say } from "../terminal.ts";

export async function run(_action: "abandon", chain: number, flags: ClusterFlags & { yes?: boolean }): Promise<void> {
  const cluster = await readClusterFile(flags.cluster);
  await withHost((host) => asAdmin(host, cluster, (link) => abandon(new Abandonment(link, chain), chain, flags.yes)));
}

async function abandon(abandonment: Abandonment, chain: number, yes = false): Promise<void> {
  const { heir, absentHeirs, damage: foreseen } = await abandonment.preview();
  if (heir === undefined) {
    say(`Abandoning chain ${chain} gives up its data for good, and damages ${plural(foreseen.size, "file")}.`);
    await list(abandonment, foreseen);
    if (absentHeirs.length > 0)
      say(`Nothing need be lost if one of these comes back with its disk: ${absentHeirs.join(", ")}.`);
  } else say(`Chain ${chain} can go on from ${heir}, which has every acknowledged write. No file is damaged.`);
  if (!yes) await confirm(chain);

  const { damage } = await abandonment.carryOut(heir);
  const unforeseen = new Map([...damage].filter(([inode]) => !foreseen.has(inode)));
  if (unforeseen.size > 0) say("Also damaged:");
  await list(abandonment, unforeseen);
  say(`Chain ${chain} is back in service. "catena status" shows its other copies being rebuilt.`);
  if (foreseen.size + damage.size > 0) say("The lost ranges read as errors. Restore or remove the damaged files.");
}

async function list(abandonment: Abandonment, damage: Damage): Promise<void> {
  for await (const { inode, lostBytes, path } of abandonment.name(damage)) {
    const name = path === undefined ? `inode ${inode}, which has no name` : `catena:${decodeUtf8(path)}`;
    await emit(`  ${printable(name)} (${formatBytes(lostBytes)} lost)\n`);
  }
}

async function confirm(chain: number): Promise<void> {
  if (!process.stdin.isTTY) throw new Fault("Invalid", `nothing was changed; add --yes to abandon chain ${chain}`);
  process.stderr.write(`Type "yes" to abandon chain ${chain}: `);
  const lines = createInterface({ input: process.stdin });
  const { value } = await lines[Symbol.asyncIterator]().next();
  lines.close();
  if (value?.trim() !== "yes") throw new Fault("Invalid", 'nothing was changed, since the answer was not "yes"');
}
