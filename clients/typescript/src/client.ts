import { randomUUID } from "node:crypto";
import type { MessageInitShape } from "@bufbuild/protobuf";
import { Agents } from "./agents.js";
import { type CapOptions, type CommandLine, type CommandOptions, makeCommand } from "./command.js";
import type { ClientOptions } from "./endpoint.js";
import { SandboxNotRunning } from "./errors.js";
import { type SandboxSpecSchema, SandboxState } from "./gen/sandyard/v1/sandbox_pb.js";
import { SandboxService } from "./gen/sandyard/v1/sandbox_service_pb.js";
import type { ManifestSchema } from "./gen/sandyard/v1/workspace_pb.js";
import { asBytes, present } from "./messages.js";
import { makeResult, type Result } from "./result.js";
import { Sandbox } from "./sandbox.js";
import { Snapshots } from "./snapshots.js";
import { type Abortable, Transport } from "./transport.js";

export type SandboxSpec = MessageInitShape<typeof SandboxSpecSchema>;

export interface CreateOptions extends Abortable {
  /** A repeat with the same id returns the same sandbox. Without one, an abort deletes what was made. */
  requestId?: string;
  manifest?: MessageInitShape<typeof ManifestSchema>;
}

const { method } = SandboxService;

/** A client of one server. It connects at its first call, and closing it leaves sandboxes running. */
export class Client {
  /** For calls that have no method here. */
  readonly rpc: Transport;
  readonly snapshots: Snapshots;
  readonly agents: Agents;

  constructor(options: ClientOptions = {}) {
    this.rpc = new Transport(options);
    this.snapshots = new Snapshots(this.rpc);
    this.agents = new Agents(this.rpc);
  }

  /** Makes a sandbox and returns once it is ready. */
  async create(
    spec: SandboxSpec = {},
    { signal, requestId, ...fields }: CreateOptions = {},
  ): Promise<Sandbox> {
    signal?.throwIfAborted();
    const request = { ...fields, spec, requestId: requestId || randomUUID() };
    const reply = await this.rpc
      .call(method.createSandbox, request, { signal, repeatable: true })
      .catch(async (error) => {
        // The caller's own id may name a sandbox that is in use, or that it means to ask for again.
        if (signal?.aborted && !requestId) await this.#undoCreate(request.requestId);
        throw error;
      });
    const info = present(reply.sandbox);
    if (!requestId && [SandboxState.DELETING, SandboxState.DELETED].includes(info.state)) {
      // A retry found that the attempt whose reply was lost had failed.
      throw new SandboxNotRunning(`sandbox ${info.id} could not be made: ${info.ending?.message}`);
    }
    return new Sandbox(this.rpc, info, true);
  }

  /** A sandbox, by id or name. */
  async get(sandbox: string, { signal }: Abortable = {}): Promise<Sandbox> {
    const reply = await this.rpc.call(method.getSandbox, { sandbox }, { signal, repeatable: true });
    return new Sandbox(this.rpc, present(reply.sandbox));
  }

  /** The sandboxes that have all these labels, newest first. */
  async list({
    signal,
    ...filter
  }: Abortable & { labels?: Record<string, string>; states?: SandboxState[] } = {}): Promise<Sandbox[]> {
    const found = [];
    for await (const page of this.rpc.pages(method.listSandboxes, filter, { signal }))
      found.push(...page.sandboxes);
    return found.map((info) => new Sandbox(this.rpc, info));
  }

  /** Runs a command in a throw-away sandbox. Each stream is cut at 1 MiB by default. */
  async run(
    line: CommandLine,
    { spec = {}, maxOutputBytes, ...options }: CommandOptions & CapOptions & { spec?: SandboxSpec } = {},
  ): Promise<Result> {
    const { signal, stdin = "", processId = randomUUID() } = options;
    signal?.throwIfAborted();
    const target = { case: "spec", value: spec } as const;
    const request = {
      target,
      processId,
      maxOutputBytes,
      command: makeCommand(line, options),
      stdin: asBytes(stdin),
    };
    const reply = await this.rpc
      .call(method.run, request, { signal, repeatable: true })
      .catch(async (error) => {
        if (signal?.aborted) await this.#undoCreate(processId);
        throw error;
      });
    return makeResult(present(reply.result), {
      stdout: Buffer.from(reply.stdout),
      stderr: Buffer.from(reply.stderr),
      dropped: { stdout: Number(reply.stdoutDropped), stderr: Number(reply.stderrDropped) },
    });
  }

  close(): void {
    this.rpc.close();
  }

  [Symbol.dispose](): void {
    this.close();
  }

  #undoCreate(value: string): Promise<void> {
    return this.rpc.undo(method.deleteSandbox, { target: { case: "createRequestId", value } });
  }
}
