import {
  ProcessResult_FailedToStart_Cause as Cause,
  type ProcessResult,
} from "./gen/sandyard/v1/process_pb.js";

export type StreamName = "stdout" | "stderr";

/** A piece of a command's output, or a gap in it. */
export interface Chunk {
  stream: StreamName;
  data: Buffer;
  /** How many bytes of that stream came before. */
  offset: number;
  /** For a gap, how many bytes had expired before they were read. `data` is then empty. */
  missing: number;
}

/** How a command ended, and what it wrote. */
export interface Result {
  /** As a shell reports it: 128 plus a signal, 127 for not found, 126 for not executable. Else undefined. */
  exitCode: number | undefined;
  ok: boolean;
  timedOut: boolean;
  stdout: Buffer;
  stderr: Buffer;
  /** How many bytes are left out, because of a cap or because they had expired. */
  dropped: Record<StreamName, number>;
  info: ProcessResult;
}

export function makeResult(info: ProcessResult, output: Pick<Result, StreamName | "dropped">): Result {
  const exitCode = exitCodeOf(info);
  return { exitCode, ok: exitCode === 0 && !info.timedOut, timedOut: info.timedOut, ...output, info };
}

function exitCodeOf({ outcome }: ProcessResult): number | undefined {
  if (outcome.case === "exited") return outcome.value.code;
  if (outcome.case === "signalled") return 128 + outcome.value.signal;
  if (outcome.case !== "failedToStart") return undefined;
  if (outcome.value.cause === Cause.NOT_FOUND) return 127;
  return outcome.value.cause === Cause.NOT_EXECUTABLE ? 126 : undefined;
}
