/** Finding, reading and writing cluster.toml: all that a client needs to reach a cluster. */
import { readFile, stat } from "node:fs/promises";
import { homedir } from "node:os";
import { isAbsolute, join } from "node:path";
import { parse, stringify, TomlError } from "smol-toml";
import * as z from "zod/mini";
import { type ByteString, fromByteString, KiB, toByteString } from "../core/bytes.ts";
import { Fault, must } from "../core/errors.ts";
import type { Address } from "../sys/network.ts";

export const CLUSTER_FILE_NAME = "cluster.toml";

const FORMAT = 1;
const MAX_FILE_SIZE = 64 * KiB;
const MAX_PORT = 65535;
const SECRET = /^([0-9a-f]{2}){16,}$/i;
const ADDRESS = /^(?:\[[0-9a-f:.]+(?:%[\w.-]+)?\]|[\w.-]+):([1-9]\d*)$/i;
const COPY_AGAIN = "copy the file again from the cluster's directory";

export interface ClusterConfig {
  readonly id: string;
  /** The bytes themselves. The file holds them in hex. */
  readonly secret: ByteString;
  readonly managers: readonly Address[];
}

export interface ClusterFile extends ClusterConfig {
  /** Where it was read from. */
  readonly path: string;
}

const Keys = z.object({
  format: z.literal(FORMAT),
  id: z.string().check(z.trim(), z.minLength(1)),
  secret: z.string().check(z.trim(), z.regex(SECRET)),
  managers: z.array(z.string().check(z.trim(), z.refine(isAddress))).check(z.minLength(1)),
});
type Key = keyof z.infer<typeof Keys>;

const WANTED: Record<Key, string> = {
  format: `the number ${FORMAT}`,
  id: "the cluster's name, in quotes",
  secret: "an even number of hex digits, at least 32, in quotes",
  managers: 'a list of addresses, such as ["10.0.0.1:7400"]',
};

function isAddress(text: string): boolean {
  return Number(ADDRESS.exec(text)?.[1]) <= MAX_PORT;
}

/** The directory of the cluster that a bare `catena up` makes. */
export function defaultClusterDir(): string {
  // The XDG specification has an empty or relative value ignored.
  const data = process.env.XDG_DATA_HOME ?? "";
  return join(isAbsolute(data) ? data : join(homedir(), ".local", "share"), "catena");
}

/** Reads `explicit`, else $CATENA_CLUSTER, else the default cluster's file. A folder stands for the file in it. */
export async function readClusterFile(explicit?: string): Promise<ClusterFile> {
  if (explicit === "") throw new Fault("Invalid", `the cluster's path is empty; give that of a ${CLUSTER_FILE_NAME}`);
  let path = explicit ?? (process.env.CATENA_CLUSTER || join(defaultClusterDir(), CLUSTER_FILE_NAME));
  let bytes: Buffer;
  try {
    const found = await stat(path);
    if (found.isDirectory()) path = join(path, CLUSTER_FILE_NAME);
    else if (found.size > MAX_FILE_SIZE || found.isCharacterDevice() || found.isBlockDevice()) {
      throw new Fault("Invalid", `${path} is not a cluster file; give the path of a ${CLUSTER_FILE_NAME}`);
    }
    bytes = await readFile(path);
  } catch (error) {
    throw error instanceof Fault ? error : unreadable(path, error as NodeJS.ErrnoException);
  }
  // TextDecoder drops a byte order mark.
  return { path, ...parseClusterFile(new TextDecoder().decode(bytes), path) };
}

function unreadable(path: string, error: NodeJS.ErrnoException): Fault {
  if (error.code === "ENOENT" || error.code === "ENOTDIR") {
    const fix = `run "catena up" to make one, or name its ${CLUSTER_FILE_NAME} with --cluster or CATENA_CLUSTER`;
    return new Fault("NotFound", `no cluster: ${path} does not exist; ${fix}`);
  }
  if (error.code === "EACCES") {
    return new Fault("AccessDenied", `this user may not read ${path}; run as its owner, or ask for a copy`);
  }
  return new Fault("Invalid", `cannot read ${path}: ${error.message}`);
}

/** `path` is for messages, which never quote the text: it holds the secret. */
export function parseClusterFile(text: string, path: string): ClusterConfig {
  const table = parseToml(text, path);
  if (typeof table.format === "number" && table.format > FORMAT) {
    throw new Fault("WrongFormat", `${path} has format ${table.format}, from a newer Catena; upgrade this one`);
  }
  const checked = Keys.safeParse(table);
  if (!checked.success) {
    const key = must(checked.error.issues[0]).path[0] as Key;
    const problem = key in table ? "must be" : "is missing and must be";
    throw new Fault("Invalid", `${path}: "${key}" ${problem} ${WANTED[key]}; correct it, or ${COPY_AGAIN}`);
  }
  const { id, secret, managers } = checked.data;
  return { id, secret: toByteString(Buffer.from(secret, "hex")), managers };
}

function parseToml(text: string, path: string): Record<string, unknown> {
  try {
    return parse(text);
  } catch (error) {
    if (!(error instanceof TomlError)) throw error;
    const reason = must(error.message.split("\n")[0]).replace("Invalid TOML document: ", "");
    throw new Fault("Invalid", `${path}:${error.line}: not TOML in UTF-8 (${reason}); correct it, or ${COPY_AGAIN}`);
  }
}

/** The text of a cluster.toml. Write it with mode 0600. */
export function formatClusterFile({ id, secret, managers }: ClusterConfig): string {
  const keys = stringify({ format: FORMAT, id, secret: fromByteString(secret).toString("hex"), managers });
  return `# Whoever can read this file can read and change everything in the cluster.\n${keys.trimEnd()}\n`;
}
