import { formatBytes, plural } from "../dashboard/report.ts";

const REDRAW_MS = 200;
const CLEAR_LINE = "\r\x1b[K";

export interface Progress {
  /** Clears the line, so that a message may take it. */
  hide(): void;
  /** Leaves the totals on the line. */
  end(): void;
}

/** Keeps one line up to date with `done`, if stderr is a terminal. */
export function showProgress(done: { readonly files: number; readonly bytes: number }): Progress {
  if (!process.stderr.isTTY) return { hide() {}, end() {} };
  const began = performance.now();
  const draw = (ending = "") => {
    const rate = formatBytes((1000 * done.bytes) / (performance.now() - began));
    process.stderr.write(`${CLEAR_LINE}${plural(done.files, "file")}, ${formatBytes(done.bytes)}, ${rate}/s${ending}`);
  };
  const timer = setInterval(draw, REDRAW_MS);
  return {
    hide: () => process.stderr.write(CLEAR_LINE),
    end() {
      clearInterval(timer);
      if (done.files > 0) draw("\n");
      else this.hide();
    },
  };
}
