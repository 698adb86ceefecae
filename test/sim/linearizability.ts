/** Decides whether what clients saw of one object could have happened one operation at a time. */

/** States are strings, so that the search can remember where it has been. */
export type State = string;

export interface Operation {
  /** For the report. */
  label: string;
  /** Places in one order of all calls and returns. */
  readonly calledAt: number;
  /** Infinite if the client never learned the outcome: it may take effect at any later time, or never. */
  returnedAt: number;
  /** It changes no state, so nothing is lost by placing it as soon as it fits. */
  readonly isRead?: boolean;
  /** The state after it, or undefined if it could not have returned what it did in this state. */
  step(state: State): State | undefined;
}

const MAX_STEPS = 2_000_000;

/** Returns a description of where the history stops making sense, or undefined if it is linearizable. */
export function findViolation(initial: State, history: readonly Operation[]): string | undefined {
  const operations = history.toSorted((a, b) => a.calledAt - b.calledAt);
  /** For each place reached: the operations without an outcome that were still unused, on each way there. */
  const visited = new Map<string, number[][]>();
  const isOptional = (i: number) => operations[i].returnedAt === Infinity;
  let steps = 0;
  // `open` holds the operations before `next` that are not placed yet.
  const stack = [{ state: initial, next: 0, open: [] as number[] }];
  let furthest = stack[0];
  let mostPlaced = 0;

  for (let node = stack.pop(); node !== undefined; node = stack.pop()) {
    const { state } = node;
    const open = [...node.open];
    let { next } = node;
    // Whatever was called before the first return among the unplaced may go next.
    let deadline = Math.min(...open.map((i) => operations[i].returnedAt));
    for (; next < operations.length && operations[next].calledAt < deadline; next++) {
      open.push(next);
      deadline = Math.min(deadline, operations[next].returnedAt);
    }
    if (deadline === Infinity) return undefined;
    const placed = next - open.length;
    if (placed >= mostPlaced) [furthest, mostPlaced] = [{ state, next, open }, placed];

    // The last pushed is tried first: the operation that must be placed soonest.
    const read = open.find((i) => operations[i].isRead && !isOptional(i) && operations[i].step(state) !== undefined);
    const choices = read === undefined ? open : [read];
    for (const i of choices.toSorted((a, b) => operations[b].returnedAt - operations[a].returnedAt || b - a)) {
      const after = operations[i].step(state);
      if (after === undefined) continue;
      const rest = open.filter((other) => other !== i);
      const id = `${next} ${rest.filter((other) => !isOptional(other))} ${after}`;
      const unused = rest.filter(isOptional);
      const ways = visited.get(id) ?? [];
      // A way that left more of them unused can do all that this one can.
      if (ways.some((way) => unused.every((other) => way.includes(other)))) continue;
      visited.set(id, [...ways, unused]);
      if (++steps > MAX_STEPS) return "the search for an order gave up";
      stack.push({ state: after, next, open: rest });
    }
  }

  const describe = ({ calledAt, returnedAt, label }: Operation) => `  [${calledAt}, ${returnedAt}] ${label}`;
  const first = Math.max(0, Math.min(...furthest.open.filter((i) => operations[i].returnedAt < Infinity)) - 8);
  return [
    `no order fits. In state "${furthest.state}" none of these can go next:`,
    ...furthest.open.map((i) => describe(operations[i])),
    "They came among:",
    ...operations.slice(first, furthest.next + 2).map(describe),
  ].join("\n");
}
