import type { MessageInitShape } from "@bufbuild/protobuf";
import type { CommandSchema } from "./gen/sandyard/v1/process_pb.js";
import { type Bytes, duration } from "./messages.js";
import type { Abortable } from "./transport.js";

/** A script for `sh -c`, or a program and its arguments. */
export type CommandLine = string | readonly string[];

export interface CommandOptions extends Abortable {
  env?: Record<string, string>;
  cwd?: string;
  user?: string;
  /** When this has passed, the command and every descendant are killed. */
  timeoutMs?: number;
  /** Runs the command on a terminal. All its output then arrives as stdout. */
  terminal?: { rows?: number; columns?: number };
  stdin?: Bytes;
  /** Names the command, so that another client can repeat the call or attach. */
  processId?: string;
}

export interface CapOptions extends Abortable {
  /** Keeps only the start of each stream. The result counts the rest. */
  maxOutputBytes?: number;
}

/** What is not a field of a command is refused when the request is encoded. */
export function makeCommand(
  line: CommandLine,
  { timeoutMs, signal, stdin, processId, ...fields }: CommandOptions,
): MessageInitShape<typeof CommandSchema> {
  const program = typeof line === "string" ? { shell: line } : { argv: [...line] };
  return { ...fields, ...program, timeout: duration(timeoutMs, "timeoutMs") };
}
