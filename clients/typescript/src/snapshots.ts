import { randomUUID } from "node:crypto";
import { type Snapshot, SnapshotService } from "./gen/sandyard/v1/snapshot_service_pb.js";
import { present } from "./messages.js";
import type { Abortable, Transport } from "./transport.js";
import { type Source, upload } from "./upload.js";

type Labelled = Abortable & { labels?: Record<string, string> };

const { method } = SnapshotService;

/** Saved files. `Sandbox.snapshot` makes them. */
export class Snapshots {
  constructor(private readonly rpc: Transport) {}

  async get(snapshot: string, { signal }: Abortable = {}): Promise<Snapshot> {
    return present(
      (await this.rpc.call(method.getSnapshot, { snapshot }, { signal, repeatable: true })).snapshot,
    );
  }

  /** Newest first. */
  async list({ signal, ...filter }: Labelled & { sandbox?: string } = {}): Promise<Snapshot[]> {
    const found = [];
    for await (const page of this.rpc.pages(method.listSnapshots, filter, { signal }))
      found.push(...page.snapshots);
    return found;
  }

  /** What was made from the snapshot is unharmed. */
  async delete(
    snapshot: string,
    { signal, allowMissing }: Abortable & { allowMissing?: boolean } = {},
  ): Promise<void> {
    await this.rpc.call(
      method.deleteSnapshot,
      { snapshot, allowMissing },
      { signal, repeatable: allowMissing },
    );
  }

  /** Yields a workspace snapshot's archive, which is whole only if the iteration ends without an error. */
  async *export(snapshot: string, { signal }: Abortable = {}): AsyncGenerator<Uint8Array, void> {
    for await (const { data } of this.rpc.stream(method.exportSnapshot, { snapshot }, { signal })) yield data;
  }

  async import(archive: Source, { signal, labels }: Labelled = {}): Promise<Snapshot> {
    const step = { case: "header", value: { labels, requestId: randomUUID() } } as const;
    const { event } = await upload(this.rpc, method.importSnapshot, { step }, archive, {
      signal,
      repeatable: true,
    });
    return present(event.case === "snapshot" ? event.value : undefined);
  }
}
