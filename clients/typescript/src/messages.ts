// Checks and encodes what callers give.

import { create, type DescMessage, type MessageInitShape, toBinary } from "@bufbuild/protobuf";
import { type Duration, durationFromMs } from "@bufbuild/protobuf/wkt";
import { InvalidArgument, SandyardError } from "./errors.js";

export const PIECE_BYTES = 1 << 20;

export type Bytes = string | Uint8Array;

export function encode<Desc extends DescMessage>(schema: Desc, init: MessageInitShape<Desc>): Buffer {
  checkFields(schema, init, "");
  try {
    const bytes = toBinary(schema, create(schema, init));
    return Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length);
  } catch (error) {
    throw InvalidArgument.at("request", (error as Error).message);
  }
}

/** Protobuf would drop a misspelt field in silence, be it a limit or a network policy. */
function checkFields(schema: DescMessage, init: unknown, path: string): void {
  if (typeof init !== "object" || init === null || schema.typeName.startsWith("google.")) return;
  for (const [key, value] of Object.entries(init)) {
    if (key.startsWith("$") || value === undefined) continue;
    const member = schema.members.find(({ localName }) => localName === key);
    if (!member) throw InvalidArgument.at(path + key, `${schema.name} has no such field`);
    const isOneof = member.kind === "oneof";
    const field = isOneof ? member.fields.find(({ localName }) => localName === value?.case) : member;
    if (!field?.message || field.fieldKind === "map") continue;
    for (const item of [isOneof ? value.value : value].flat()) {
      checkFields(field.message, item, `${path}${field.localName}.`);
    }
  }
}

export function duration(ms: number | undefined, field: string): Duration | undefined {
  if (ms === undefined) return undefined;
  if (!Number.isFinite(ms) || ms < 0)
    throw InvalidArgument.at(field, "must be a finite number, not below zero");
  return durationFromMs(ms);
}

export function whole(value: number, field: string): bigint {
  if (!Number.isSafeInteger(value) || value < 0)
    throw InvalidArgument.at(field, "must be a whole number, not below zero");
  return BigInt(value);
}

export function asBytes(content: Bytes): Uint8Array {
  return typeof content === "string" ? Buffer.from(content) : content;
}

export function isBytes(content: unknown): content is Bytes {
  return typeof content === "string" || content instanceof Uint8Array;
}

export function* split(content: Bytes): Generator<Uint8Array> {
  const bytes = asBytes(content);
  for (let at = 0; at < bytes.length; at += PIECE_BYTES) yield bytes.subarray(at, at + PIECE_BYTES);
}

/** A field that the protocol promises. */
export function present<T>(field: T | undefined): T {
  if (field === undefined) throw new SandyardError("the server's reply is incomplete");
  return field;
}
