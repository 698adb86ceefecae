/** Tells whose directory a disk is before anything is written to it, and formats an empty one. */
import { type ByteString, KiB } from "../core/bytes.ts";
import { checksum } from "../core/checksum.ts";
import { Fault } from "../core/errors.ts";
import { byteString, bytes, decode, encode, Reader, struct, text, u32, type Value } from "../core/layout.ts";
import type { IndexStore } from "../kv/index-store.ts";
import type { Disk, DiskFile } from "../sys/disk.ts";
import type { Host } from "../sys/host.ts";
import type { DiskOwner } from "./contract.ts";
import { SECTOR_BYTES } from "./groups.ts";
import { damagedDisk } from "./health.ts";
import { CHECKPOINT_KEY, Checkpoint, decodeValue, encodeValue } from "./records.ts";

export const FORMAT_VERSION = 1;
export const FORMAT_FILE = "format";
export const JOURNAL_FILES = ["journal-0", "journal-1"];
export const BALLAST_FILE = "ballast";

/** All that an interrupted formatting can leave. */
const FORMATTING_NAMES = new Set([FORMAT_FILE, ...JOURNAL_FILES, "index"]);
const IGNORED_NAMES = new Set(["lost+found"]);
const MAGIC = Buffer.from("catena disk\n");
const INCARNATION_BYTES = 16;
const READ_BYTES = 4 * KiB;

/** Follows the magic. Every format version starts with its number. */
const Envelope = struct({ version: u32, sum: u32, label: bytes });
const Label = struct({ cluster: text, node: text, disk: u32, incarnation: byteString, salt: u32 });
type Label = Value<typeof Label>;

export interface ClaimedDisk {
  readonly salt: number;
  readonly checkpoint: Checkpoint;
  readonly names: readonly string[];
}

export function readFile(file: DiskFile, length: number): Promise<Buffer> {
  const into = Buffer.allocUnsafe(length);
  if (length === 0) return Promise.resolve(into);
  return new Promise((resolve, reject) => file.read(into, 0, (fault) => (fault ? reject(fault) : resolve(into))));
}

export async function claimDisk(
  host: Host,
  disk: Disk,
  store: IndexStore,
  owner: DiskOwner,
  journalBytes: number,
): Promise<ClaimedDisk> {
  const names = (await disk.list()).filter((name) => !IGNORED_NAMES.has(name));
  if (names.length > 0 && !names.includes(FORMAT_FILE)) throw foreign(disk);
  const file = await disk.open(FORMAT_FILE);
  const content = await readFile(file, READ_BYTES);
  const blank = content.every((byte) => byte === 0);
  if (blank && names.some((name) => !FORMATTING_NAMES.has(name))) {
    throw names.includes(BALLAST_FILE) ? damagedDisk(disk.path, "its format file is blank") : foreign(disk);
  }
  const label = blank ? await format(host, disk, file, store, owner, journalBytes) : parseLabel(disk, content);
  if (label.cluster !== owner.cluster) {
    const fix = "use another directory, or empty this one if that cluster is gone";
    throw new Fault("WrongFormat", `${disk.path} belongs to cluster ${label.cluster}, not ${owner.cluster}: ${fix}`);
  }
  if (label.node !== owner.node || label.disk !== owner.disk) {
    const cause = `is disk ${label.disk} of node ${label.node}, not disk ${owner.disk} of node ${owner.node}`;
    throw new Fault("WrongFormat", `${disk.path} ${cause}: give each node its own disks, in their original order`);
  }
  // Also when it was only read: the process that wrote it may have died before its flush.
  await file.flush();

  const stored = store.get(CHECKPOINT_KEY);
  const checkpoint = stored && decodeValue(CHECKPOINT_KEY, Checkpoint, stored);
  if (checkpoint?.incarnation !== label.incarnation)
    throw damagedDisk(disk.path, "its index is missing or not its own");
  return { salt: label.salt, checkpoint, names };
}

/** Changes nothing. Undefined for a disk that is not formatted. */
export async function readOwner(disk: Disk): Promise<DiskOwner | undefined> {
  if (!(await disk.list()).includes(FORMAT_FILE)) return undefined;
  const file = await disk.open(FORMAT_FILE);
  const content = await readFile(file, READ_BYTES).finally(() => file.close());
  if (content.every((byte) => byte === 0)) return undefined;
  const { cluster, node, disk: place } = parseLabel(disk, content);
  return { cluster, node, disk: place };
}

function foreign(disk: Disk): Fault {
  return new Fault("WrongFormat", `${disk.path} is not empty and is not a Catena disk: use an empty directory`);
}

function parseLabel(disk: Disk, content: Buffer): Label {
  if (!content.subarray(0, MAGIC.length).equals(MAGIC)) throw foreign(disk);
  const version = content.readUInt32LE(MAGIC.length);
  if (version > FORMAT_VERSION) {
    const cause = `has disk format ${version}, and this Catena reads up to ${FORMAT_VERSION}`;
    throw new Fault("WrongFormat", `${disk.path} ${cause}: upgrade Catena`);
  }
  const { sum, label } = Envelope.read(new Reader(content, MAGIC.length));
  if (checksum(label, version) !== sum) throw damagedDisk(disk.path, "its format file does not match its checksum");
  return decode(Label, label);
}

/** The label comes last and fits one sector, so a disk is either formatted or may be formatted again. */
async function format(
  host: Host,
  disk: Disk,
  file: DiskFile,
  store: IndexStore,
  owner: DiskOwner,
  journalBytes: number,
): Promise<Label> {
  const incarnation: ByteString = host.random.bytes(INCARNATION_BYTES);
  const label = { ...owner, incarnation, salt: Buffer.from(host.random.bytes(4), "latin1").readUInt32LE() };
  const encoded = encode(Label, label);
  const envelope = { version: FORMAT_VERSION, sum: checksum(encoded, FORMAT_VERSION), label: encoded };
  const content = Buffer.concat([MAGIC, encode(Envelope, envelope)]);
  if (content.length > SECTOR_BYTES) {
    throw new Fault(
      "Invalid",
      "the names of the cluster and the node are too long: keep them under 400 bytes together",
    );
  }

  await Promise.all(
    JOURNAL_FILES.map(async (name) => {
      const journal = await disk.open(name, "journal");
      await journal.allocate(0, journalBytes);
      await journal.flush();
    }),
  );
  const checkpoint = { incarnation, restarts: 0, journal: { file: 0, sequence: 0 }, closed: true };
  await store.write([{ key: CHECKPOINT_KEY, value: encodeValue(CHECKPOINT_KEY, Checkpoint, checkpoint) }]);
  await file.write([content], 0);
  host.metrics.count("engine_formatted");
  return label;
}
