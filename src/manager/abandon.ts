/** The operator's way out for a chain whose last complete copies are gone for good. */
import { Fault } from "../core/errors.ts";
import type { Chain, Target } from "../protocol/routing.ts";
import type { Primary } from "./primary.ts";

export async function abandon(
  primary: Primary,
  id: number,
  confirmed: { readonly heir?: string } | undefined,
): Promise<{ heir?: string; absentHeirs: string[] }> {
  const { roster, routing } = primary;
  const chain = find(primary, id);
  const holders = chain.targets.filter(({ state }) => state === "serving" || state === "lastsrv");
  const alive = holders.find((target) => roster.sight(chain, target, routing.version).health !== "gone");
  // It has been done already, and this is a retry or a run that takes up the work.
  if (alive !== undefined && chain.abandonedAt !== undefined && !confirmed?.heir) return { absentHeirs: [] };
  if (alive !== undefined && alive.node === confirmed?.heir) return { heir: alive.node, absentHeirs: [] };
  if (alive !== undefined || holders.some(({ state }) => state === "serving")) {
    throw new Fault(
      "InUse",
      `chain ${id} may still have a complete copy on ${(alive ?? holders[0])?.node}; it needs no help`,
    );
  }

  const hosts = chain.targets.flatMap((target) => {
    const node = roster.isUp("storage", target.node) ? roster.get("storage", target.node) : undefined;
    const disk = node?.storage?.disks[target.disk];
    if (node === undefined || disk === undefined || disk.failure !== undefined) return [];
    const report = node.targets.get(id);
    if (report?.chainVersion !== chain.version)
      throw new Fault("Busy", `${target.node} has yet to report on chain ${id}`);
    const { incarnation } = disk;
    return { target, incarnation, inherits: target.heir && !report.lacking && incarnation === target.incarnation };
  });
  const host = hosts.find(({ inherits }) => inherits) ?? hosts[0];
  if (host === undefined) {
    throw new Fault(
      "Invalid",
      `no disk of chain ${id} is working; start one of its nodes, with a blank disk if need be`,
    );
  }

  const version = chain.version + 1;
  const first: Target = { ...host.target, incarnation: host.incarnation, state: "serving", heir: false };
  const rest = chain.targets
    .filter((target) => target !== host.target)
    .map((target): Target => ({ ...target, state: "offline", heir: host.inherits && target.heir }));
  // While a chain is abandoned, one copy alone acknowledges its marks, so no heir is sure to have them.
  const heir = host.inherits && chain.abandonedAt === undefined ? first.node : undefined;
  if (confirmed !== undefined) {
    if (confirmed.heir !== heir) {
      throw new Fault(
        "ConditionFailed",
        `the copies of chain ${id} changed meanwhile, so nothing was done; look again`,
      );
    }
    const abandonedAt = heir === undefined ? version : undefined;
    await primary.replaceChain({ id, version, targets: [first, ...rest], foundedAt: version, abandonedAt });
  }
  const absent = chain.targets.filter((to) => to.heir && !hosts.some(({ target }) => target === to));
  return { heir, absentHeirs: absent.map(({ node }) => node) };
}

/** `abandonedAt` says which abandonment the caller has marked the losses of. */
export async function reopen(primary: Primary, id: number, abandonedAt: number): Promise<undefined> {
  const chain = find(primary, id);
  if (chain.abandonedAt === undefined) return;
  if (chain.abandonedAt !== abandonedAt) {
    throw new Fault("ConditionFailed", `chain ${id} was abandoned again meanwhile; run the command again`);
  }
  // Whoever missed the abandonment is no heir to the chain that follows it.
  const targets = chain.targets.map((target) => ({ ...target, heir: false }));
  await primary.replaceChain({ id, version: chain.version + 1, targets, foundedAt: chain.foundedAt });
}

function find({ routing }: Primary, id: number): Chain {
  const chain = routing.chains.find((chain) => chain.id === id);
  if (chain === undefined) throw new Fault("NotFound", `there is no chain ${id}; "catena status" lists them`);
  return chain;
}
