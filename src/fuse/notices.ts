import { NOTIFY, NOTIFY_INVAL_INODE_OUT, OUT_HEADER, setInt64 } from "./abi.ts";

/** As an `offset`: only the attributes. */
export const NO_PAGES = -1;

/** Expires a node's attributes, and drops its pages from `offset` on. A `length` of zero has no end. */
export function invalidation(node: number, offset: number, length = 0): DataView {
  const message = new DataView(new ArrayBuffer(OUT_HEADER.SIZE + NOTIFY_INVAL_INODE_OUT.SIZE));
  message.setUint32(OUT_HEADER.len, message.byteLength, true);
  message.setInt32(OUT_HEADER.error, NOTIFY.INVAL_INODE, true);
  setInt64(message, OUT_HEADER.SIZE + NOTIFY_INVAL_INODE_OUT.ino, node);
  setInt64(message, OUT_HEADER.SIZE + NOTIFY_INVAL_INODE_OUT.off, offset);
  setInt64(message, OUT_HEADER.SIZE + NOTIFY_INVAL_INODE_OUT.len, length);
  return message;
}
