import { equals } from "@bufbuild/protobuf";
import { Aborted } from "./errors.js";
import { type FileInfo, FileInfoSchema } from "./gen/sandyard/v1/file_pb.js";
import { FileService } from "./gen/sandyard/v1/file_service_pb.js";
import { asBytes, isBytes, PIECE_BYTES, present, whole } from "./messages.js";
import type { Abortable, Transport } from "./transport.js";
import { type Source, upload } from "./upload.js";

export interface FileOptions extends Abortable {
  /** `user` or `user:group`. Unset means the sandbox's user. */
  user?: string;
}

export interface ReadOptions extends FileOptions {
  offset?: number;
  length?: number;
}

export interface WriteOptions extends FileOptions {
  mode?: number;
  append?: boolean;
  /** Throws AlreadyExists if the path exists. */
  exclusive?: boolean;
}

const { method } = FileService;

/** A sandbox's files. A relative path starts at its working folder. */
export class Files {
  constructor(
    private readonly rpc: Transport,
    private readonly sandbox: string,
  ) {}

  async read(path: string, options: ReadOptions = {}): Promise<Buffer> {
    const pieces = [];
    for await (const piece of this.stream(path, options)) pieces.push(piece);
    return Buffer.concat(pieces);
  }

  /** Yields a file in pieces. It resumes after a drop, or throws Aborted if the file changed. */
  async *stream(
    path: string,
    { signal, offset = 0, length, ...fields }: ReadOptions = {},
  ): AsyncGenerator<Uint8Array, void> {
    const request = {
      ...this.#at(path, fields),
      offset: whole(offset, "offset"),
      length: length === undefined ? undefined : whole(length, "length"),
    };
    let first: FileInfo | undefined;
    for await (const { info, data } of this.rpc.stream(method.readFile, request, {
      signal,
      repeatable: true,
    })) {
      first ??= info;
      if (first && info && !equals(FileInfoSchema, first, info)) {
        throw new Aborted(`${path} changed while the connection was down; read it again`);
      }
      request.offset += BigInt(data.length);
      if (request.length !== undefined) request.length -= BigInt(data.length);
      if (data.length) yield data;
    }
  }

  /** Writes content of any size, and makes missing parents. A failure keeps the old content. */
  async write(
    path: string,
    content: Source,
    { signal, mode, ...fields }: WriteOptions = {},
  ): Promise<FileInfo> {
    const header = { ...this.#at(path, fields), attributes: { mode } };
    const options = { signal, repeatable: !fields.append && !fields.exclusive };
    const source = isBytes(content) ? asBytes(content) : content;
    if (source instanceof Uint8Array && source.length <= 2 * PIECE_BYTES) {
      const request = { ...header, content: { case: "data", value: source } as const };
      return present((await this.rpc.call(method.writeFile, request, options)).info);
    }
    const { event } = await upload(
      this.rpc,
      method.uploadFile,
      { step: { case: "header", value: header } },
      source,
      options,
    );
    return present(event.case === "info" ? event.value : undefined);
  }

  async stat(
    path: string,
    { signal, ...fields }: FileOptions & { followLinks?: boolean } = {},
  ): Promise<FileInfo> {
    return present(
      (await this.rpc.call(method.statFile, this.#at(path, fields), { signal, repeatable: true })).info,
    );
  }

  /** A folder's entries, by name. */
  async list(path = ".", { signal, ...fields }: FileOptions = {}): Promise<FileInfo[]> {
    const entries = [];
    for await (const page of this.rpc.pages(method.listDirectory, this.#at(path, fields), { signal })) {
      entries.push(...page.entries);
    }
    return entries;
  }

  /** As `mkdir -p`. */
  async mkdir(path: string, { signal, ...fields }: FileOptions = {}): Promise<void> {
    await this.rpc.call(
      method.makeDirectory,
      { ...this.#at(path, fields), parents: true },
      { signal, repeatable: true },
    );
  }

  /** As `mv -T`. */
  async move(
    source: string,
    target: string,
    { signal, ...fields }: FileOptions & { exclusive?: boolean } = {},
  ): Promise<void> {
    await this.rpc.call(method.moveFile, { ...fields, sandbox: this.sandbox, source, target }, { signal });
  }

  async remove(
    path: string,
    { signal, ...fields }: FileOptions & { recursive?: boolean; allowMissing?: boolean } = {},
  ): Promise<void> {
    await this.rpc.call(method.removeFile, this.#at(path, fields), {
      signal,
      repeatable: fields.allowMissing,
    });
  }

  #at<Fields extends object>(path: string, fields: Fields) {
    return { ...fields, sandbox: this.sandbox, path };
  }
}
