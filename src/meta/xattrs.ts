import type { ByteString } from "../core/bytes.ts";
import { Fault } from "../core/errors.ts";
import { byteString } from "../core/layout.ts";
import type { Inode, RequestOf } from "../protocol/meta.ts";
import type * as Xattrs from "../protocol/xattrs.ts";
import {
  MAX_XATTR_BYTES,
  MAX_XATTR_LIST_LENGTH,
  MAX_XATTR_NAME_LENGTH,
  MAX_XATTR_VALUE_LENGTH,
} from "../protocol/xattrs.ts";
import { type Namespace, quoted, withInode } from "./namespace.ts";
import { xattrKey } from "./records.ts";

export async function getXattr(space: Namespace, { inode, name }: RequestOf<typeof Xattrs.getXattr>): Promise<Buffer> {
  checkXattrName(name);
  const [, value] = await Promise.all([space.load(inode), space.kv.get(xattrKey(inode, name))]);
  if (value === undefined) throw noAttribute(name);
  return value;
}

export async function listXattrs(space: Namespace, { inode }: { readonly inode: number }): Promise<ByteString[]> {
  const [, names = ""] = await Promise.all([space.load(inode), space.read(byteString, xattrKey(inode, ""))]);
  return names.split("\0").slice(0, -1);
}

export async function setXattr(space: Namespace, request: RequestOf<typeof Xattrs.setXattr>): Promise<Inode> {
  const { inode, name, value, mode } = request;
  checkXattrName(name);
  if (value !== undefined && value.length > MAX_XATTR_VALUE_LENGTH) {
    throw new Fault("TooLarge", `an attribute's value is limited to ${MAX_XATTR_VALUE_LENGTH} bytes`);
  }
  const key = xattrKey(inode, name);
  const [record, old, names] = await Promise.all([space.load(inode), space.kv.get(key), listXattrs(space, request)]);
  if (old !== undefined && mode === "create") throw new Fault("Exists", `the attribute ${quoted(name)} already exists`);
  if (old === undefined && (mode === "replace" || value === undefined)) throw noAttribute(name);

  const sizeOf = (each: Buffer | undefined): number => (each === undefined ? 0 : name.length + each.length);
  const xattrBytes = record.inode.xattrBytes + sizeOf(value) - sizeOf(old);
  const kept = value === undefined ? names.filter((each) => each !== name) : old ? names : [...names, name];
  const list = kept.map((each) => `${each}\0`).join("");
  if (xattrBytes > MAX_XATTR_BYTES || list.length > MAX_XATTR_LIST_LENGTH) {
    const limits = `${MAX_XATTR_BYTES} bytes of attributes, and ${MAX_XATTR_LIST_LENGTH} bytes of their names`;
    throw new Fault("NoSpace", `an inode is limited to ${limits}`);
  }
  if (value === undefined) space.kv.clear(key);
  else space.kv.set(key, value);
  if (list === "") space.kv.clear(xattrKey(inode, ""));
  else if (kept !== names) space.write(byteString, xattrKey(inode, ""), list);
  return space.describe(space.save(withInode(record, { xattrBytes, ctime: space.now })).inode);
}

function checkXattrName(name: ByteString): void {
  if (name === "" || name.length > MAX_XATTR_NAME_LENGTH || name.includes("\0")) {
    throw new Fault("OutOfRange", `an attribute's name has 1 to ${MAX_XATTR_NAME_LENGTH} bytes, none of them zero`);
  }
}

const noAttribute = (name: ByteString): Fault => new Fault("NoAttribute", `there is no attribute ${quoted(name)}`);
