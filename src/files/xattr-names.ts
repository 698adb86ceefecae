import type { ByteString } from "../core/bytes.ts";
import { Fault } from "../core/errors.ts";

/** POSIX ACLs are not among them: nothing would enforce one. */
const NAMESPACES = ["user.", "trusted.", "security."];

/** Refuses a name as ext4 does. */
export function checkXattrName(name: ByteString): ByteString {
  const namespace = NAMESPACES.find((each) => name.startsWith(each));
  if (namespace === undefined) {
    throw new Fault("Unsupported", `an attribute's name starts with one of: ${NAMESPACES.join(" ")}`);
  }
  if (name === namespace) throw new Fault("Invalid", `an attribute needs a name after "${namespace}"`);
  return name;
}
