import type { ByteString } from "../core/bytes.ts";
import { NOTIFY, NOTIFY_INVAL_ENTRY_OUT, NOTIFY_INVAL_INODE_OUT, OUT_HEADER, setInt64 } from "./abi.ts";

/** As an `offset`: only the attributes. */
export const NO_PAGES = -1;

/** Expires a node's attributes, and drops its pages from `offset` on. A `length` of zero has no end. */
export function invalidation(node: number, offset: number, length = 0): DataView {
  const message = notice(NOTIFY.INVAL_INODE, NOTIFY_INVAL_INODE_OUT.SIZE);
  setInt64(message, OUT_HEADER.SIZE + NOTIFY_INVAL_INODE_OUT.ino, node);
  setInt64(message, OUT_HEADER.SIZE + NOTIFY_INVAL_INODE_OUT.off, offset);
  setInt64(message, OUT_HEADER.SIZE + NOTIFY_INVAL_INODE_OUT.len, length);
  return message;
}

/** Drops a name, and those below it. */
export function nameInvalidation(parent: number, name: ByteString): DataView {
  const message = notice(NOTIFY.INVAL_ENTRY, NOTIFY_INVAL_ENTRY_OUT.SIZE + name.length + 1);
  setInt64(message, OUT_HEADER.SIZE + NOTIFY_INVAL_ENTRY_OUT.parent, parent);
  message.setUint32(OUT_HEADER.SIZE + NOTIFY_INVAL_ENTRY_OUT.namelen, name.length, true);
  Buffer.from(message.buffer).write(name, OUT_HEADER.SIZE + NOTIFY_INVAL_ENTRY_OUT.SIZE, "latin1");
  return message;
}

export function notice(code: number, bodyLength: number): DataView {
  const message = new DataView(new ArrayBuffer(OUT_HEADER.SIZE + bodyLength));
  message.setUint32(OUT_HEADER.len, message.byteLength, true);
  message.setInt32(OUT_HEADER.error, code, true);
  return message;
}
