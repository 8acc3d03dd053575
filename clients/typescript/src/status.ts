// Turns a failed call back into the error that the server raised.

import { BinaryReader, WireType } from "@bufbuild/protobuf/wire";
import { type StatusObject, status } from "@grpc/grpc-js";
import * as errors from "./errors.js";

export type Failure = Pick<StatusObject, "code" | "details"> & Partial<StatusObject>;

const BY_REASON = new Map<string, typeof errors.SandyardError>(
  Object.values(errors).map((kind) => [kind.reason, kind]),
);

export function isFailure(error: unknown): error is Failure {
  return typeof (error as Failure)?.code === "number" && typeof (error as Failure).details === "string";
}

/** The server's own error, or undefined if the failure came from gRPC or from something on the path. */
export function sentByServer(failure: Failure): errors.SandyardError | undefined {
  const [trailer] = failure.metadata?.get("grpc-status-details-bin") ?? [];
  if (!(trailer instanceof Uint8Array)) return undefined;
  for (const detail of fields(trailer, 3)) {
    const [info] = fields(detail, 2);
    if (!info || !text(detail, 1).endsWith("/google.rpc.ErrorInfo") || text(info, 2) !== "sandyard") continue;
    const reason = text(info, 1);
    const details = Object.fromEntries(fields(info, 3).map((entry) => [text(entry, 1), text(entry, 2)]));
    // A newer server may know more reasons; their status code still says what kind they are.
    return new (BY_REASON.get(reason) ?? kindOf(failure))(text(trailer, 2), details, reason);
  }
  return undefined;
}

export function wasNeverSent(failure: Failure): boolean {
  return /^(No connection established|Name resolution failed)/.test(failure.details);
}

/** Whether a failure that the server did not send means that the connection broke. */
export function isDropped({ code, details }: Failure): boolean {
  return code === status.UNAVAILABLE || code === status.CANCELLED || /RST_STREAM|Write error/.test(details);
}

export function translate(failure: Failure, address: string): errors.SandyardError {
  const error = sentByServer(failure);
  if (error instanceof errors.Unauthenticated && !error.message.includes("SANDYARD_TOKEN")) {
    const advice = `Pass a token for ${address}, or set SANDYARD_TOKEN.`;
    return new errors.Unauthenticated(`${error.message.replace(/\.$/, "")}. ${advice}`, error.details);
  }
  if (error) return error;
  const { code, details } = failure;
  if (wasNeverSent(failure)) {
    const cause = details.replace(/^.*Last error: (Error: )?|\.? Resolution note:.*$/gs, "");
    return new errors.Unavailable(`no Sandyard server answers at ${address} (${cause}). ${advise(cause)}`, {
      address,
    });
  }
  if (isDropped(failure)) {
    return new errors.Unavailable(
      `lost the connection to ${address} (${details}); what was asked for may have happened`,
      { address },
    );
  }
  if (code === status.UNIMPLEMENTED) {
    return new errors.Unsupported(`${address} lacks this call; is it an older server? (${details})`);
  }
  if (details.includes("larger than max"))
    return errors.InvalidArgument.at("request", `is too large (${details})`);
  return new (kindOf(failure))(details);
}

function advise(cause: string): string {
  if (/ENOENT|ECONNREFUSED|Name resolution|no answer/.test(cause)) {
    return "Start one with `sandyard serve`, or set SANDYARD_ADDRESS.";
  }
  if (cause.includes("EACCES")) return "Only the user who started the server may open its socket.";
  if (/ssl|tls|cert/i.test(cause)) {
    return "Check the CA, the client certificate and the server's name, and that it uses TLS.";
  }
  return "If the server uses TLS, write tls://HOST:PORT, with a client certificate if it needs one.";
}

function kindOf(failure: Failure): typeof errors.SandyardError {
  return BY_REASON.get(status[failure.code]) ?? errors.SandyardError;
}

/** The length-delimited fields of one number. That reads all of a `google.rpc.Status`, with no stubs. */
function fields(message: Uint8Array, wanted: number): Uint8Array[] {
  const found = [];
  for (const reader = new BinaryReader(message); reader.pos < reader.len; ) {
    const [number, type] = reader.tag();
    if (number === wanted && type === WireType.LengthDelimited) found.push(reader.bytes());
    else reader.skip(type);
  }
  return found;
}

function text(message: Uint8Array, number: number): string {
  return new TextDecoder().decode(fields(message, number)[0]);
}
