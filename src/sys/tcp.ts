/** Listening and connecting. */
import { lookup } from "node:dns/promises";
import { isIP } from "node:net";
import type { Timer } from "../core/clock.ts";
import { Fault } from "../core/errors.ts";
import type { Log } from "../core/log.ts";
import type { Metrics } from "../core/metrics.ts";
import { close, describeErrno, ERRNO } from "./libc.ts";
import type { Loop } from "./loop.ts";
import type { Address, Listener, Network, Stream } from "./network.ts";
import { Poll, READABLE, WRITABLE } from "./poll.ts";
import {
  acceptSocket,
  encodeEndpoint,
  finishConnecting,
  formatAddress,
  localPort,
  parseAddress,
  startConnecting,
  startListening,
} from "./socket.ts";
import { TcpStream } from "./tcp-stream.ts";

const MAX_ACCEPTS_PER_TURN = 64;
const ACCEPT_PAUSE_MS = 100;

export class TcpNetwork implements Network {
  private readonly loop: Loop;
  private readonly log: Log;
  private readonly metrics: Metrics;

  constructor(loop: Loop, log: Log, metrics: Metrics) {
    this.loop = loop;
    this.log = log;
    this.metrics = metrics;
  }

  async listen(address: Address, accept: (stream: Stream) => void): Promise<Listener> {
    const { host, port } = parseAddress(address);
    const [ip] = await resolveHost(host);
    this.checkOpen();
    if (ip === undefined) throw new Fault("Invalid", `cannot listen on ${address}: ${unresolved(host)}`);
    const fd = startListening(encodeEndpoint(ip, port));
    if (fd < 0) throw listenFault(address, -fd);
    return this.acceptFrom(fd, formatAddress(host, localPort(fd)), accept);
  }

  async connect(address: Address, timeoutMs: number): Promise<Stream> {
    const deadline = this.loop.now() + timeoutMs;
    const { host, port } = parseAddress(address);
    const ips = await this.resolveWithin(host, timeoutMs);
    let cause = unresolved(host);
    for (const [tried, ip] of ips.entries()) {
      this.checkOpen();
      // Each address gets its share of the time, so that a silent one does not hide the next.
      const result = await this.dial(encodeEndpoint(ip, port), (deadline - this.loop.now()) / (ips.length - tried));
      if (result instanceof TcpStream) return result;
      cause = `${describeErrno(result)}; check that the service is running there`;
    }
    throw new Fault("Unreachable", `cannot reach ${address}: ${cause}`);
  }

  private checkOpen(): void {
    if (this.loop.closed) throw new Fault("Closed", "this process has shut its network down");
  }

  private resolveWithin(host: string, timeoutMs: number): Promise<string[]> {
    return new Promise((resolve) => {
      const timer = this.loop.after(timeoutMs, () => resolve([]));
      void resolveHost(host).then((ips) => {
        timer.cancel();
        resolve(ips);
      });
    });
  }

  /** A stream, or -errno. */
  private dial(endpoint: Buffer, timeoutMs: number): Promise<TcpStream | number> {
    return new Promise((resolve) => {
      const fd = startConnecting(endpoint);
      if (fd < 0) return resolve(fd);
      const finish = (result: number): void => {
        this.loop.resources.delete(attempt);
        timer.cancel();
        poll.close();
        if (result < 0) close(fd);
        resolve(result < 0 ? result : new TcpStream(this.loop, fd));
      };
      const attempt = { close: () => finish(-ERRNO.ECANCELED) };
      const timer = this.loop.after(timeoutMs, () => finish(-ERRNO.ETIMEDOUT));
      const poll = new Poll(this.loop, fd, WRITABLE, () => finish(finishConnecting(fd, endpoint)));
      this.loop.resources.add(attempt);
    });
  }

  private acceptFrom(fd: number, address: Address, accept: (stream: Stream) => void): Listener {
    const { loop } = this;
    let pause: Timer | undefined;
    let warned = false;

    // Out of descriptors, the listener stays readable. Clients wait in its backlog until some are free.
    const backOff = (errno: number): void => {
      this.metrics.count("accept_paused");
      if (!warned) this.log.warn({ address }, `cannot accept: ${describeErrno(errno)}; check ulimit -n and memory`);
      warned = true;
      poll.want(0);
      pause = loop.after(ACCEPT_PAUSE_MS, () => poll.want(READABLE));
    };
    const poll = new Poll(loop, fd, READABLE, () => {
      for (let i = 0; i < MAX_ACCEPTS_PER_TURN && loop.resources.has(listener); i++) {
        const socket = acceptSocket(fd);
        if (socket === -ERRNO.EAGAIN || socket === -ERRNO.ECONNABORTED) return;
        if (socket < 0) return backOff(socket);
        accept(new TcpStream(loop, socket));
      }
    });
    const listener: Listener = {
      address,
      close() {
        if (!loop.resources.delete(listener)) return;
        pause?.cancel();
        poll.close();
        close(fd);
      },
    };
    loop.resources.add(listener);
    return listener;
  }
}

/** Empty if the name does not resolve. */
async function resolveHost(host: string): Promise<string[]> {
  if (isIP(host)) return [host];
  const found = await lookup(host, { all: true }).catch(() => []);
  // IPv4 goes first: `localhost` often names ::1 even where IPv6 is off.
  return found.sort((a, b) => a.family - b.family).map(({ address }) => address);
}

function unresolved(host: string): string {
  return `the name ${host} did not resolve; check it, or give an IP address`;
}

function listenFault(address: Address, errno: number): Fault {
  const cause = `cannot listen on ${address}: ${describeErrno(errno)}`;
  if (errno === ERRNO.EADDRINUSE) return new Fault("InUse", `${cause}; stop what uses it, or choose another port`);
  if (errno === ERRNO.EACCES) return new Fault("AccessDenied", `${cause}; choose a port above 1023`);
  return new Fault("Invalid", `${cause}; choose an address that this machine has`);
}
