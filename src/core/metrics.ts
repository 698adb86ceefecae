/**
 * Counts events by snake_case name. A service exports the counts, and the simulator
 * reads them to see which rare paths a run reached. Names never hold user data.
 */
export class Metrics {
  readonly counts = new Map<string, number>();

  count(event: string, amount = 1): void {
    this.counts.set(event, (this.counts.get(event) ?? 0) + amount);
  }
}
