import type { Timer } from "../../src/core/clock.ts";

/** Something that may hold an event back, or drop it. */
export interface EventOwner {
  readonly id: number;
  dispatch(event: Event): void;
}

export class Event implements Timer {
  time = 0;
  order = 0;
  action: (() => void) | undefined;
  readonly owner: EventOwner | undefined;

  constructor(action: () => void, owner: EventOwner | undefined) {
    this.action = action;
    this.owner = owner;
  }

  cancel(): void {
    this.action = undefined;
  }

  fire(): void {
    const { action } = this;
    action?.();
  }
}

const precedes = (a: Event, b: Event): boolean => a.time < b.time || (a.time === b.time && a.order < b.order);

/** A binary heap of events, by time and then by when they were added. */
export class Timeline {
  readonly #heap: Event[] = [];
  #added = 0;

  add(event: Event, time: number): void {
    event.time = time;
    event.order = this.#added++;
    const heap = this.#heap;
    let at = heap.length;
    while (at > 0 && precedes(event, heap[(at - 1) >> 1])) {
      heap[at] = heap[(at - 1) >> 1];
      at = (at - 1) >> 1;
    }
    heap[at] = event;
  }

  /** The earliest event that is not cancelled. */
  first(): Event | undefined {
    const heap = this.#heap;
    while (heap.length > 0 && heap[0].action === undefined) this.removeFirst();
    return heap[0];
  }

  removeFirst(): void {
    const heap = this.#heap;
    const last = heap.pop();
    if (last === undefined || heap.length === 0) return;
    let at = 0;
    for (let child = 1; child < heap.length; child = 2 * at + 1) {
      if (child + 1 < heap.length && precedes(heap[child + 1], heap[child])) child++;
      if (!precedes(heap[child], last)) break;
      heap[at] = heap[child];
      at = child;
    }
    heap[at] = last;
  }
}
