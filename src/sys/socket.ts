/** Addresses and options of TCP sockets. Sockets are non-blocking and close-on-exec; failures are -errno. */
import { isIPv6 } from "node:net";
import { Fault } from "../core/errors.ts";
import { checked, close, declare, ERRNO, SOCK_CLOEXEC, SOCK_NONBLOCK, SOCK_STREAM, SOL_SOCKET } from "./libc.ts";
import type { Address } from "./network.ts";

const AF_INET = 2;
const AF_INET6 = 10;
const SO_REUSEADDR = 2;
const SO_ERROR = 4;
const SO_KEEPALIVE = 9;
const IPPROTO_TCP = 6;
const TCP_NODELAY = 1;
const TCP_KEEPIDLE = 4;
const TCP_KEEPINTVL = 5;
const TCP_KEEPCNT = 6;
const SOCKET_FLAGS = SOCK_NONBLOCK | SOCK_CLOEXEC;
const BACKLOG = 4096;
const MAX_PORT = 65535;

/** `struct sockaddr_in` and `struct sockaddr_in6`, in bytes. They start alike. */
const SOCKADDR = { family: 0, port: 2 } as const;
const SOCKADDR_IN = { family: AF_INET, ip: 4, size: 16 } as const;
const SOCKADDR_IN6 = { family: AF_INET6, ip: 8, scope: 24, size: 28 } as const;

/** Accepted sockets inherit these from the listener. A silent peer is dropped after a minute. */
const OPTIONS = [
  [IPPROTO_TCP, TCP_NODELAY, 1],
  [SOL_SOCKET, SO_REUSEADDR, 1],
  [SOL_SOCKET, SO_KEEPALIVE, 1],
  [IPPROTO_TCP, TCP_KEEPIDLE, 30],
  [IPPROTO_TCP, TCP_KEEPINTVL, 10],
  [IPPROTO_TCP, TCP_KEEPCNT, 3],
] as const;

const c = {
  socket: declare("int socket(int family, int type, int protocol)"),
  setsockopt: declare("int setsockopt(int fd, int level, int name, void *value, int length)"),
  getsockopt: declare("int getsockopt(int fd, int level, int name, void *value, void *length)"),
  getsockname: declare("int getsockname(int fd, void *address, void *length)"),
  bind: declare("int bind(int fd, void *address, int length)"),
  listen: declare("int listen(int fd, int backlog)"),
  connect: declare("int connect(int fd, void *address, int length)"),
  accept4: declare("int accept4(int fd, void *address, void *length, int flags)"),
  inetPton: declare("int inet_pton(int family, str text, void *into)"),
  interfaceIndex: declare("unsigned int if_nametoindex(str name)"),
};

export function parseAddress(address: Address): { host: string; port: number } {
  const [, bracketed, bare, port] = /^(?:\[([^\s[\]]+)\]|([^\s:[\]\0]+)):(\d{1,5})$/.exec(address) ?? [];
  const host = bracketed !== undefined && isIPv6(bracketed) ? bracketed : bare;
  if (host === undefined || Number(port) > MAX_PORT) {
    throw new Fault("Invalid", `${JSON.stringify(address)} is not an address: write HOST:PORT, or [IPV6]:PORT`);
  }
  return { host, port: Number(port) };
}

export function formatAddress(host: string, port: number): Address {
  return isIPv6(host) ? `[${host}]:${port}` : `${host}:${port}`;
}

/** The kernel's form of a numeric IP address and a port. */
export function encodeEndpoint(ip: string, port: number): Buffer {
  const [digits = ip, zone] = ip.split("%");
  const layout = isIPv6(ip) ? SOCKADDR_IN6 : SOCKADDR_IN;
  const endpoint = Buffer.alloc(layout.size);
  endpoint.writeUInt16LE(layout.family, SOCKADDR.family);
  endpoint.writeUInt16BE(port, SOCKADDR.port);
  c.inetPton(layout.family, digits, endpoint.subarray(layout.ip));
  if (zone) endpoint.writeUInt32LE(c.interfaceIndex(zone) || Number(zone) >>> 0, SOCKADDR_IN6.scope);
  return endpoint;
}

/** Makes a socket and runs `start` on it. Closes it again if that fails. */
function openSocket(endpoint: Buffer, start: (fd: number) => number): number {
  const fd = checked(c.socket(endpoint.readUInt16LE(SOCKADDR.family), SOCK_STREAM | SOCKET_FLAGS, 0));
  if (fd < 0) return fd;
  for (const [level, name, value] of OPTIONS) c.setsockopt(fd, level, name, Int32Array.of(value), 4);
  const result = start(fd);
  if (result === 0 || result === -ERRNO.EINPROGRESS) return fd;
  close(fd);
  return result;
}

export function startListening(endpoint: Buffer): number {
  return openSocket(endpoint, (fd) => checked(c.bind(fd, endpoint, endpoint.length)) || checked(c.listen(fd, BACKLOG)));
}

/** Once the socket is writable, `finishConnecting` tells how it went. */
export function startConnecting(endpoint: Buffer): number {
  return openSocket(endpoint, (fd) => checked(c.connect(fd, endpoint, endpoint.length)));
}

export function finishConnecting(fd: number, endpoint: Buffer): number {
  const error = Buffer.alloc(4);
  c.getsockopt(fd, SOL_SOCKET, SO_ERROR, error, Int32Array.of(error.length));
  if (error.readInt32LE() !== 0) return -error.readInt32LE();
  // Dialling a dead local port can pick that same port as the source, and TCP then connects the socket to itself.
  return localEndpoint(fd).equals(endpoint) ? -ERRNO.ECONNREFUSED : 0;
}

export function acceptSocket(listener: number): number {
  return checked(c.accept4(listener, null, null, SOCKET_FLAGS));
}

export function localPort(fd: number): number {
  return localEndpoint(fd).readUInt16BE(SOCKADDR.port);
}

function localEndpoint(fd: number): Buffer {
  const endpoint = Buffer.alloc(SOCKADDR_IN6.size);
  const length = Int32Array.of(endpoint.length);
  c.getsockname(fd, endpoint, length);
  return endpoint.subarray(0, length[0]);
}
