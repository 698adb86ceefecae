import { once } from "node:events";
import { connect } from "node:net";
import { networkInterfaces } from "node:os";
import * as fc from "fast-check";
import { expect, test } from "vitest";
import { MiB } from "../../src/core/bytes.ts";
import { sleep } from "../../src/core/clock.ts";
import { close, declare } from "../../src/sys/libc.ts";
import { encodeEndpoint, formatAddress, localPort, parseAddress, startListening } from "../../src/sys/socket.ts";
import {
  connectedPair,
  describeDrivers,
  descriptors,
  isCloseOnExec,
  pattern,
  receive,
  receiveAll,
  send,
  testHost,
} from "./support.ts";

const MORE_THAN_SOCKETS_HOLD = pattern(48 * MiB);
const hasIpv6 = networkInterfaces().lo?.some(({ address }) => address === "::1");

describeDrivers("network", (driver) => {
  test.for(["127.0.0.1:0", "localhost:0", "[::1]:0"])("carries bytes both ways on %s", async (address, { skip }) => {
    skip(address.startsWith("[") && !hasIpv6, "this machine has no IPv6 loopback");
    const [client, server] = await connectedPair(testHost(driver), address);
    expect(await send(client, [Buffer.from("pi"), new Uint8Array(0), Uint8Array.of(110, 103)])).toBe(true);
    expect(String(await receiveAll(server, 4))).toBe("ping");
    await send(server, [Buffer.from("pong")]);
    expect(String(await receiveAll(client, 4))).toBe("pong");
  });

  test("gathers and scatters more parts than one system call takes", async () => {
    const [client, server] = await connectedPair(testHost(driver));
    const bytes = pattern(5000 * 3);
    const empty = Array.from({ length: 2000 }, () => new Uint8Array(0));
    const parts = Array.from({ length: 5000 }, (_, i) => Uint8Array.from(bytes.subarray(3 * i, 3 * i + 3)));
    expect(await send(client, [...empty, ...parts, ...empty])).toBe(true);
    const cells = Array.from(bytes, () => new Uint8Array(1));
    for (let at = 0; at < cells.length;) at += await receive(server, [...empty, ...cells.slice(at)]);
    expect(Buffer.concat(cells).equals(bytes)).toBe(true);
  });

  test("a send waits for a slow reader, in both directions at once", async () => {
    const host = testHost(driver);
    const pair = await connectedPair(host);
    const bytes = MORE_THAN_SOCKETS_HOLD;
    const parts = [];
    for (let at = 0; at < bytes.length; at += 10_007) parts.push(bytes.subarray(at, at + 10_007));
    const sent = Promise.all(pair.map((stream) => send(stream, parts)));
    expect(await Promise.race([sent, sleep(host.clock, 20)])).toBeUndefined();
    const received = await Promise.all(pair.map((stream) => receiveAll(stream, bytes.length)));
    expect(received.map((copy) => copy.equals(bytes))).toEqual([true, true]);
    expect(await sent).toEqual([true, true]);
  });

  test("no callback runs before its call returns, open or closed", async () => {
    const [client, server] = await connectedPair(testHost(driver));
    const late = (call) =>
      new Promise((resolve) => {
        let returned = false;
        call(() => resolve(returned));
        returned = true;
      });
    for (let i = 0; i < 2; i++) {
      expect(await late((done) => client.send([], done))).toBe(true);
      expect(await late((done) => client.send([pattern(8)], done))).toBe(true);
      expect(await late((done) => server.receive([Buffer.alloc(8)], done))).toBe(true);
      client.close();
      server.close();
    }
  });

  test("close finishes what is under way, once", async () => {
    const host = testHost(driver);
    const [client] = await connectedPair(host);
    const results = [];
    client.receive([Buffer.alloc(1)], (length) => results.push(length));
    client.send([MORE_THAN_SOCKETS_HOLD], (sent) => results.push(sent));
    client.close();
    client.close();
    expect(results).toEqual([]);
    await sleep(host.clock, 5);
    expect(results).toEqual([0, false]);
  });

  test("what was sent before a close arrives, then the end, and then sends fail", async () => {
    const host = testHost(driver);
    const [client, server] = await connectedPair(host);
    await send(client, [Buffer.from("last words")]);
    client.close();
    expect(String(await receiveAll(server, 100))).toBe("last words");
    expect(await receive(server, [Buffer.alloc(1)])).toBe(0);
    await expect.poll(() => send(server, [pattern(1)]), { timeout: 10_000 }).toBe(false);
  });

  test("a reset fails a waiting send and a waiting receive", async () => {
    const [client, server] = await connectedPair(testHost(driver));
    const results = Promise.all([send(client, [MORE_THAN_SOCKETS_HOLD]), receive(client, [Buffer.alloc(1)])]);
    server.close();
    expect(await results).toEqual([false, 0]);
  });

  test("a stream that nobody reads does not wake the loop", async () => {
    const host = testHost(driver);
    const [client, server] = await connectedPair(host);
    let events = 0;
    Object.assign(host.clock, { onEvent: () => events++ });
    await send(client, [Buffer.from("unread")]);
    await send(server, [Buffer.from("makes the close a reset")]);
    await sleep(host.clock, 10);
    client.close();
    await sleep(host.clock, 30);
    expect(events).toBeLessThan(8);
  });

  test("talks to Node's own sockets", async () => {
    const listener = await testHost(driver).network.listen("127.0.0.1:0", async (stream) => {
      await send(stream, [await receiveAll(stream, 4)]);
      stream.close();
    });
    const socket = connect(parseAddress(listener.address)).end("echo");
    expect(String(await once(socket, "data"))).toBe("echo");
  });

  test("a taken port is InUse, a closed one Unreachable, and it can be taken again at once", async () => {
    const { network } = testHost(driver);
    const listener = await network.listen("127.0.0.1:0", (stream) => stream.close());
    await expect(network.listen(listener.address, () => {})).rejects.toMatchObject({ code: "InUse" });
    const client = await network.connect(listener.address, 10_000);
    expect(await receive(client, [Buffer.alloc(1)])).toBe(0);
    client.close();
    listener.close();
    listener.close();
    await expect(network.connect(listener.address, 10_000)).rejects.toMatchObject({
      code: "Unreachable",
      message: expect.stringContaining("ECONNREFUSED"),
    });
    expect((await network.listen(listener.address, () => {})).address).toBe(listener.address);
  });

  test("a connect that gets no answer times out", async () => {
    const { network } = testHost(driver);
    const fd = startListening(encodeEndpoint("127.0.0.1", 0));
    // With no backlog and nobody accepting, the kernel ignores all callers after the first.
    declare("int listen(int fd, int backlog)")(fd, 0);
    await network.connect(`127.0.0.1:${localPort(fd)}`, 10_000);
    await expect(network.connect(`127.0.0.1:${localPort(fd)}`, 30)).rejects.toMatchObject({
      code: "Unreachable",
      message: expect.stringContaining("ETIMEDOUT"),
    });
    close(fd);
  });

  test("sockets are close-on-exec, have their options on both ends, and go with the host", async () => {
    const before = descriptors(/socket|io_uring/);
    const host = testHost(driver);
    await connectedPair(host);
    await host.network.listen("127.0.0.1:0", () => {});
    const sockets = descriptors(/socket/).filter((fd) => !before.includes(fd));
    expect(sockets.map(isCloseOnExec)).toEqual([true, true, true]);
    const getsockopt = declare("int getsockopt(int fd, int level, int name, void *value, void *length)");
    const [TCP_NODELAY, SO_KEEPALIVE] = [
      [6, 1],
      [1, 9],
    ];
    for (const fd of sockets) {
      for (const option of [TCP_NODELAY, SO_KEEPALIVE]) {
        const value = new Int32Array(1);
        getsockopt(Number(fd), ...option, value, Int32Array.of(4));
        expect(value[0]).toBe(1);
      }
    }
    host.close();
    expect(descriptors(/socket|io_uring/)).toEqual(before);
    await expect(host.network.listen("127.0.0.1:0", () => {})).rejects.toMatchObject({ code: "Closed" });
  });
});

test.for(["", "host", ":80", "host:", "host:65536", "::1:80", "[host]:80", "a b:80", "host:80\n"])(
  "%j is not an address",
  (address) => expect(() => parseAddress(address)).toThrow(/write HOST:PORT/),
);

test("any text is refused as an address, or survives being written again", async () => {
  const piece = fc.constantFrom("[", "]", ":", "::1", "%lo", "a", "1.2.3.4", ":80", "0", " ", "\0");
  const property = fc.property(fc.array(piece, { maxLength: 5 }), (pieces) => {
    let parsed: ReturnType<typeof parseAddress>;
    try {
      parsed = parseAddress(pieces.join(""));
    } catch (error) {
      return error.code === "Invalid";
    }
    expect(parseAddress(formatAddress(parsed.host, parsed.port))).toEqual(parsed);
    return true;
  });
  await fc.assert(property, { seed: 1, numRuns: 5000 });
});
