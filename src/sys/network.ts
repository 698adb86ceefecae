/** `host:port`, with an IPv6 host in brackets. */
export type Address = string;

/**
 * An ordered byte stream: a TCP connection, or TLS over one. At most one receive and one
 * send are under way at a time. Each borrows its buffers until its callback runs, which is
 * exactly once, even after `close`, and never before the call returns.
 */
export interface Stream {
  /** Fills `into` in order with what has arrived. Reports 0 bytes once the stream has ended or broken. */
  receive(into: readonly Uint8Array[], done: (length: number) => void): void;
  /** Sends every byte of `parts`, or reports false because the stream broke. */
  send(parts: readonly Uint8Array[], done: (sent: boolean) => void): void;
  /** Ends both directions at once, and finishes whatever is under way. May be called again. */
  close(): void;
}

export interface Listener {
  /** With the port filled in, if 0 was asked for. */
  readonly address: Address;
  /** Stops accepting. Streams already accepted stay open. */
  close(): void;
}

export interface Network {
  /** Fails with `InUse` if the address is taken. */
  listen(address: Address, accept: (stream: Stream) => void): Promise<Listener>;
  /** Fails with `Unreachable`, at the latest after `timeoutMs`. */
  connect(address: Address, timeoutMs: number): Promise<Stream>;
}
