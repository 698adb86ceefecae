import type { ByteString } from "./bytes.ts";

/** The only source of chance above `sys`, so that the simulator can replace it. */
export interface Random {
  /** Fit for secrets and ids. */
  bytes(length: number): ByteString;
  /** An integer in [0, bound). */
  below(bound: number): number;
}
