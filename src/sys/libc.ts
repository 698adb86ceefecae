/**
 * Synchronous system calls. None throws: a failure is the errno, negated.
 * The constants are those that Linux has on x64 and arm64 alike.
 */
import { constants } from "node:os";
import { getSystemErrorMap } from "node:util";
import koffi, { type KoffiFunc } from "koffi";
import { must } from "../core/errors.ts";
import { addressOf, IOV_MAX, IoVector, store64 } from "./memory.ts";

export const ERRNO = constants.errno;

export const MS_RDONLY = 1;
export const MS_NOSUID = 2;
export const MS_NODEV = 4;
export const MS_NOATIME = 1024;
export const MNT_FORCE = 1;
export const MNT_DETACH = 2;
export const UMOUNT_NOFOLLOW = 8;
export const LOCK_EX = 2;
export const LOCK_NB = 4;
export const SOCK_STREAM = 1;
export const SOCK_NONBLOCK = 0o4000;
export const SOCK_CLOEXEC = 0o2000000;
export const SOL_SOCKET = 1;

const AF_UNIX = 1;
const SCM_RIGHTS = 1;
const MSG_DONTWAIT = 0x40;
const MSG_NOSIGNAL = 0x4000;
const RWF_NOWAIT = 8;
const MSG_CMSG_CLOEXEC = 0x40000000;
const F_GETFL = 3;
const F_SETFL = 4;
const F_DUPFD_CLOEXEC = 1030;
const O_NONBLOCK = 0o4000;

/** `struct msghdr`, in 32-bit words. */
const MSGHDR = { vector: 4, vectorCount: 6, control: 8, controlLength: 10, words: 14 } as const;
/** `struct cmsghdr` with one descriptor, in 32-bit words. */
const CMSGHDR = { level: 2, type: 3, descriptor: 4, words: 6 } as const;

type Argument = number | string | ArrayBufferView | null;
type Call = KoffiFunc<(...args: Argument[]) => number>;

const library = koffi.load(null);

/** A function of the C library. Pass what it returns through `checked`. */
export function declare(prototype: string): Call {
  return library.func(prototype);
}

/** At least 4 KiB. */
export const KERNEL_PAGE_BYTES = declare("int getpagesize()")();

/**
 * Turns -1 into the errno, negated. Nothing else may be called in between. Even so V8's own work can, rarely, leave
 * EAGAIN or zero there, and a failure must never pass for a success.
 */
export function checked(result: number): number {
  return result < 0 ? -(koffi.errno() || ERRNO.EIO) : result;
}

const c = {
  read: declare("long read(int fd, void *into, size_t length)"),
  writev: declare("long writev(int fd, uintptr_t vector, int count)"),
  close: declare("int close(int fd)"),
  fcntl: declare("int fcntl(int fd, int command, long argument)"),
  flock: declare("int flock(int fd, int operation)"),
  mount: declare("int mount(str source, str target, str type, unsigned long flags, str data)"),
  umount2: declare("int umount2(str target, int flags)"),
  getxattr: declare("long getxattr(const void *path, str name, void *into, size_t length)"),
  setxattr: declare("int setxattr(const void *path, str name, const void *value, size_t length, int flags)"),
  socketpair: declare("int socketpair(int family, int type, int protocol, void *pair)"),
  recvmsg: declare("long recvmsg(int fd, uintptr_t message, int flags)"),
  sendmsg: declare("long sendmsg(int fd, uintptr_t message, int flags)"),
  preadv2: declare("long preadv2(int fd, uintptr_t vector, int count, long position, int flags)"),
};

/** Calls here are synchronous, so all share one vector and one `struct msghdr` that points at it. */
const vector = new IoVector(IOV_MAX);
const message = new Uint32Array(MSGHDR.words);
const messageAddress = addressOf(message);
store64(message, MSGHDR.vector, vector.address);

function prepareMessage(parts: readonly Uint8Array[], control?: Uint32Array): number {
  vector.fill(parts);
  store64(message, MSGHDR.vectorCount, vector.count);
  store64(message, MSGHDR.control, control ? addressOf(control) : 0);
  store64(message, MSGHDR.controlLength, control ? control.byteLength : 0);
  return messageAddress;
}

