import { randomUUID } from "node:crypto";
import type { MessageInitShape } from "@bufbuild/protobuf";
import { InvalidArgument, Unavailable } from "./errors.js";
import { defaultName, pack } from "./folder.js";
import type {
  AgentEvent,
  AgentPartSchema,
  AgentTask,
  SendAgentMessageResponse,
} from "./gen/sandyard/v1/agent_message_pb.js";
import type { AgentInstance, FileSetSchema } from "./gen/sandyard/v1/agent_pb.js";
import { AgentService, type DeployAgentRequestSchema } from "./gen/sandyard/v1/agent_service_pb.js";
import { duration, PIECE_BYTES, present } from "./messages.js";
import type { Abortable, Transport } from "./transport.js";
import { upload } from "./upload.js";

type DeployFields = Exclude<MessageInitShape<typeof DeployAgentRequestSchema>, { $typeName: string }>;

export interface DeployOptions extends DeployFields, Abortable {
  /** A local folder with an `agent.toml` or a `Dockerfile`, in place of `source`. */
  folder?: string;
  /** Gets each step as text, and the output of the set-up as bytes. */
  onProgress?: (step: string | Uint8Array) => void;
}

/** Text, or parts of any kind. */
export type Content = string | MessageInitShape<typeof AgentPartSchema>[];

export interface MessageOptions extends Abortable {
  /** The conversation that it belongs to. */
  contextId?: string;
  /** A task that waits for input. */
  taskId?: string;
  /** While the server runs, it never sends the same id twice. */
  id?: string;
  /** Throws DeadlineExceeded after this long. The task goes on. */
  timeoutMs?: number;
}

const { method } = AgentService;

export class Agents {
  constructor(private readonly rpc: Transport) {}

  /** Starts an agent, and returns once its card answers. */
  async deploy({ folder, onProgress, signal, ...fields }: DeployOptions): Promise<Agent> {
    if ((folder === undefined) === (fields.source === undefined)) {
      throw InvalidArgument.at("folder", "give one of `folder` and `source`");
    }
    const request = { ...fields, requestId: fields.requestId || randomUUID() };
    if (folder !== undefined) {
      const value = { folder: await this.#send(folder, signal), defaultName: defaultName(folder) };
      request.source = { case: "put", value };
    }
    let instance: AgentInstance | undefined;
    for await (const { event } of this.rpc.stream(method.deployAgent, request, {
      signal,
      repeatable: true,
    })) {
      if (event.case === "instance") instance = event.value;
      if (event.case === "progress" || event.case === "output") onProgress?.(event.value);
    }
    if (!instance) throw new Unavailable("the deploy ended without an instance");
    return new Agent(this.rpc, instance, true);
  }

  /** An instance, by id or name. */
  async get(instance: string, { signal }: Abortable = {}): Promise<Agent> {
    const reply = await this.rpc.call(method.getAgentInstance, { instance }, { signal, repeatable: true });
    return new Agent(this.rpc, present(reply.instance));
  }

  /** A small folder goes in the request, and a large one is uploaded as it is packed. */
  async #send(
    folder: string,
    signal: AbortSignal | undefined,
  ): Promise<MessageInitShape<typeof FileSetSchema>> {
    const archive = pack(folder);
    const start: Uint8Array[] = [];
    for (let size = 0; size <= PIECE_BYTES; ) {
      const piece = await archive.next();
      if (piece.done) return { tar: Buffer.concat(start) };
      start.push(piece.value);
      size += piece.value.length;
    }
    async function* all() {
      yield Buffer.concat(start);
      yield* archive;
    }
    const { event } = await upload(
      this.rpc,
      method.uploadAgentObject,
      { step: { case: "header", value: {} } },
      all(),
      { signal },
    );
    return { objectId: present(event.case === "object" ? event.value.id : undefined) };
  }
}

/** A deployed agent. `await using` deletes it only if this handle deployed it. */
export class Agent {
  readonly #rpc: Transport;
  readonly #owned: boolean;

  constructor(
    rpc: Transport,
    readonly info: AgentInstance,
    owned = false,
  ) {
    this.#rpc = rpc;
    this.#owned = owned;
  }

  get id(): string {
    return this.info.id;
  }

  /**
   * Sends a message and waits until its task has ended or needs input. A server that restarts forgets
   * message ids, so after a drop only the caller can decide to send it again.
   */
  async send(
    content: Content,
    { signal, ...options }: MessageOptions = {},
  ): Promise<SendAgentMessageResponse> {
    return this.#rpc.call(method.sendAgentMessage, this.#request(content, options), { signal });
  }

  /** Sends a message and yields each update. After a drop, `attach` picks the task up again. */
  async *stream(
    content: Content,
    { signal, ...options }: MessageOptions = {},
  ): AsyncGenerator<AgentEvent["event"], void> {
    yield* updates(this.#rpc.stream(method.streamAgentMessage, this.#request(content, options), { signal }));
  }

  /** Yields the whole task, then its updates until it has ended or needs input. */
  attach(taskId: string, { signal }: Abortable = {}): AsyncGenerator<AgentEvent["event"], void> {
    return updates(
      this.#rpc.stream(method.attachAgentTask, { instance: this.id, taskId }, { signal, repeatable: true }),
    );
  }

  async cancel(taskId: string, { signal }: Abortable = {}): Promise<AgentTask> {
    const request = { instance: this.id, taskId };
    return present(
      (await this.#rpc.call(method.cancelAgentTask, request, { signal, repeatable: true })).task,
    );
  }

  /** Ends the agent, and deletes its sandbox unless that is borrowed. A repeat succeeds. */
  async delete({ signal }: Abortable = {}): Promise<void> {
    await this.#rpc.call(
      method.deleteAgentInstance,
      { instance: this.id, allowMissing: true },
      { signal, repeatable: true },
    );
  }

  async [Symbol.asyncDispose](): Promise<void> {
    if (this.#owned) await this.delete();
  }

  #request(content: Content, { timeoutMs, ...ids }: Omit<MessageOptions, "signal">) {
    const parts =
      typeof content === "string" ? [{ content: { case: "text", value: content } as const }] : content;
    return { instance: this.id, message: { ...ids, parts }, timeout: duration(timeoutMs, "timeoutMs") };
  }
}

async function* updates(
  replies: AsyncIterable<{ event?: AgentEvent }>,
): AsyncGenerator<AgentEvent["event"], void> {
  for await (const { event } of replies) {
    if (event && event.event.case !== "heartbeat") yield event.event;
  }
}
