/**
 * The journal's format: numbered groups of entries, in two files that take turns. A group is written only once
 * the one before it is durable with all its blocks. So a header proves every earlier group, which tells a torn
 * tail from damage.
 */
import { checksum } from "../core/checksum.ts";
import { Fault, must } from "../core/errors.ts";
import { decode, Reader, struct, u32, u53, type Value, Writer } from "../core/layout.ts";
import { Entry, type JournalStart } from "./records.ts";

export const SECTOR_BYTES = 512;
const MAGIC = 0x4a4e_5443;

/** A u32 checksum of these fields follows them, then the entries, then padding. */
const Header = struct({
  magic: u32,
  sequence: u53,
  entriesBytes: u32,
  /** From this header to the next. */
  spanBytes: u32,
  entriesSum: u32,
});
const FIELDS_BYTES = 24;
export const HEADER_BYTES = FIELDS_BYTES + 4;

/**
 * Frames the entries that `out` holds after room for a header. The salt is the disk's secret,
 * so that no user's data can pass for a header.
 */
export function frameGroup(out: Writer, sequence: number, salt: number, alignBytes: number): Buffer {
  const end = out.at;
  const spanBytes = alignBytes * Math.ceil(end / alignBytes);
  out.claim(spanBytes - end);
  const group = out.buffer.fill(0, end, spanBytes).subarray(0, spanBytes);
  const entriesSum = checksum(group.subarray(HEADER_BYTES, end), salt);
  const header = new Writer(group);
  Header.write(header, { magic: MAGIC, sequence, entriesBytes: end - HEADER_BYTES, spanBytes, entriesSum });
  u32.write(header, checksum(group.subarray(0, FIELDS_BYTES), salt));
  return group;
}

export interface JournalContents {
  /** The entries of groups that are known to have been durable. */
  readonly proven: Entry[];
  /** Those of the last group, if nothing proves it. Their blocks may not have reached the disk. */
  readonly unproven: Entry[];
  /** Where the last whole group lies. */
  readonly last: { file: number; position: number; bytes: Buffer } | undefined;
  /** A group was begun and is not whole. */
  readonly torn: boolean;
  /** Above that of any group that may lie in the files. */
  readonly nextSequence: number;
}

/** Fails with `Corrupt` if a group that was durable is not whole. */
export function parseJournal(files: readonly Buffer[], start: JournalStart, salt: number): JournalContents {
  const groups: Entry[][] = [];
  let sequence = start.sequence;
  let last: JournalContents["last"];
  for (const number of [start.file, 1 - start.file]) {
    const file = must(files[number]);
    for (let at = 0; ; sequence++) {
      const header = headerAt(file, at, salt);
      if (header?.sequence !== sequence) break;
      const entries = file.subarray(at + HEADER_BYTES, at + HEADER_BYTES + header.entriesBytes);
      if (entries.length < header.entriesBytes || checksum(entries, salt) !== header.entriesSum) break;
      groups.push(parseEntries(entries));
      last = { file: number, position: at, bytes: file.subarray(at, at + header.spanBytes) };
      at += header.spanBytes;
    }
  }

  let torn = false;
  for (const file of files) {
    for (let at = 0; at < file.length; at += SECTOR_BYTES) {
      const found = headerAt(file, at, salt)?.sequence ?? -1;
      if (found > sequence) throw new Fault("Corrupt", "its journal has lost records that were durable");
      torn ||= found === sequence;
    }
  }
  const unproven = torn ? [] : (groups.pop() ?? []);
  return { proven: groups.flat(), unproven, last, torn, nextSequence: sequence + 1 };
}

function headerAt(file: Buffer, at: number, salt: number): Value<typeof Header> | undefined {
  if (at + HEADER_BYTES > file.length || file.readUInt32LE(at) !== MAGIC) return undefined;
  if (checksum(file.subarray(at, at + FIELDS_BYTES), salt) !== file.readUInt32LE(at + FIELDS_BYTES)) return undefined;
  return decode(Header, file, at, at + FIELDS_BYTES);
}

function parseEntries(bytes: Buffer): Entry[] {
  const entries: Entry[] = [];
  for (const from = new Reader(bytes); from.at < from.end;) entries.push(Entry.read(from));
  return entries;
}
