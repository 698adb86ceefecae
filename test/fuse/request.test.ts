import * as fc from "fast-check";
import { expect, test } from "vitest";
import { BATCH_FORGET_IN, FATTR, IN_HEADER, OPCODE, SETATTR_IN, WRITE_IN } from "../../src/fuse/abi.ts";
import { Inbox } from "../../src/fuse/request.ts";

function message(opcode, body) {
  const bytes = Buffer.concat([Buffer.alloc(IN_HEADER.SIZE), body]);
  bytes.writeUInt32LE(bytes.length, IN_HEADER.len);
  bytes.writeUInt32LE(opcode, IN_HEADER.opcode);
  bytes.writeBigUInt64LE(2n ** 40n, IN_HEADER.unique);
  return bytes;
}

/** Decodes `bytes` in a buffer that still holds `leftover` from an earlier, longer message. */
function decode(bytes, leftover = 0) {
  return new Inbox(Buffer.concat([bytes, Buffer.alloc(256, leftover)])).decode(bytes.length);
}

test("any body decodes without an exception, and never depends on bytes past its end", async () => {
  const opcode = fc.oneof(fc.constantFrom(...Object.values(OPCODE)), fc.nat(60));
  const mostlyZeros = fc.array(fc.oneof({ arbitrary: fc.constant(0), weight: 4 }, fc.nat(255)), { size: "medium" });
  const seen = new Set();
  await fc.assert(
    fc.property(opcode, fc.oneof(mostlyZeros, fc.uint8Array({ size: "medium" })), (code, body) => {
      const bytes = message(code, Buffer.from(body));
      const request = decode(bytes, 0);
      expect(request.header.unique).toBe(2 ** 40);
      expect(decode(bytes, 0xff)).toEqual(request);
      seen.add(request.op);
    }),
    { seed: 1, numRuns: 10_000 },
  );
  expect([...seen]).toEqual(expect.arrayContaining(["write", "setattr", "rename", "unsupported", "malformed"]));
});

test("a message that is cut short is malformed, or has no header to answer", () => {
  const bytes = message(OPCODE.SYMLINK, Buffer.from("name\0target\0"));
  for (let length = 0; length < bytes.length; length++) {
    expect(decode(bytes.subarray(0, length))?.op).toBe(length < IN_HEADER.SIZE ? undefined : "malformed");
  }
});

test("a count that exceeds the message is malformed", () => {
  for (const [opcode, layout, field] of [
    [OPCODE.WRITE, WRITE_IN, "size"],
    [OPCODE.BATCH_FORGET, BATCH_FORGET_IN, "count"],
  ]) {
    const body = Buffer.alloc(layout.SIZE + 16);
    body.writeUInt32LE(0xffffffff, layout[field]);
    expect(decode(message(opcode, body)).op).toBe("malformed");
  }
});

test("names are bytes", () => {
  const request = decode(message(OPCODE.SYMLINK, Buffer.from("\xff\xfe\0\xc3(\0", "latin1")));
  expect(request).toMatchObject({ op: "symlink", name: "\xff\xfe", target: "\xc3(" });
});

test("SETATTR gives only the fields that are marked, and times before 1970", () => {
  const body = Buffer.alloc(SETATTR_IN.SIZE, 0x11);
  body.writeUInt32LE(FATTR.MTIME | FATTR.ATIME | FATTR.ATIME_NOW, SETATTR_IN.valid);
  body.writeBigInt64LE(-5n, SETATTR_IN.mtime);
  body.writeUInt32LE(7, SETATTR_IN.mtimensec);
  const { header, ...changes } = decode(message(OPCODE.SETATTR, body));
  expect(changes).toEqual({ op: "setattr", atime: "now", mtime: { seconds: -5, nanos: 7 }, dropPrivileges: false });
});
