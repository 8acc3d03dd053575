/** A failure of the service. A command's non-zero exit is a result, never one of these. */
export class SandyardError extends Error {
  /** The stable reason in `google.rpc.ErrorInfo`. */
  static readonly reason: string = "INTERNAL";
  readonly reason: string;

  constructor(
    message: string,
    readonly details: Record<string, string> = {},
    reason?: string,
  ) {
    super(message);
    this.name = new.target.name;
    this.reason = reason ?? new.target.reason;
  }
}

/** A field is malformed or past its limit. `details.field` names it. */
export class InvalidArgument extends SandyardError {
  static override readonly reason = "INVALID_ARGUMENT";

  static at(field: string, problem: string): InvalidArgument {
    return new InvalidArgument(`${field}: ${problem}`, { field });
  }
}

/** There is no such resource, or it is another tenant's. */
export class NotFound extends SandyardError {
  static override readonly reason: string = "NOT_FOUND";
}

/** A path does not exist in the sandbox. `details.errno` is the Linux name, as for every file error. */
export class FileNotFound extends NotFound {
  static override readonly reason = "FILE_NOT_FOUND";
}

/** A name or path is taken, or an id was used before for another request. */
export class AlreadyExists extends SandyardError {
  static override readonly reason = "ALREADY_EXISTS";
}

/** The token is missing, unknown, expired or revoked. */
export class Unauthenticated extends SandyardError {
  static override readonly reason = "UNAUTHENTICATED";
}

/** The token, the operator's policy or a file's permissions forbid this. */
export class PermissionDenied extends SandyardError {
  static override readonly reason = "PERMISSION_DENIED";
}

/** The request is well formed, but things are not in a state that allows it. */
export class FailedPrecondition extends SandyardError {
  static override readonly reason: string = "FAILED_PRECONDITION";
}

/** No provider enforces or offers what the request needs. */
export class Unsupported extends FailedPrecondition {
  static override readonly reason = "UNSUPPORTED";
}

/** The sandbox is stopped, failed or deleted. */
export class SandboxNotRunning extends FailedPrecondition {
  static override readonly reason = "SANDBOX_NOT_RUNNING";
}

/** An image is missing, forbidden, corrupt or for another machine. */
export class ImageError extends FailedPrecondition {
  static override readonly reason = "IMAGE_ERROR";
}

/** An agent crashed, never listened or answered badly. */
export class AgentError extends FailedPrecondition {
  static override readonly reason = "AGENT_ERROR";
}

/** Something changed meanwhile. Read it again before retrying. */
export class Aborted extends SandyardError {
  static override readonly reason = "ABORTED";
}

/** An offset lies beyond what exists. */
export class OutOfRange extends SandyardError {
  static override readonly reason = "OUT_OF_RANGE";
}

/** The server, a quota or a disk is full. */
export class ResourceExhausted extends SandyardError {
  static override readonly reason = "RESOURCE_EXHAUSTED";
}

/** Stored data is corrupt or gone. */
export class DataLoss extends SandyardError {
  static override readonly reason = "DATA_LOSS";
}

/** The wait is over. The work itself may still go on. */
export class DeadlineExceeded extends SandyardError {
  static override readonly reason = "DEADLINE_EXCEEDED";
}

/** The server or something behind it cannot be reached. A retry may work. */
export class Unavailable extends SandyardError {
  static override readonly reason: string = "UNAVAILABLE";
}

/** A provider's daemon, cluster or vendor failed. */
export class ProviderError extends Unavailable {
  static override readonly reason = "PROVIDER_ERROR";
}

/** The sandbox's guest could not be reached, stalled or sent nonsense. */
export class GuestError extends Unavailable {
  static override readonly reason = "GUEST_ERROR";
}
