interface FaultKind {
  /** What a program on a mount sees. */
  readonly errno: string;
  /** Whether the same request may succeed if sent again, perhaps elsewhere. */
  readonly retry: boolean;
}

const final = (errno: string): FaultKind => ({ errno, retry: false });
const passing: FaultKind = { errno: "EIO", retry: true };

/** Every expected failure. Codes cross the network by name. */
export const FAULTS = {
  // Names and files
  NotFound: final("ENOENT"),
  Exists: final("EEXIST"),
  NotDirectory: final("ENOTDIR"),
  IsDirectory: final("EISDIR"),
  NotEmpty: final("ENOTEMPTY"),
  NameTooLong: final("ENAMETOOLONG"),
  TooManyLinks: final("EMLINK"),
  SymlinkLoop: final("ELOOP"),
  FileTooLarge: final("EFBIG"),
  AccessDenied: final("EACCES"),
  NotPermitted: final("EPERM"),
  BadHandle: final("EBADF"),
  StaleFile: final("ESTALE"),
  Invalid: final("EINVAL"),
  Unsupported: final("EOPNOTSUPP"),
  InUse: final("EBUSY"),
  CrossesQuota: final("EXDEV"),
  QuotaExceeded: final("EDQUOT"),
  NoAttribute: final("ENODATA"),
  OutOfRange: final("ERANGE"),
  WritesLost: final("EIO"),
  SessionExpired: final("EIO"),

  // Locks and leases
  WouldBlock: final("EAGAIN"),
  Deadlock: final("EDEADLK"),
  NoLocks: final("ENOLCK"),
  Interrupted: final("EINTR"),
  Appending: final("EBUSY"),

  // Chains
  StaleChain: passing,
  NotServing: passing,
  Degraded: passing,
  Busy: passing,
  ConditionFailed: final("EIO"),
  OutcomeUnknown: final("EIO"),
  Unavailable: final("EIO"),

  // Disks
  NoSpace: final("ENOSPC"),
  Corrupt: passing,
  DiskFailed: passing,
  BadChecksum: final("EIO"),
  WrongFormat: final("EIO"),

  // Transactions
  Conflict: passing,
  CommitUnknown: passing,
  NotPrimary: passing,

  // Connections
  Unreachable: passing,
  Timeout: passing,
  Unauthorized: final("EACCES"),
  Incompatible: final("EPROTO"),
  Malformed: final("EPROTO"),
  TooLarge: final("E2BIG"),
  Closed: final("EIO"),
  Internal: final("EIO"),
} as const satisfies Record<string, FaultKind>;

export type FaultCode = keyof typeof FAULTS;

/** An expected failure. Its message is one line that names the cause and, if there is one, the fix. */
export class Fault extends Error {
  readonly code: FaultCode;

  constructor(code: FaultCode, message: string) {
    // A missing name is an everyday answer, and a stack would cost more than the lookup.
    const depth = Error.stackTraceLimit;
    Error.stackTraceLimit = 0;
    super(message);
    Error.stackTraceLimit = depth;
    this.code = code;
  }

  override get name(): string {
    return "Fault";
  }
}

export function isFaultCode(name: string): name is FaultCode {
  return Object.hasOwn(FAULTS, name);
}

export function isFault(error: unknown, code?: FaultCode): error is Fault {
  return error instanceof Fault && (code === undefined || error.code === code);
}

export function isRetryable(error: unknown): boolean {
  return error instanceof Fault && FAULTS[error.code].retry;
}

/** Lets a bug through, so that a `catch` handles expected failures only. */
export function expectFault(error: unknown): Fault {
  if (error instanceof Fault) return error;
  throw error;
}

/** Guards our own reasoning, and stays on in production. Bad input gets a Fault instead. */
export function assert(condition: unknown, claim: string): asserts condition {
  if (!condition) throw new Error(`assertion failed: ${claim}`);
}

/** Unwraps what an invariant says is there. */
export function must<T>(value: T | undefined, claim = "the value is present"): T {
  assert(value !== undefined, claim);
  return value;
}
