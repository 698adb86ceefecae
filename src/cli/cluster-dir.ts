/** The directory of a cluster that runs on this machine. */
import { randomBytes } from "node:crypto";
import { existsSync, statSync } from "node:fs";
import { basename, dirname, isAbsolute, join } from "node:path";
import { toByteString } from "../core/bytes.ts";
import { Fault } from "../core/errors.ts";
import {
  CLUSTER_FILE_NAME,
  type ClusterFile,
  defaultClusterDir,
  formatClusterFile,
  readClusterFile,
} from "../files/cluster-file.ts";
import { DRAFT_SUFFIX, makeDirectory, writeDurably } from "./durable.ts";
import { kvDir } from "./job.ts";
import { lockHolder, poll, tryLock } from "./lock.ts";
import { canonical, contents, isWithin, PLAN_NAME } from "./places.ts";
import { addressOf, formatPlan, type Plan, readPlan, type ServicePlan, withRole } from "./plan.ts";
import { LOGS_NAME } from "./spawn.ts";
import { createStore, holdsAnything, isLost, STORE_ROLES, type StoreRole } from "./stores.ts";
import { quoted, warn } from "./terminal.ts";

const COMMAND_LOCK_NAME = "command.lock";
const RUN_NAME = "run";
const SECRET_BYTES = 32;
const TURN_TIMEOUT_MS = 120_000;

export interface DirFlags {
  readonly dir?: string;
  readonly cluster?: string;
}

export class ClusterDir {
  readonly path: string;

  constructor(path: string) {
    this.path = canonical(path);
  }

  static find({ dir, cluster }: DirFlags): ClusterDir {
    const named = cluster ?? (dir === undefined ? process.env.CATENA_CLUSTER : undefined);
    const found = new ClusterDir(named ? folderOf(named) : (dir ?? defaultClusterDir()));
    if (dir !== undefined && canonical(dir) !== found.path) {
      throw new Fault("Invalid", "--dir and --cluster name different clusters; give one of them");
    }
    return found;
  }

  get clusterFile(): string {
    return join(this.path, CLUSTER_FILE_NAME);
  }

  get planFile(): string {
    return join(this.path, PLAN_NAME);
  }

  get logs(): string {
    return join(this.path, LOGS_NAME);
  }

  /** Whether a command given no flags finds this cluster. */
  get isDefault(): boolean {
    return [this.path, this.clusterFile].includes(canonical(process.env.CATENA_CLUSTER || defaultClusterDir()));
  }

  /** Such as `catena down --dir /srv/catena`, in quotes. */
  command(verb: string): string {
    return `"catena ${verb}${this.isDefault ? "" : ` --dir ${quoted(this.path)}`}"`;
  }

  lockOf({ id }: ServicePlan): string {
    return join(this.path, RUN_NAME, `${id}.lock`);
  }

  logOf({ id }: ServicePlan): string {
    return join(this.logs, `${id}.log`);
  }

  /** Undefined unless it is running. */
  pidOf(service: ServicePlan): number | undefined {
    return lockHolder(this.lockOf(service));
  }

  plan(): Plan | undefined {
    return readPlan(this.planFile);
  }

  /** Refuses a folder that holds anything but `expected` paths, a cluster, or the start of one. */
  checkUsable(expected: readonly string[]): void {
    const hasStranger = this.#hasStranger(expected);
    const hasData = STORE_ROLES.some((role) => holdsAnything(kvDir(this.path, role)));
    // Asked last: another `up` writes the plan before any of the above.
    if ((!hasStranger && !hasData) || existsSync(this.planFile)) return;
    const fix =
      hasData || this.#wasCluster
        ? `restore its ${PLAN_NAME}, run ${this.command("rebuild")}, or give --dir another folder`
        : "give --dir a new or empty folder";
    throw new Fault("Invalid", `${this.path} is not a cluster, and is not empty; ${fix}`);
  }

