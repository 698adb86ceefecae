/** The driver on io_uring. All that one round of the loop asks for goes to the kernel in one call. */
import { assert, must } from "../core/errors.ts";
import type { Done, Driver } from "./driver.ts";
import { ERRNO, errnoName } from "./libc.ts";
import type { Loop } from "./loop.ts";
import { addressOf, IoVector } from "./memory.ts";
import { Poll, READABLE } from "./poll.ts";
import { RING_ENTRIES, type Ring, type Submission } from "./uring.ts";

const OP_WRITEV = 2;
const OP_FSYNC = 3;
const OP_FALLOCATE = 17;
const OP_READ = 22;
const FSYNC_DATASYNC = 1;
/** The kernel moves no more than this in one call. */
const MAX_TRANSFER = 0x7ffff000;
const SUBMIT_RETRY_MS = 1;
const PASSING_ERRORS = [ERRNO.EAGAIN, ERRNO.EBUSY, ERRNO.EINTR, ERRNO.ENOMEM];

interface Operation extends Submission {
  /** Held so that its memory outlives the kernel's use of it. */
  readonly memory: Uint8Array | IoVector | null;
  readonly done: Done;
}

export class UringDriver implements Driver {
  readonly name = "uring";
  private readonly loop: Loop;
  private readonly ring: Ring;
  private readonly poll: Poll;
  /** By tag. */
  private readonly underWay = new Array<Operation | undefined>(RING_ENTRIES).fill(undefined);
  private readonly freeTags = Array.from({ length: RING_ENTRIES }, (_, tag) => tag);
  /** A queue for tags, as two stacks: `admitted` holds the oldest, on top. Callers bound what they ask for. */
  private readonly waiting: Operation[] = [];
  private admitted: Operation[] = [];

  constructor(loop: Loop, ring: Ring) {
    this.loop = loop;
    this.ring = ring;
    this.poll = new Poll(loop, ring.fd, READABLE, () => {
      ring.reap(this.finish);
      if (this.isIdle) this.poll.keepAlive(false);
    });
    this.poll.keepAlive(false);
  }

  read(fd: number, into: Uint8Array, offset: number, done: Done): void {
    const length = Math.min(into.length, MAX_TRANSFER);
    this.start({ opcode: OP_READ, fd, offset, address: addressOf(into), length, flags: 0, memory: into, done });
  }

  writev(fd: number, parts: readonly Uint8Array[], offset: number, done: Done): void {
    const memory = new IoVector(parts.length);
    memory.fill(parts);
    const { address, count } = memory;
    this.start({ opcode: OP_WRITEV, fd, offset, address, length: count, flags: 0, memory, done });
  }

  fdatasync(fd: number, done: Done): void {
    this.start({ opcode: OP_FSYNC, fd, offset: 0, address: 0, length: 0, flags: FSYNC_DATASYNC, memory: null, done });
  }

  fallocate(fd: number, mode: number, offset: number, length: number, done: Done): void {
    // This opcode takes its length in the address field, and its mode in the length field.
    this.start({ opcode: OP_FALLOCATE, fd, offset, address: length, length: mode, flags: 0, memory: null, done });
  }

  close(): void {
    assert(this.isIdle, "the ring closes after its last operation");
    this.poll.close();
    this.ring.close();
  }

  private get isIdle(): boolean {
    return this.freeTags.length === RING_ENTRIES;
  }

  private start(operation: Operation): void {
    if (this.isIdle) this.poll.keepAlive(true);
    const tag = this.freeTags.pop();
    if (tag === undefined) {
      this.waiting.push(operation);
      return;
    }
    this.underWay[tag] = operation;
    if (this.ring.unsubmitted === 0) this.loop.submit(this.submit);
    this.ring.add(operation, tag);
  }

  private readonly submit = (): void => {
    const taken = this.ring.submit();
    if (taken < 0)
      assert(PASSING_ERRORS.includes(-taken), `the kernel takes submissions, but said ${errnoName(taken)}`);
    if (this.ring.unsubmitted > 0) this.loop.after(SUBMIT_RETRY_MS, this.submit);
  };

  private readonly finish = (tag: number, result: number): void => {
    const { done } = must(this.underWay[tag], "a completion answers an operation");
    this.underWay[tag] = undefined;
    this.freeTags.push(tag);
    if (this.admitted.length === 0 && this.waiting.length > 0) this.admitted = this.waiting.splice(0).reverse();
    const next = this.admitted.pop();
    if (next) this.start(next);
    done(result);
  };
}
