// Reads a command's events across as many connections as it takes.

import type { MessageInitShape } from "@bufbuild/protobuf";
import { Unavailable } from "./errors.js";
import { OutputStream, type ProcessEvent, type ProcessResult } from "./gen/sandyard/v1/process_pb.js";
import {
  type AttachProcessRequest,
  type ExecRequestSchema,
  SandboxService,
} from "./gen/sandyard/v1/sandbox_service_pb.js";
import type { Chunk } from "./result.js";
import type { Allowance } from "./retry.js";
import type { Transport } from "./transport.js";

/**
 * Repeats Exec only until the command is known to have started, and attaches from then on.
 * A sandbox forgets old commands, so a late Exec could run one again, where an attach fails.
 */
export class OutputReader {
  readonly allowance: Allowance;
  started = false;
  result: ProcessResult | undefined;
  #link: { replies: AsyncIterator<{ event?: ProcessEvent }, void>; ending: AbortController } | undefined;

  constructor(
    private readonly rpc: Transport,
    readonly position: AttachProcessRequest,
    private start?: MessageInitShape<typeof ExecRequestSchema>,
  ) {
    this.allowance = rpc.allowance(true);
  }

  disconnect(): void {
    this.#link?.ending.abort();
    this.#link = undefined;
  }

  async open(signal: AbortSignal | undefined): Promise<void> {
    while (!this.started && !this.result) await this.step(signal);
  }

  /** Takes one event, or recovers from one failure. Returns the output, if that is what came. */
  async step(signal: AbortSignal | undefined): Promise<Chunk | undefined> {
    const { processId } = this.position;
    const disconnect = () => this.disconnect();
    this.#link ??= this.#connect();
    const { replies, ending } = this.#link;
    signal?.addEventListener("abort", disconnect);
    try {
      signal?.throwIfAborted();
      const reply = await replies.next();
      if (reply.done) throw new Unavailable(`the stream of process ${processId} ended with no result`);
      const chunk = reply.value.event && this.#take(reply.value.event);
      // Reading the status lets the call end well, and not as a cancelled one.
      if (this.result) await replies.next().then(disconnect, disconnect);
      return chunk;
    } catch (failure) {
      const detached = ending.signal.aborted && !signal?.aborted;
      disconnect();
      if (detached) return undefined;
      await this.rpc.recover(this.allowance, failure, signal).catch((error) => {
        if (error instanceof Unavailable) error.details.process_id = processId;
        throw error;
      });
      return undefined;
    } finally {
      signal?.removeEventListener("abort", disconnect);
    }
  }

  #connect() {
    const ending = new AbortController();
    const replies = this.start
      ? this.rpc.attempt(SandboxService.method.exec, this.start, ending.signal)
      : this.rpc.attempt(SandboxService.method.attachProcess, this.position, ending.signal);
    return { replies, ending };
  }

  #take({ event }: ProcessEvent): Chunk | undefined {
    if (event.case === "started") {
      this.started = true;
      this.start = undefined;
      this.position.generation = event.value.generation || this.position.generation;
      this.allowance.answered();
      return undefined;
    }
    this.allowance.progress();
    if (event.case === "result") this.result = event.value;
    if (event.case !== "output" && event.case !== "gap") return undefined;
    const stream = event.value.stream === OutputStream.STDERR ? "stderr" : "stdout";
    const data = Buffer.from(event.case === "output" ? event.value.data : []);
    const missing = event.case === "gap" ? Number(event.value.size) : 0;
    this.position[`${stream}Offset`] = event.value.offset + BigInt(data.length + missing);
    return { stream, data, offset: Number(event.value.offset), missing };
  }
}
