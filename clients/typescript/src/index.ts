/// <reference lib="esnext.disposable" preserve="true" />

export { durationFromMs } from "@bufbuild/protobuf/wkt";
export type { Agent, Agents, Content, DeployOptions, MessageOptions } from "./agents.js";
export { Client, type CreateOptions, type SandboxSpec } from "./client.js";
export type { CapOptions, CommandLine, CommandOptions } from "./command.js";
export type { ClientOptions, TlsOptions } from "./endpoint.js";
export * from "./errors.js";
export type { FileOptions, Files, ReadOptions, WriteOptions } from "./files.js";
export { NetworkMode } from "./gen/sandyard/v1/network_pb.js";
export { SandboxState } from "./gen/sandyard/v1/sandbox_pb.js";
export { SnapshotScope } from "./gen/sandyard/v1/snapshot_service_pb.js";
export type { Process } from "./process.js";
export type { Chunk, Result } from "./result.js";
export type { Sandbox, SnapshotOptions } from "./sandbox.js";
export type { Snapshots } from "./snapshots.js";
export type { Abortable, CallOptions, Transport } from "./transport.js";
export type { Source } from "./upload.js";
