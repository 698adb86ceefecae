import { Counter, collectDefaultMetrics, Registry } from "prom-client";
import type { Metrics } from "../core/metrics.ts";

/** A process's own figures, and each event of `metrics` as the counter catena_EVENT_total. */
export class Exporter {
  readonly #metrics: Metrics;
  readonly #registry = new Registry();
  readonly #counters = new Map<string, Counter>();

  constructor(metrics: Metrics) {
    this.#metrics = metrics;
    // The loop's delay is sampled on a timer, by default often enough to keep an idle process busy.
    collectDefaultMetrics({ register: this.#registry, eventLoopMonitoringPrecision: 250 });
  }

  get contentType(): string {
    return this.#registry.contentType;
  }

  scrape(): Promise<string> {
    for (const [event, count] of this.#metrics.counts) {
      const counter = this.#counter(event);
      counter.reset();
      counter.inc(count);
    }
    return this.#registry.metrics();
  }

  #counter(event: string): Counter {
    let counter = this.#counters.get(event);
    if (counter === undefined) {
      const help = `Count of ${event.replaceAll("_", " ")}`;
      counter = new Counter({ name: `catena_${event}_total`, help, registers: [this.#registry] });
      this.#counters.set(event, counter);
    }
    return counter;
  }
}
