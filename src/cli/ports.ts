import { randomInt } from "node:crypto";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer } from "node:net";
import { Fault } from "../core/errors.ts";
import { isErrno } from "./terminal.ts";

/** Above the ports that common servers use and that browsers refuse. */
const FIRST_PORT = 12000;
const LAST_PORT = 65535;

/**
 * A run of free ports, on `host` and on loopback. The kernel lends those of its ephemeral range to any
 * outgoing connection, so a restart could find one taken: they come last.
 */
export async function choosePorts(host: string, count: number): Promise<number[]> {
  const [low = 0, high = 0] = readFileSync("/proc/sys/net/ipv4/ip_local_port_range", "utf8").split("\t").map(Number);
  const all = Array.from({ length: LAST_PORT - FIRST_PORT + 1 }, (_, i) => FIRST_PORT + i);
  const safe = all.filter((port) => port < low || port > high);
  const start = randomInt(safe.length + 1);
  const ports: number[] = [];
  for (const port of new Set([...safe.slice(start), ...safe, ...all])) {
    if ((await isFree(host, port)) && (await isFree("127.0.0.1", port))) ports.push(port);
    if (ports.length === count) return ports;
  }
  throw new Fault("InUse", `${host} does not have ${count} free ports; stop some programs, or ask for fewer services`);
}

async function isFree(host: string, port: number): Promise<boolean> {
  const server = createServer((socket) => socket.destroy());
  try {
    await once(server.listen(port, host), "listening");
  } catch (error) {
    if (isErrno(error, "EADDRINUSE")) return false;
    if (!isErrno(error, "EADDRNOTAVAIL", "EAFNOSUPPORT", "EINVAL")) throw error;
    throw new Fault("Invalid", `cannot listen on ${host}; give --listen an address that "ip address" shows`);
  }
  await once(server.close(), "close");
  return true;
}
