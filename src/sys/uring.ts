/** The two queues of an io_uring, in memory shared with the kernel. See linux/io_uring.h. */
import koffi from "koffi";
import { assert } from "../core/errors.ts";
import { checked, close, declare, ERRNO } from "./libc.ts";
import { addressOf, store64 } from "./memory.ts";

/** The completion queue is twice as long, so it cannot overflow while at most this many are under way. */
export const RING_ENTRIES = 256;

const SYS_IO_URING_SETUP = 425;
const SYS_IO_URING_ENTER = 426;
const FEATURE_SINGLE_MMAP = 1 << 0;
/** Linux 5.12, which also has every operation that the driver uses. */
const FEATURE_NATIVE_WORKERS = 1 << 9;
const REQUIRED_FEATURES = FEATURE_SINGLE_MMAP | FEATURE_NATIVE_WORKERS;
const OFFSET_RINGS = 0;
const OFFSET_ENTRIES = 0x10000000;
const PROT_READ_WRITE = 3;
const MAP_SHARED = 1;

// All layouts are in 32-bit words.
const WORD = 4;
/** `struct io_uring_params`. The fields from `sqTail` on hold byte offsets into the mapped rings. */
const PARAMS = { cqEntries: 1, features: 5, sqTail: 11, sqArray: 16, cqHead: 20, cqTail: 21, cqes: 25, words: 30 };
/** `struct io_uring_sqe`. */
const SQE = { opcode: 0, fd: 1, offset: 2, address: 4, length: 6, flags: 7, tag: 8, words: 16 } as const;
/** `struct io_uring_cqe`. */
const CQE = { tag: 0, result: 2, words: 4 } as const;

const syscall = declare("long syscall(long number, long a, long b, long c, long d, long e, long f)");
const mmap = declare("intptr_t mmap(void *at, size_t length, int protection, int flags, int fd, long offset)");
const munmap = declare("int munmap(void *at, size_t length)");

/** The fields of a submission. What they mean depends on the opcode. */
export interface Submission {
  readonly opcode: number;
  readonly fd: number;
  readonly offset: number;
  readonly address: number;
  readonly length: number;
  readonly flags: number;
}

function word(words: Uint32Array, at: number): number {
  return words[at] as number;
}

function map(fd: number, offset: number, length: number): Uint32Array | number {
  const address = checked(mmap(null, length, PROT_READ_WRITE, MAP_SHARED, fd, offset));
  return address < 0 ? address : new Uint32Array(koffi.view(BigInt(address), length));
}

function unmap(words: Uint32Array): void {
  munmap(words, words.byteLength);
}

export class Ring {
  /** Readable while there are completions. */
  readonly fd: number;
  /** Entries that were added and that the kernel has not taken yet. */
  unsubmitted = 0;
  private readonly rings: Uint32Array;
  private readonly entries: Uint32Array;
  private readonly at: { sqTail: number; cqHead: number; cqTail: number; cqes: number };
  private readonly cqMask: number;

  /** A ring, or -errno where the kernel is too old or a policy forbids it. */
  static open(): Ring | number {
    const params = new Uint32Array(PARAMS.words);
    const fd = checked(syscall(SYS_IO_URING_SETUP, RING_ENTRIES, addressOf(params), 0, 0, 0, 0));
    if (fd < 0) return fd;
    const ring = Ring.attach(fd, params);
    if (typeof ring === "number") close(fd);
    return ring;
  }

  private static attach(fd: number, params: Uint32Array): Ring | number {
    if ((word(params, PARAMS.features) & REQUIRED_FEATURES) !== REQUIRED_FEATURES) return -ERRNO.ENOSYS;
    // A policy may allow the setup and still forbid the use.
    const entered = enter(fd, 0);
    if (entered < 0) return entered;
    const sqEnd = word(params, PARAMS.sqArray) + RING_ENTRIES * WORD;
    const cqEnd = word(params, PARAMS.cqes) + word(params, PARAMS.cqEntries) * CQE.words * WORD;
    const rings = map(fd, OFFSET_RINGS, Math.max(sqEnd, cqEnd));
    if (typeof rings === "number") return rings;
    const entries = map(fd, OFFSET_ENTRIES, RING_ENTRIES * SQE.words * WORD);
    if (typeof entries !== "number") return new Ring(fd, params, rings, entries);
    unmap(rings);
    return entries;
  }

  private constructor(fd: number, params: Uint32Array, rings: Uint32Array, entries: Uint32Array) {
    const locate = (field: number): number => word(params, field) / WORD;
    this.fd = fd;
    this.rings = rings;
    this.entries = entries;
    this.at = {
      sqTail: locate(PARAMS.sqTail),
      cqHead: locate(PARAMS.cqHead),
      cqTail: locate(PARAMS.cqTail),
      cqes: locate(PARAMS.cqes),
    };
    this.cqMask = word(params, PARAMS.cqEntries) - 1;
    // Entries are used in order, so the array that points at them never changes.
    for (let i = 0; i < RING_ENTRIES; i++) rings[locate(PARAMS.sqArray) + i] = i;
  }

  add(submission: Submission, tag: number): void {
    assert(this.unsubmitted < RING_ENTRIES, "the submission queue has room");
    const { rings, entries } = this;
    const tail = word(rings, this.at.sqTail);
    const at = (tail % RING_ENTRIES) * SQE.words;
    entries[at + SQE.opcode] = submission.opcode;
    entries[at + SQE.fd] = submission.fd;
    store64(entries, at + SQE.offset, submission.offset);
    store64(entries, at + SQE.address, submission.address);
    entries[at + SQE.length] = submission.length;
    entries[at + SQE.flags] = submission.flags;
    entries[at + SQE.tag] = tag;
    Atomics.store(rings, this.at.sqTail, tail + 1);
    this.unsubmitted++;
  }

  /** How many the kernel took, or -errno. Never waits for a completion. */
  submit(): number {
    const taken = enter(this.fd, this.unsubmitted);
    if (taken > 0) this.unsubmitted -= taken;
    return taken;
  }

  /** Hands over the completions that are there now. */
  reap(onCompletion: (tag: number, result: number) => void): void {
    const { rings } = this;
    const tail = Atomics.load(rings, this.at.cqTail);
    for (let head = word(rings, this.at.cqHead); head !== tail; head = (head + 1) >>> 0) {
      const at = this.at.cqes + (head & this.cqMask) * CQE.words;
      const tag = word(rings, at + CQE.tag);
      const result = word(rings, at + CQE.result) | 0;
      Atomics.store(rings, this.at.cqHead, head + 1);
      onCompletion(tag, result);
    }
  }

  /** Nothing may be under way, and nothing may be called afterwards. */
  close(): void {
    unmap(this.rings);
    unmap(this.entries);
    close(this.fd);
  }
}

function enter(fd: number, count: number): number {
  return checked(syscall(SYS_IO_URING_ENTER, fd, count, 0, 0, 0, 0));
}
