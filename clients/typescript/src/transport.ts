// Calls to one server, with its token, retries and typed errors.

import type { EventEmitter } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import {
  type DescMessage,
  type DescMethod,
  type DescMethodBiDiStreaming,
  type DescMethodServerStreaming,
  type DescMethodUnary,
  fromBinary,
  type MessageInitShape,
  type MessageShape,
} from "@bufbuild/protobuf";
import { Client, type ClientDuplexStream, connectivityState, status } from "@grpc/grpc-js";
import { type ClientOptions, type Endpoint, resolveEndpoint } from "./endpoint.js";
import { FailedPrecondition, NotFound, SandyardError } from "./errors.js";
import { duration, encode } from "./messages.js";
import { Allowance, type Patience } from "./retry.js";
import { type Failure, isFailure, translate } from "./status.js";

export interface Abortable {
  /** Ends the call, which then throws the signal's reason. */
  signal?: AbortSignal;
}

export interface CallOptions extends Abortable {
  /** Whether the request may be sent twice. Otherwise it is retried only if it never left. */
  repeatable?: boolean;
  /** Uses a connection of its own, so that a kill or delete never queues behind streams. */
  urgent?: boolean;
  allowance?: Allowance;
}

type Call = EventEmitter & { cancel(): void };

const HANDSHAKE_MS = 5_000;
const CLEAN_UP_MS = 10_000;
const unchanged = (bytes: Buffer) => bytes;

/** The way to any RPC: `call(SomeService.method.someMethod, request)`. */
export class Transport {
  readonly #endpoint: Endpoint;
  readonly #patience: Patience;
  readonly #clients = new Map<boolean, Client>();
  readonly #calls = new Set<Call>();
  #nextPatience: Patience;
  #closed = false;

  constructor(options: ClientOptions) {
    const { connectTimeoutMs, reconnectTimeoutMs: reconnectMs = 60_000 } = options;
    duration(connectTimeoutMs, "connectTimeoutMs");
    duration(reconnectMs, "reconnectTimeoutMs");
    this.#endpoint = resolveEndpoint(options);
    this.#patience = { connectMs: connectTimeoutMs ?? 3_000, reconnectMs };
    // A server that is absent from the first call on is more likely a mistake than a restart.
    this.#nextPatience = { connectMs: connectTimeoutMs ?? 0, reconnectMs };
  }

  get address(): string {
    return this.#endpoint.address;
  }

  allowance(repeatable: boolean): Allowance {
    const patience = this.#nextPatience;
    this.#nextPatience = this.#patience;
    return new Allowance(patience, repeatable);
  }

  async call<In extends DescMessage, Out extends DescMessage>(
    method: DescMethodUnary<In, Out>,
    request: MessageInitShape<In>,
    { signal, repeatable = false, urgent = false, allowance = this.allowance(repeatable) }: CallOptions = {},
  ): Promise<MessageShape<Out>> {
    const bytes = encode(method.input, request);
    for (;;) {
      try {
        const client = await this.#connect(urgent, signal);
        return await new Promise((resolve, reject) => {
          const call = client.makeUnaryRequest(
            ...route(method, method.output),
            bytes,
            this.#endpoint.metadata,
            (error, reply) => (reply ? resolve(reply) : reject(error)),
          );
          this.#own(call, signal);
        });
      } catch (failure) {
        await this.recover(allowance, failure, signal);
      }
    }
  }

  /** Yields replies. A `repeatable` stream sends `request` again after a drop, so keep its offset up to date. */
  async *stream<In extends DescMessage, Out extends DescMessage>(
    method: DescMethodServerStreaming<In, Out>,
    request: MessageInitShape<In>,
    { signal, repeatable = false }: CallOptions = {},
  ): AsyncGenerator<MessageShape<Out>, void> {
    const allowance = this.allowance(repeatable);
    for (;;) {
      try {
        for await (const reply of this.attempt(method, request, signal)) {
          allowance.answered();
          allowance.progress();
          yield reply;
        }
        return;
      } catch (failure) {
        await this.recover(allowance, failure, signal);
      }
    }
  }

  /** One attempt at a stream. It throws gRPC's own errors. */
  async *attempt<In extends DescMessage, Out extends DescMessage>(
    method: DescMethodServerStreaming<In, Out>,
    request: MessageInitShape<In>,
    signal?: AbortSignal,
  ): AsyncGenerator<MessageShape<Out>, void> {
    const bytes = encode(method.input, request);
    const client = await this.#connect(false, signal);
    const call = client.makeServerStreamRequest(
      ...route(method, method.output),
      bytes,
      this.#endpoint.metadata,
    );
    this.#own(call, signal);
    try {
      for await (const reply of call) {
        signal?.throwIfAborted();
        yield reply;
      }
    } finally {
      call.cancel();
    }
  }

