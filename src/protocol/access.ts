/** The rules of permission bits, for the requests whose reach no kernel sees. */
import { constants } from "node:fs";
import type { Inode } from "./meta.ts";
import type { Caller } from "./trees.ts";

const { R_OK, W_OK, X_OK } = constants;
const STICKY = 0o1000;

export const isRoot = ({ uid }: Caller): boolean => uid === 0;
export const owns = (caller: Caller, { uid }: Inode): boolean => isRoot(caller) || caller.uid === uid;

export const maySearch = (caller: Caller, directory: Inode): boolean => grants(caller, directory, X_OK);
export const mayList = (caller: Caller, directory: Inode): boolean => grants(caller, directory, R_OK | X_OK);
export const mayAddTo = (caller: Caller, directory: Inode): boolean => grants(caller, directory, W_OK | X_OK);

export function mayRemove(caller: Caller, directory: Inode, entry: Inode): boolean {
  if (!mayAddTo(caller, directory)) return false;
  return (directory.mode & STICKY) === 0 || owns(caller, directory) || owns(caller, entry);
}

function grants(caller: Caller, { mode, uid, gid }: Inode, wanted: number): boolean {
  const granted = caller.uid === uid ? mode >> 6 : caller.groups.includes(gid) ? mode >> 3 : mode;
  return isRoot(caller) || (granted & wanted) === wanted;
}