  /** For a folder with no plan: refuses one that was never a cluster, and holds anything but `disks`. */
  checkRebuildable(disks: readonly string[]): void {
    if (this.#wasCluster || !this.#hasStranger(disks)) return;
    throw new Fault("Invalid", `${this.path} is not a cluster, and is not empty; give --dir a new or empty folder`);
  }

  lostStores(): StoreRole[] {
    return STORE_ROLES.filter((role) => isLost(kvDir(this.path, role)));
  }

  /** Starting afresh would show an empty file system, and reuse the ids of files that the disks still hold. */
  checkStores(): void {
    for (const role of this.lostStores()) {
      const fix = `run ${this.command("rebuild")} to restore it from the storage disks`;
      throw new Fault("NotFound", `the store in ${kvDir(this.path, role)} is missing or incomplete; ${fix}`);
    }
  }

  /** Runs `action` while no other `up` or `down` does. */
  async exclusively<T>(action: () => Promise<T>): Promise<T> {
    makeDirectory(this.path);
    const lock = await poll(TURN_TIMEOUT_MS, () => tryLock(join(this.path, COMMAND_LOCK_NAME)));
    if (lock === undefined) {
      throw new Fault("InUse", `another "catena up", "down" or "rebuild" is at work in ${this.path}; let it end first`);
    }
    try {
      return await action();
    } finally {
      lock.release();
    }
  }

  /** The cluster exists from the moment that its plan does. */
  create(plan: Plan): void {
    for (const role of STORE_ROLES) createStore(kvDir(this.path, role));
    // A disk that cannot be made must be refused before the plan names it.
    for (const { path } of plan.services.flatMap(({ disks }) => disks)) if (isAbsolute(path)) makeDirectory(path);
    this.writePlan(plan);
    this.writeClusterFile(plan);
  }

  writePlan(plan: Plan): void {
    writeDurably(this.planFile, formatPlan(plan));
  }

  /** Readies the directory for services, and returns its cluster file. */
  async open(plan: Plan): Promise<ClusterFile> {
    if (!existsSync(this.clusterFile)) {
      if (plan.services.some((service) => this.pidOf(service) !== undefined)) {
        const fix = `restore it, or run ${this.command("down")} and then ${this.command("up")} for a new secret`;
        throw new Fault("NotFound", `${this.clusterFile} is missing; ${fix}`);
      }
      this.writeClusterFile(plan);
      warn(`${this.clusterFile} was missing; it now holds a new secret, so copy it to any other machines again`);
    }
    const cluster = await readClusterFile(this.clusterFile);
    if (cluster.id !== plan.id) {
      throw new Fault("Invalid", `${this.clusterFile} is another cluster's; move it away, and "catena up" writes one`);
    }
    for (const name of [RUN_NAME, LOGS_NAME]) makeDirectory(join(this.path, name));
    return cluster;
  }

  /** With a new secret. */
  writeClusterFile(plan: Plan): void {
    const managers = withRole(plan, "manager").map((manager) => addressOf(plan, manager));
    const secret = toByteString(randomBytes(SECRET_BYTES));
    writeDurably(this.clusterFile, formatClusterFile({ id: plan.id, secret, managers }));
  }

  get #wasCluster(): boolean {
    return existsSync(this.clusterFile) || [RUN_NAME, LOGS_NAME].every((name) => existsSync(join(this.path, name)));
  }

  #hasStranger(expected: readonly string[]): boolean {
    const ours: string[] = [COMMAND_LOCK_NAME, PLAN_NAME + DRAFT_SUFFIX, ...STORE_ROLES];
    const isExpected = (name: string) => expected.some((path) => isWithin(canonical(path), join(this.path, name)));
    return contents(this.path).some((name) => !ours.includes(name) && !isExpected(name));
  }
}

function folderOf(cluster: string): string {
  if (statSync(cluster, { throwIfNoEntry: false })?.isDirectory()) return cluster;
  if (basename(cluster) === CLUSTER_FILE_NAME) return dirname(cluster);
  throw new Fault("Invalid", `${cluster} is not the ${CLUSTER_FILE_NAME} in a cluster's directory; give --dir instead`);
}