  /** Opens a stream that goes both ways, once. It throws gRPC's own errors. */
  async duplex<In extends DescMessage, Out extends DescMessage>(
    method: DescMethodBiDiStreaming<In, Out>,
    { signal }: Abortable = {},
  ): Promise<ClientDuplexStream<MessageInitShape<In>, MessageShape<Out>>> {
    const client = await this.#connect(false, signal);
    const [path, , decode] = route(method, method.output);
    const serialize = (request: MessageInitShape<In>) => encode(method.input, request);
    const call = client.makeBidiStreamRequest(path, serialize, decode, this.#endpoint.metadata);
    this.#own(call, signal);
    return call;
  }

  async *pages<In extends DescMessage, Out extends DescMessage>(
    method: DescMethodUnary<In, Out>,
    request: MessageInitShape<In>,
    { signal }: Abortable = {},
  ): AsyncGenerator<MessageShape<Out>, void> {
    let pageToken = "";
    do {
      const page = await this.call(method, { ...request, pageToken }, { signal, repeatable: true });
      yield page;
      pageToken = "nextPageToken" in page ? String(page.nextPageToken) : "";
    } while (pageToken);
  }

  /** Makes a call on the way out of a failure: briefly, and hiding no error. */
  async undo<In extends DescMessage>(
    method: DescMethodUnary<In>,
    request: MessageInitShape<In>,
  ): Promise<void> {
    const allowance = new Allowance({ connectMs: 1_000, reconnectMs: 1_000 }, true);
    const options = { urgent: true, allowance, signal: AbortSignal.timeout(CLEAN_UP_MS) };
    await this.call(method, request, options).catch(async (error) => {
      if (!(error instanceof NotFound)) return;
      // It travels on another connection, and may have overtaken the call that it undoes.
      await sleep(250);
      await this.call(method, request, options).catch(() => {});
    });
  }

  /** Waits until the next attempt is due, or throws the typed error. */
  async recover(allowance: Allowance, failure: unknown, signal?: AbortSignal): Promise<void> {
    signal?.throwIfAborted();
    if (failure instanceof SandyardError || !isFailure(failure)) throw failure;
    this.#checkOpen();
    const pauseMs = allowance.pauseAfter(failure);
    if (pauseMs === undefined) throw translate(failure, this.address);
    await sleep(pauseMs, undefined, { signal }).catch(() => signal?.throwIfAborted());
  }

  close(): void {
    this.#closed = true;
    for (const call of this.#calls) call.cancel();
    for (const client of this.#clients.values()) client.close();
    this.#clients.clear();
  }

  #checkOpen(): void {
    if (this.#closed) throw new FailedPrecondition("this client has been closed");
  }

  #own(call: Call, signal: AbortSignal | undefined): void {
    const cancel = () => call.cancel();
    this.#calls.add(call);
    signal?.addEventListener("abort", cancel);
    // A stream that nobody reads any more still reports its cancellation.
    call.on("error", () => {});
    call.on("status", () => {
      this.#calls.delete(call);
      signal?.removeEventListener("abort", cancel);
    });
    if (signal?.aborted || this.#closed) cancel();
  }

  /** grpc-js puts no limit on a handshake, so a host that never answers would hold a call for minutes. */
  async #connect(urgent: boolean, signal: AbortSignal | undefined): Promise<Client> {
    const deadline = Date.now() + HANDSHAKE_MS;
    for (;;) {
      signal?.throwIfAborted();
      this.#checkOpen();
      const { target, credentials, options } = this.#endpoint;
      const client = this.#clients.get(urgent) ?? new Client(target, credentials, options);
      this.#clients.set(urgent, client);
      const channel = client.getChannel();
      const state = channel.getConnectivityState(true);
      if (state === connectivityState.READY || state === connectivityState.TRANSIENT_FAILURE) return client;
      if (Date.now() > deadline) {
        const details = `No connection established. Last error: no answer in ${HANDSHAKE_MS / 1000} s`;
        throw { code: status.UNAVAILABLE, details } satisfies Failure;
      }
      await new Promise((resolve) => channel.watchConnectivityState(state, Date.now() + 100, resolve));
    }
  }
}

function route<Out extends DescMessage>(method: DescMethod, output: Out) {
  const decode = (bytes: Buffer) => fromBinary(output, bytes);
  return [`/${method.parent.typeName}/${method.name}`, unchanged, decode] as const;
}
