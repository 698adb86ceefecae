import { Fault } from "../../core/errors.ts";
import { formatBytes } from "../../dashboard/report.ts";
import { type FactFlags, report } from "../targets.ts";

interface Flags extends FactFlags {
  readonly table?: number;
  readonly chainTable?: number;
  readonly chunkSize?: number;
  readonly chunk?: number;
  readonly stripe?: number;
  readonly stripeSize?: number;
}

export function show(operands: string[], flags: Flags): Promise<void> {
  return apply(operands, flags, false);
}

export function set(operands: string[], flags: Flags): Promise<void> {
  return apply(operands, flags, true);
}

function apply(operands: string[], flags: Flags, mustChange: boolean): Promise<void> {
  const { table = flags.chainTable, chunkSize = flags.chunk, stripe = flags.stripeSize } = flags;
  const changes = (table ?? chunkSize ?? stripe) !== undefined;
  if (mustChange && !changes) throw new Fault("Invalid", "give --table, --chunk-size or --stripe");
  if (changes && operands.length === 0) throw new Fault("Invalid", "name the directory whose layout is to change");
  return report(operands, flags, ["Table", "Chunk size", "Stripe"], async ({ files, path }) => {
    if (changes) await files.setLayout(path, { table, chunkSize, stripe });
    const facts = await files.layout(path);
    return { facts, cells: [facts.table, formatBytes(facts.chunkSize), facts.stripe] };
  });
}
