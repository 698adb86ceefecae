/** Extended attributes. The service stores any name: which ones a program may use is the mount's business. */
import { KiB, MiB } from "../core/bytes.ts";
import { byteString, bytes, list, oneOf, optional, struct, u53 } from "../core/layout.ts";
import { Inode, metaMethod, RequestId } from "./meta.ts";

export const MAX_XATTR_NAME_LENGTH = 255;
export const MAX_XATTR_VALUE_LENGTH = 64 * KiB;
/** For all the names of one inode, each with a zero byte: the longest list that Linux passes on. */
export const MAX_XATTR_LIST_LENGTH = 64 * KiB;
/** For all the names and values of one inode. */
export const MAX_XATTR_BYTES = MiB;

export const XATTR_MODES = ["any", "create", "replace"] as const;
export type XattrMode = (typeof XATTR_MODES)[number];

/** A missing one is `NoAttribute`. */
export const getXattr = metaMethod(0x420, "getXattr", struct({ inode: u53, name: byteString }), bytes);

export const listXattrs = metaMethod(0x421, "listXattrs", struct({ inode: u53 }), list(byteString));

/** Without a value, removes it. Past the inode's limits it fails with `NoSpace`. */
export const setXattr = metaMethod(
  0x422,
  "setXattr",
  struct({ id: RequestId, inode: u53, name: byteString, value: optional(bytes), mode: oneOf(XATTR_MODES) }),
  Inode,
);
