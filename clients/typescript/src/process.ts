import type { CapOptions } from "./command.js";
import { FailedPrecondition } from "./errors.js";
import { SandboxService } from "./gen/sandyard/v1/sandbox_service_pb.js";
import { type Bytes, present, split, whole } from "./messages.js";
import type { OutputReader } from "./output.js";
import { type Chunk, makeResult, type Result, type StreamName } from "./result.js";
import type { Abortable, Transport } from "./transport.js";

export const SIGKILL = 9;

/** How a command's input begins: `inline` went with the request, and `rest` is still to send. */
export interface InputPlan {
  inline: Uint8Array;
  rest?: Uint8Array;
  keepOpen: boolean;
}

/** A command that has started. It has one reader at a time; `Sandbox.attach` gives another. */
export class Process {
  readonly #rpc: Transport;
  readonly #reader: OutputReader;
  readonly #target: { sandbox: string; processId: string };
  readonly #kept = { stdout: [] as Buffer[], stderr: [] as Buffer[] };
  readonly #sizes = { stdout: 0, stderr: 0 };
  readonly #dropped = { stdout: 0, stderr: 0 };
  readonly #feeding = new AbortController();
  #input: InputPlan | undefined;
  #stdinOpen: boolean;
  #stdinOffset: bigint | undefined;
  #writes: Promise<unknown> = Promise.resolve();
  #feedFailure: unknown;

  constructor(rpc: Transport, reader: OutputReader, input?: InputPlan) {
    this.#rpc = rpc;
    this.#reader = reader;
    this.#target = { sandbox: reader.position.sandbox, processId: reader.position.processId };
    this.#input = input;
    this.#stdinOpen = input?.keepOpen ?? true;
    this.#stdinOffset = input && BigInt(input.inline.length);
    if (!input?.rest) return;
    this.#send(input.rest, !input.keepOpen, this.#feeding.signal).catch(async (error) => {
      if (reader.result) return;
      // The command must not take part of its input for the whole, nor wait for the rest.
      this.#feedFailure = error;
      await rpc.undo(SandboxService.method.signalProcess, { ...this.#target, signal: SIGKILL });
    });
  }

  get id(): string {
    return this.#target.processId;
  }

  /** How much has been read, for a later `attach`. */
  get offsets(): Record<StreamName, number> {
    const { stdoutOffset, stderrOffset } = this.#reader.position;
    return { stdout: Number(stdoutOffset), stderr: Number(stderrOffset) };
  }

  /** Yields output until the command ends. After an abort or a break it goes on, and nothing is missed. */
  async *output({ signal }: Abortable = {}): AsyncGenerator<Chunk, void> {
    try {
      while (!this.#reader.result) {
        if (this.#reader.allowance.retried) await this.#repeatInlineInput(signal);
        const chunk = await this.#reader.step(signal);
        if (!chunk) continue;
        this.#dropped[chunk.stream] += chunk.missing;
        yield chunk;
      }
    } finally {
      this.detach();
    }
    this.#feeding.abort();
    if (this.#feedFailure) throw this.#feedFailure;
  }

  [Symbol.asyncIterator](): AsyncGenerator<Chunk, void> {
    return this.output();
  }

  /** Waits for the end. The result holds the output that iteration has not taken. */
  async wait({ signal, maxOutputBytes = Number.MAX_SAFE_INTEGER }: CapOptions = {}): Promise<Result> {
    whole(maxOutputBytes, "maxOutputBytes");
    for await (const { stream, data } of this.output({ signal })) {
      const kept = data.subarray(0, Math.max(maxOutputBytes - this.#sizes[stream], 0));
      if (kept.length) this.#kept[stream].push(kept);
      this.#sizes[stream] += kept.length;
      this.#dropped[stream] += data.length - kept.length;
    }
    return makeResult(present(this.#reader.result), {
      stdout: Buffer.concat(this.#kept.stdout),
      stderr: Buffer.concat(this.#kept.stderr),
      dropped: { ...this.#dropped },
    });
  }

  /** Gives input to a command that has `keepStdinOpen`. It waits while the command does not read. */
  async write(data: Bytes, { signal }: Abortable = {}): Promise<void> {
    if (!this.#stdinOpen)
      throw new FailedPrecondition("the command's input is closed; spawn it with keepStdinOpen");
    await this.#send(data, false, signal);
  }

  async closeStdin({ signal }: Abortable = {}): Promise<void> {
    if (this.#stdinOpen) await this.#send("", true, signal);
    this.#stdinOpen = false;
  }

  /** Sends a Linux signal to the command's process group. SIGKILL, the default, reaches every descendant. */
  async kill(number = SIGKILL, { signal }: Abortable = {}): Promise<void> {
    const options = { signal, urgent: true, repeatable: number === SIGKILL };
    await this.#rpc.call(SandboxService.method.signalProcess, { ...this.#target, signal: number }, options);
  }

  async resize(size: { rows: number; columns: number }, { signal }: Abortable = {}): Promise<void> {
    await this.#rpc.call(
      SandboxService.method.resizeTerminal,
      { ...this.#target, size },
      { signal, repeatable: true },
    );
  }

  /** Stops reading, so that the command never waits for this handle. Reading again resumes. */
  detach(): void {
    this.#reader.disconnect();
  }

  /** The server may have died between starting the command and handing over its input. */
  async #repeatInlineInput(signal: AbortSignal | undefined): Promise<void> {
    if (!this.#input?.inline.length) return;
    const input = { offset: 0n, data: this.#input.inline, close: !this.#input.keepOpen };
    const options = { signal, allowance: this.#reader.allowance };
    await this.#rpc
      .call(SandboxService.method.writeStdin, { ...this.#target, input }, options)
      .catch((error) => {
        if (!(error instanceof FailedPrecondition)) throw error;
      });
    this.#input = undefined;
  }

  #send(content: Bytes, close: boolean, signal: AbortSignal | undefined): Promise<void> {
    const write = async (input: { offset?: bigint; data?: Uint8Array; close?: boolean }) => {
      const allowance = this.#rpc.allowance(true);
      // Input belongs to a stream that is under way, and is as patient as that.
      allowance.answered();
      const request = { ...this.#target, input };
      return (await this.#rpc.call(SandboxService.method.writeStdin, request, { signal, allowance }))
        .stdinOffset;
    };
    const sent = this.#writes.then(async () => {
      for (const piece of [...[...split(content)].map((data) => ({ data })), ...(close ? [{ close }] : [])]) {
        if (this.#reader.result) return;
        // After an attach or a failed write, only the server knows how far the input has come.
        const offset = this.#stdinOffset ?? (await write({}));
        this.#stdinOffset = undefined;
        this.#stdinOffset = await write({ offset, ...piece });
      }
    });
    this.#writes = sent.catch(() => {});
    return sent;
  }
}
