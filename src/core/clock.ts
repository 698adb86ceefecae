export interface Timer {
  cancel(): void;
}

/** The only source of time above `sys`, so that the simulator can replace it. */
export interface Clock {
  /** Milliseconds on CLOCK_BOOTTIME: never steps back, and counts while the machine sleeps. */
  now(): number;
  /** Milliseconds since 1970. For timestamps only: no promise rests on it. */
  wall(): number;
  /** Keeps the process alive until it fires or is cancelled. */
  after(delayMs: number, action: () => void): Timer;
  /** Runs once the events at hand, and the promises they settle, are done. Batches are sent from here. */
  defer(action: () => void): void;
}

export function sleep(clock: Clock, delayMs: number): Promise<void> {
  return new Promise((resolve) => clock.after(delayMs, resolve));
}

/** Runs `action` again and again, `pauseMs` after each run ends. A rejection is a bug, and crashes. */
export function every(clock: Clock, pauseMs: number, action: () => void | Promise<void>): Timer {
  let cancelled = false;
  const run = async (): Promise<void> => {
    await action();
    if (!cancelled) timer = clock.after(pauseMs, run);
  };
  let timer = clock.after(pauseMs, run);
  return {
    cancel() {
      cancelled = true;
      timer.cancel();
    },
  };
}
