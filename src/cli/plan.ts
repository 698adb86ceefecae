/** plan.json: the processes of a cluster that `catena up` made, with their ports and disks. */
import { readFileSync } from "node:fs";
import * as z from "zod/mini";
import { Fault, must } from "../core/errors.ts";
import { isErrno } from "./terminal.ts";

export const PLAN_FORMAT = 1;

const count = z.int().check(z.positive());
const port = z.int().check(z.positive(), z.maximum(65535));

const DiskPlan = z.object({
  /** Relative to the cluster's directory if inside it, so that the directory can be moved. */
  path: z.string().check(z.minLength(1)),
  capacity: z.optional(count),
});
export type DiskPlan = z.infer<typeof DiskPlan>;

const ServicePlan = z.object({
  id: z.string().check(z.regex(/^[a-z0-9-]+$/)),
  role: z.enum(["manager", "meta", "storage"]),
  port,
  metricsPort: port,
  disks: z.array(DiskPlan),
});
export type ServicePlan = z.infer<typeof ServicePlan>;
export type ServiceRole = ServicePlan["role"];

const Plan = z.object({
  format: z.literal(PLAN_FORMAT),
  id: z.string().check(z.minLength(1)),
  replicas: count,
  /** The IP address that the services listen on. */
  listen: z.string().check(z.minLength(1)),
  services: z.array(ServicePlan).check(z.minLength(1)),
});
export type Plan = z.infer<typeof Plan>;

export function withRole(plan: Plan, role: ServiceRole): ServicePlan[] {
  return plan.services.filter((service) => service.role === role);
}

export function addressOf({ listen }: Plan, { port }: ServicePlan): string {
  return listen.includes(":") ? `[${listen}]:${port}` : `${listen}:${port}`;
}

export function formatPlan(plan: Plan): string {
  return `${JSON.stringify(plan, undefined, 2)}\n`;
}

/** Undefined if there is no such file. */
export function readPlan(path: string): Plan | undefined {
  try {
    return parsePlan(readFileSync(path, "utf8"), path);
  } catch (error) {
    if (isErrno(error, "ENOENT", "ENOTDIR")) return undefined;
    if (isErrno(error, "EACCES")) throw new Fault("AccessDenied", `this user may not read ${path}; run as its owner`);
    throw error;
  }
}

/** `path` says where the text is from. */
export function parsePlan(text: string, path: string): Plan {
  const damaged = (why: string) =>
    new Fault("Invalid", `${path} is not a cluster's plan (${why}); correct or restore it`);
  let json: { format?: unknown } | null;
  try {
    json = JSON.parse(text);
  } catch {
    throw damaged("not JSON");
  }
  if (typeof json?.format === "number" && json.format > PLAN_FORMAT) {
    throw new Fault("WrongFormat", `${path} has format ${json.format}, from a newer Catena; upgrade this one`);
  }
  const checked = Plan.safeParse(json);
  if (!checked.success) throw damaged(`"${must(checked.error.issues[0]).path.join(".")}" is missing or wrong`);
  return checked.data;
}
