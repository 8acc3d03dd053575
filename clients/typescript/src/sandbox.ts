import { randomUUID } from "node:crypto";
import { create } from "@bufbuild/protobuf";
import { type CapOptions, type CommandLine, type CommandOptions, makeCommand } from "./command.js";
import { Aborted, NotFound } from "./errors.js";
import { Files } from "./files.js";
import { Capability } from "./gen/sandyard/v1/provider_pb.js";
import type { Sandbox as SandboxInfo } from "./gen/sandyard/v1/sandbox_pb.js";
import { AttachProcessRequestSchema, SandboxService } from "./gen/sandyard/v1/sandbox_service_pb.js";
import { type Snapshot, type SnapshotScope, SnapshotService } from "./gen/sandyard/v1/snapshot_service_pb.js";
import { asBytes, present, whole } from "./messages.js";
import { OutputReader } from "./output.js";
import { type InputPlan, Process, SIGKILL } from "./process.js";
import type { Result } from "./result.js";
import type { Abortable, Transport } from "./transport.js";

export interface SnapshotOptions extends Abortable {
  scope?: SnapshotScope;
  labels?: Record<string, string>;
  requestId?: string;
}

/** Input that fits any pipe goes with the request, and saves a call. */
const INLINE_BYTES = 4096;
const { method } = SandboxService;

/** A sandbox. `await using` deletes it only if this handle made it. */
export class Sandbox {
  readonly files: Files;
  readonly #rpc: Transport;
  readonly #owned: boolean;

  constructor(
    rpc: Transport,
    /** The record, as of this handle's last call that returned it. */
    public info: SandboxInfo,
    owned = false,
  ) {
    this.#rpc = rpc;
    this.#owned = owned;
    this.files = new Files(rpc, info.id);
  }

  get id(): string {
    return this.info.id;
  }

  /** Runs a command to its end and returns all its output. Aborting the call kills the command. */
  async exec(
    line: CommandLine,
    { maxOutputBytes, ...options }: CommandOptions & CapOptions = {},
  ): Promise<Result> {
    whole(maxOutputBytes ?? 0, "maxOutputBytes");
    const process = await this.spawn(line, options);
    try {
      return await process.wait({ signal: options.signal, maxOutputBytes });
    } catch (error) {
      await this.#abandon(process.id);
      throw error;
    }
  }

  /** Starts a command and returns at once. It outlives this client; `signal` covers only its start. */
  async spawn(
    line: CommandLine,
    { keepStdinOpen = false, ...options }: CommandOptions & { keepStdinOpen?: boolean } = {},
  ): Promise<Process> {
    const { signal, processId = randomUUID() } = options;
    signal?.throwIfAborted();
    const input = this.#planInput(asBytes(options.stdin ?? ""), keepStdinOpen);
    for (;;) {
      const position = { sandbox: this.id, processId, generation: this.info.generation };
      const start = {
        ...position,
        command: makeCommand(line, options),
        stdin: input.inline,
        keepStdinOpen: keepStdinOpen || input.rest !== undefined,
      };
      const reader = new OutputReader(this.#rpc, create(AttachProcessRequestSchema, position), start);
      try {
        await reader.open(signal);
        return new Process(this.#rpc, reader, input);
      } catch (error) {
        if (signal?.aborted) await this.#abandon(processId);
        // A refusal of the very first attempt only means that the sandbox was restarted before it.
        if (!(error instanceof Aborted) || reader.allowance.maybeDelivered) throw error;
        if ((await this.refresh({ signal })).generation === position.generation) throw error;
      }
    }
  }

  /** Reads a running or ended command from the given offsets. */
  async attach(
    processId: string,
    { signal, stdout = 0, stderr = 0 }: Abortable & { stdout?: number; stderr?: number } = {},
  ): Promise<Process> {
    const position = create(AttachProcessRequestSchema, {
      sandbox: this.id,
      processId,
      stdoutOffset: whole(stdout, "stdout"),
      stderrOffset: whole(stderr, "stderr"),
    });
    const reader = new OutputReader(this.#rpc, position);
    await reader.open(signal);
    return new Process(this.#rpc, reader);
  }

  /** Saves the files. `create({ snapshot: id })` restores them, and `skipped` lists what was left out. */
  async snapshot({ signal, requestId = randomUUID(), ...fields }: SnapshotOptions = {}): Promise<Snapshot> {
    const request = { ...fields, sandbox: this.id, requestId };
    const reply = await this.#rpc.call(SnapshotService.method.createSnapshot, request, {
      signal,
      repeatable: true,
    });
    return present(reply.snapshot);
  }

  /** Makes independent copies of the files as they are now, each in a running sandbox. */
  async fork(
    count = 1,
    { signal, requestId = randomUUID(), ...fields }: SnapshotOptions = {},
  ): Promise<Sandbox[]> {
    if (count === 0) return []; // The protocol takes zero for one.
    const request = { ...fields, sandbox: this.id, count, requestId };
    const reply = await this.#rpc.call(SnapshotService.method.forkSandbox, request, {
      signal,
      repeatable: true,
    });
    if (reply.skipped.length) process.emitWarning(`these could not be copied: ${reply.skipped.join("; ")}`);
    return reply.sandboxes.map((info) => new Sandbox(this.#rpc, info, true));
  }

  refresh({ signal }: Abortable = {}): Promise<SandboxInfo> {
    return this.#keep(this.#rpc.call(method.getSandbox, { sandbox: this.id }, { signal, repeatable: true }));
  }

  /** Ends every process and keeps the files. */
  stop({ signal }: Abortable = {}): Promise<SandboxInfo> {
    return this.#keep(
      this.#rpc.call(method.stopSandbox, { sandbox: this.id }, { signal, repeatable: true, urgent: true }),
    );
  }

  start({ signal }: Abortable = {}): Promise<SandboxInfo> {
    return this.#keep(
      this.#rpc.call(method.startSandbox, { sandbox: this.id }, { signal, repeatable: true }),
    );
  }

  /** Ends every process and removes the files. */
  delete({ signal }: Abortable = {}): Promise<SandboxInfo> {
    const target = { case: "sandbox", value: this.id } as const;
    return this.#keep(
      this.#rpc.call(method.deleteSandbox, { target }, { signal, repeatable: true, urgent: true }),
    );
  }

  async [Symbol.asyncDispose](): Promise<void> {
    try {
      if (this.#owned) await this.delete();
    } catch (error) {
      if (!(error instanceof NotFound)) throw error;
    }
  }

  async #keep(reply: Promise<{ sandbox?: SandboxInfo }>): Promise<SandboxInfo> {
    this.info = present((await reply).sandbox);
    return this.info;
  }

  #planInput(stdin: Uint8Array, keepOpen: boolean): InputPlan {
    const takesLaterInput = this.info.enforced?.capabilities.includes(Capability.STDIN);
    if (stdin.length <= INLINE_BYTES || !takesLaterInput) return { inline: stdin, keepOpen };
    return { inline: new Uint8Array(), rest: stdin, keepOpen };
  }

  async #abandon(processId: string): Promise<void> {
    await this.#rpc.undo(method.signalProcess, { sandbox: this.id, processId, signal: SIGKILL });
  }
}