/** Such as "ENOENT". Takes either sign. */
export function errnoName(errno: number): string {
  const number = Math.abs(errno);
  return Object.entries(ERRNO).find(([, value]) => value === number)?.[0] ?? `errno ${number}`;
}

/** Such as "no such file or directory (ENOENT)". Takes either sign. */
export function describeErrno(errno: number): string {
  const text = getSystemErrorMap().get(-Math.abs(errno))?.[1];
  return text === undefined ? errnoName(errno) : `${text} (${errnoName(errno)})`;
}

/** Blocks unless `fd` is non-blocking. */
export function read(fd: number, into: Uint8Array): number {
  return checked(c.read(fd, into, into.length));
}

/** One write, however many parts there are. */
export function writev(fd: number, parts: readonly Uint8Array[]): number {
  vector.fill(parts.length > IOV_MAX ? [Buffer.concat(parts)] : parts);
  return checked(c.writev(fd, vector.address, vector.count));
}

/** Reads only what the page cache holds: -EAGAIN or a short count if the rest needs the device. */
export function readCached(fd: number, into: Uint8Array, position: number): number {
  vector.fill([into]);
  return checked(c.preadv2(fd, vector.address, vector.count, position, RWF_NOWAIT));
}

/** Fills at most IOV_MAX parts from a socket, without waiting. */
export function receive(socket: number, into: readonly Uint8Array[]): number {
  return checked(c.recvmsg(socket, prepareMessage(into), MSG_DONTWAIT));
}

/** Sends from at most IOV_MAX parts, without waiting and without SIGPIPE. */
export function send(socket: number, parts: readonly Uint8Array[]): number {
  return checked(c.sendmsg(socket, prepareMessage(parts), MSG_DONTWAIT | MSG_NOSIGNAL));
}

export function close(fd: number): number {
  return checked(c.close(fd));
}

/** The copy is close-on-exec. */
export function duplicate(fd: number): number {
  return checked(c.fcntl(fd, F_DUPFD_CLOEXEC, 0));
}

export function setNonBlocking(fd: number): number {
  const flags = checked(c.fcntl(fd, F_GETFL, 0));
  return flags < 0 ? flags : checked(c.fcntl(fd, F_SETFL, flags | O_NONBLOCK));
}

export function flock(fd: number, operation: number): number {
  return checked(c.flock(fd, operation));
}

export function mount(source: string, target: string, type: string, flags: number, data: string): number {
  return checked(c.mount(source, target, type, flags, data));
}

export function umount2(target: string, flags: number): number {
  return checked(c.umount2(target, flags));
}

/** Gives the value's length. The path is bytes, as it need not be UTF-8. */
export function getxattr(path: Uint8Array, name: string, into: Uint8Array): number {
  return checked(c.getxattr(terminated(path), name, into, into.length));
}

export function setxattr(path: Uint8Array, name: string, value: Uint8Array): number {
  return checked(c.setxattr(terminated(path), name, value, value.length, 0));
}

function terminated(path: Uint8Array): Buffer {
  return Buffer.concat([path, Buffer.of(0)]);
}

/** Two connected Unix stream sockets, blocking and close-on-exec. */
export function socketpair(): [number, number] | number {
  const pair = Buffer.alloc(8);
  const result = checked(c.socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair));
  return result < 0 ? result : [pair.readInt32LE(0), pair.readInt32LE(4)];
}

/**
 * Takes a descriptor that was sent with one byte over a Unix socket, and makes it close-on-exec.
 * Never waits: -EAGAIN if nothing has arrived, -ENOMSG if the peer ended or sent no descriptor.
 */
export function receiveDescriptor(socket: number): number {
  const control = new Uint32Array(CMSGHDR.words);
  const flags = MSG_DONTWAIT | MSG_CMSG_CLOEXEC;
  const result = checked(c.recvmsg(socket, prepareMessage([new Uint8Array(1)], control), flags));
  if (result < 0) return result;
  const sent = control[CMSGHDR.level] === SOL_SOCKET && control[CMSGHDR.type] === SCM_RIGHTS;
  return sent ? must(control[CMSGHDR.descriptor]) : -ERRNO.ENOMSG;
}
