// Sends content of any size: a header, then data, then a commit with the size.

import type { Writable } from "node:stream";
import type {
  DescMessage,
  DescMethodBiDiStreaming,
  MessageInitShape,
  MessageShape,
} from "@bufbuild/protobuf";
import { Unavailable } from "./errors.js";
import { type Bytes, encode, isBytes, split } from "./messages.js";
import type { CallOptions, Transport } from "./transport.js";

/** Content: whole, or in pieces such as those of a readable stream. */
export type Source = Bytes | AsyncIterable<Bytes> | Iterable<Bytes>;

type Reply = { event: { case?: string } };

/** Returns the last reply. After a drop, a `repeatable` upload of whole content starts over. */
export async function upload<In extends DescMessage, Out extends DescMessage>(
  rpc: Transport,
  method: DescMethodBiDiStreaming<In, Out>,
  header: MessageInitShape<In>,
  source: Source,
  { signal, repeatable = false }: CallOptions,
): Promise<MessageShape<Out>> {
  encode(method.input, header);
  const allowance = rpc.allowance(repeatable && isBytes(source));
  for (;;) {
    try {
      const call = await rpc.duplex(method, { signal });
      return (await transfer(call, header, source).finally(() => call.cancel())) as MessageShape<Out>;
    } catch (failure) {
      await rpc.recover(allowance, failure, signal);
    }
  }
}

async function transfer(
  call: AsyncIterable<unknown> & Pick<Writable, "write" | "end" | "writableEnded"> & { cancel(): void },
  header: unknown,
  source: Source,
): Promise<unknown> {
  const send = (request: unknown) => new Promise((resolve) => call.write(request, resolve));
  let stopped = false;

  async function feed(): Promise<void> {
    let size = 0;
    for await (const part of isBytes(source) ? [source] : source) {
      for (const value of split(part)) {
        if (stopped) return;
        await send({ step: { case: "data", value } });
        size += value.length;
      }
    }
    if (!stopped) call.end({ step: { case: "commit", value: { size: BigInt(size) } } });
  }

  let sourceFailure: { error: unknown } | undefined;
  let last: Reply | undefined;
  call.write(header);
  try {
    for await (const reply of call as AsyncIterable<Reply>) {
      if (reply.event.case === "ready") {
        feed().catch((error) => {
          sourceFailure = { error };
          call.cancel();
        });
      } else if (reply.event.case === "halt") {
        // The server says why once this side is closed.
        stopped = true;
        if (!call.writableEnded) call.end();
      } else if (reply.event.case) last = reply;
    }
  } catch (failure) {
    throw sourceFailure ? sourceFailure.error : failure;
  } finally {
    stopped = true;
  }
  if (!last) throw new Unavailable("the upload ended with no result");
  return last;
}
