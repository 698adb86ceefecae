/** The process that `dropper.ts` starts. */
import { readSync, write, writeSync } from "node:fs";
import { constants } from "node:os";
import { type ByteString, fromByteString, MiB } from "../core/bytes.ts";
import { IN_HEADER, OUT_HEADER } from "./abi.ts";

export interface Drop {
  readonly id: number;
  readonly notice: ByteString;
}

const DEVICE = 3;
/** More than the largest request. */
const INBOX_LENGTH = 2 * MiB;
const REFUSAL_PAUSE_MS = 1;

let underWay = 0;

process.on("message", ({ id, notice }: Drop) => {
  underWay++;
  // It fails only where the kernel has let go of the node, or of the mount.
  write(DEVICE, fromByteString(notice), () => {
    underWay--;
    process.send?.(id, () => {});
  });
});

// The mount is gone, and a drop may be waiting for a request that it never read. The connection ends with our exit.
process.on("disconnect", () => {
  const inbox = Buffer.allocUnsafe(INBOX_LENGTH);
  const timer = setInterval(() => {
    if (underWay === 0) clearInterval(timer);
    else refuseRequest(inbox);
  }, REFUSAL_PAUSE_MS);
});

function refuseRequest(inbox: Buffer): void {
  try {
    readSync(DEVICE, inbox);
    const reply = Buffer.alloc(OUT_HEADER.SIZE);
    reply.writeUInt32LE(OUT_HEADER.SIZE, OUT_HEADER.len);
    reply.writeInt32LE(-constants.errno.ENOTCONN, OUT_HEADER.error);
    reply.writeBigUInt64LE(inbox.readBigUInt64LE(IN_HEADER.unique), OUT_HEADER.unique);
    writeSync(DEVICE, reply);
  } catch {
    // There was no request, or it takes no answer.
  }
}
