// Decides whether, and when, a failed call is tried again.

import { GuestError, Unavailable } from "./errors.js";
import { type Failure, isDropped, sentByServer, wasNeverSent } from "./status.js";

/** A stream that was answered and lasted this long counts as progress, even if it had nothing to say. */
const HEALTHY_MS = 500;

export interface Patience {
  /** How long to keep trying while the server has not got the call. */
  connectMs: number;
  /** How long to keep trying, without progress, once it may have. */
  reconnectMs: number;
}

/** The retries of one call or stream. */
export class Allowance {
  /** Whether an earlier attempt may have reached the server. */
  maybeDelivered = false;
  retried = false;
  #streaming = false;
  #guestFailed = false;
  #answeredAt: number | undefined;
  #failingSince: number | undefined;
  #pauseMs = 10;

  constructor(
    private readonly patience: Patience,
    private readonly repeatable: boolean,
  ) {}

  /** Restores the whole allowance. */
  progress(): void {
    this.#failingSince = undefined;
    this.#pauseMs = 10;
    this.#guestFailed = false;
  }

  /** Notes that this attempt has opened a stream. */
  answered(): void {
    this.#answeredAt ??= performance.now();
    this.#streaming = this.maybeDelivered = true;
  }

  /** How long to wait before the next attempt, or undefined if there is to be none. */
  pauseAfter(failure: Failure): number | undefined {
    const now = performance.now();
    if (this.#answeredAt !== undefined && now - this.#answeredAt > HEALTHY_MS) {
      this.#failingSince = undefined;
      this.#pauseMs = 10;
    }
    this.#answeredAt = undefined;
    this.#failingSince ??= now;
    if (!this.#isWorthRetrying(failure)) return undefined;
    const limit = this.maybeDelivered ? this.patience.reconnectMs : this.patience.connectMs;
    if (now - this.#failingSince >= limit) return undefined;
    this.retried = true;
    this.#pauseMs = Math.min(this.#pauseMs * 2, 500);
    return (this.#pauseMs * (1 + Math.random())) / 2;
  }

  #isWorthRetrying(failure: Failure): boolean {
    const error = sentByServer(failure);
    if (error instanceof GuestError && this.#streaming && !this.#guestFailed) {
      // Either the way into the sandbox broke, or the sandbox died. Asking once more tells which.
      this.#guestFailed = true;
      return this.repeatable;
    }
    // The server ends its streams so when it shuts down.
    if (error) return this.repeatable && this.#streaming && error.reason === Unavailable.reason;
    if (wasNeverSent(failure)) return true;
    if (!isDropped(failure)) return false;
    this.maybeDelivered = true;
    return this.repeatable;
  }
}
