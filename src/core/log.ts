type Emit = (fields: Record<string, unknown>, message: string) => void;

/** The part of pino's logger that services use. */
export interface Log {
  info: Emit;
  warn: Emit;
  error: Emit;
}

const ignore: Emit = () => {};
export const SILENT: Log = { info: ignore, warn: ignore, error: ignore };
