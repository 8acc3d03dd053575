// The test agent again, on the JavaScript SDK. It takes the same words as sdk_agent.py.
import { randomUUID } from "node:crypto";
import { existsSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { AgentCard, Message, Task, TaskArtifactUpdateEvent, TaskStatusUpdateEvent } from "@a2a-js/sdk";
import { AgentEvent, DefaultRequestHandler, InMemoryTaskStore } from "@a2a-js/sdk/server";
import { UserBuilder, agentCardHandler, jsonRpcHandler } from "@a2a-js/sdk/server/express";
import express from "express";

const port = Number(process.env.A2A_PORT);
const contexts = new Map();
const say = (text) => ({ messageId: randomUUID(), role: "ROLE_AGENT", parts: [{ text }] });

function report(bus, taskId, state, text) {
  const status = { state: `TASK_STATE_${state}`, message: text && say(text) };
  const update = TaskStatusUpdateEvent.fromJSON({ taskId, contextId: contexts.get(taskId), status });
  bus.publish(AgentEvent.statusUpdate(update));
}

const executor = {
  async execute({ userMessage, taskId, contextId, task }, bus) {
    let { parts } = Message.toJSON(userMessage);
    const [word, argument] = (parts[0].text ?? "").split(" ");
    if (word === "plain") return bus.publish(AgentEvent.message(Message.fromJSON(say("no task was needed"))));
    contexts.set(taskId, contextId);
    const fresh = Task.fromJSON({ id: taskId, contextId, status: { state: "TASK_STATE_SUBMITTED" } });
    bus.publish(AgentEvent.task(task ? { ...task, status: fresh.status } : fresh));
    if (word === "ask") return report(bus, taskId, "INPUT_REQUIRED", "which one?");
    if (word === "fail") return report(bus, taskId, "FAILED", "it broke");
    if (word === "gate") {
      report(bus, taskId, "WORKING", "halfway");
      while (!existsSync(`/tmp/${argument}`)) await sleep(20);
      parts = [{ text: "finished" }];
    }
    const artifact = { artifactId: randomUUID(), parts };
    bus.publish(AgentEvent.artifactUpdate(TaskArtifactUpdateEvent.fromJSON({ taskId, contextId, artifact })));
    report(bus, taskId, "COMPLETED");
  },
  async cancelTask(taskId, bus) {
    report(bus, taskId, "CANCELED");
  },
};

const card = AgentCard.fromJSON({
  name: "javascript",
  description: "A test agent.",
  version: "1.0.0",
  capabilities: { streaming: true },
  defaultInputModes: ["text/plain"],
  defaultOutputModes: ["text/plain"],
  supportedInterfaces: [{ url: `http://localhost:${port}/rpc`, protocolBinding: "JSONRPC", protocolVersion: "1.0" }],
});
const requestHandler = new DefaultRequestHandler(card, new InMemoryTaskStore(), executor);
express()
  .use("/.well-known/agent-card.json", agentCardHandler({ agentCardProvider: requestHandler }))
  .use("/rpc", jsonRpcHandler({ requestHandler, userBuilder: UserBuilder.noAuthentication }))
  .listen(port, "127.0.0.1");
