// Turns an address, a token and TLS options into what gRPC needs.

import { createHash } from "node:crypto";
import { lstatSync, mkdirSync, readFileSync, realpathSync } from "node:fs";
import { homedir } from "node:os";
import { basename, dirname, isAbsolute, join, resolve } from "node:path";
import { type ChannelCredentials, type ChannelOptions, credentials, Metadata } from "@grpc/grpc-js";
import { FailedPrecondition, InvalidArgument } from "./errors.js";

/** Each PEM is the path of a file, or its content. */
export interface TlsOptions {
  /** The authority that signed the server's certificate. Unset trusts the public ones. */
  ca?: string | Uint8Array;
  /** The client's certificate, for mutual TLS. */
  certificate?: string | Uint8Array;
  key?: string | Uint8Array;
  /** The name to expect in the server's certificate, if it is not the address's host. */
  serverName?: string;
}

/** What is unset comes from SANDYARD_ADDRESS, SANDYARD_TOKEN and SANDYARD_TLS_*. */
export interface ClientOptions {
  /** `unix:///PATH`, `HOST:PORT` or `tls://HOST:PORT`. */
  address?: string;
  token?: string;
  tls?: TlsOptions;
  /** How long a new call waits for an absent server: by default 3 s, and not at all for the first call. */
  connectTimeoutMs?: number;
  /** How long work that is under way waits after its last progress: by default 60 s. */
  reconnectTimeoutMs?: number;
}

export interface Endpoint {
  address: string;
  target: string;
  credentials: ChannelCredentials;
  options: ChannelOptions;
  metadata: Metadata;
}

const TCP = /^(?:(tcp|http|tls|https):\/\/)?(\[[0-9a-f:.]+\]|[\w.-]+)(?::(\d+))?\/?$/i;
const OPTIONS: ChannelOptions = {
  "grpc.keepalive_time_ms": 20_000,
  "grpc.keepalive_timeout_ms": 15_000,
  "grpc.initial_reconnect_backoff_ms": 100,
  "grpc.max_reconnect_backoff_ms": 1_000,
  // Each channel has a connection, and a back-off, of its own.
  "grpc.use_local_subchannel_pool": 1,
  // The client knows which calls are safe to repeat; gRPC does not.
  "grpc.enable_retries": 0,
  "grpc.service_config_disable_resolution": 1,
  "grpc.max_receive_message_length": 16 << 20,
  "grpc-node.flow_control_window": 4 << 20,
};

export function resolveEndpoint(given: ClientOptions): Endpoint {
  const address = (given.address || process.env.SANDYARD_ADDRESS || defaultAddress()).trim();
  const metadata = authorization((given.token ?? process.env.SANDYARD_TOKEN ?? "").trim());
  const options = { ...OPTIONS };
  const plain = { address, metadata, options, credentials: credentials.createInsecure() };
  if (/^(unix:|\/)/.test(address)) {
    const path = address.replace(/^unix:(\/\/)?/, "");
    if (!path || Buffer.byteLength(path) > 107) {
      throw InvalidArgument.at("address", "a socket's path must hold 1 to 107 bytes");
    }
    options["grpc.enable_http_proxy"] = 0;
    return { ...plain, target: `unix:${path}` };
  }
  const [, scheme = "", host, digits] = TCP.exec(address) ?? [];
  const secure = /^(tls|https)$/i.test(scheme);
  const port = Number(digits ?? (secure ? 443 : 0));
  if (!host || port < 1 || port > 65535) {
    throw InvalidArgument.at("address", `"${address}" is not unix:///PATH, HOST:PORT or tls://HOST:PORT`);
  }
  if (/^(127(\.\d+){3}|\[::1\]|(.*\.)?localhost\.?)$/i.test(host)) options["grpc.enable_http_proxy"] = 0;
  const target = `dns:${host}:${port}`;
  const tls = given.tls ?? tlsFromEnvironment(secure);
  if (tls?.serverName) options["grpc.ssl_target_name_override"] = tls.serverName;
  return tls ? { ...plain, target, credentials: tlsCredentials(tls) } : { ...plain, target };
}

function authorization(token: string): Metadata {
  if (!/^[ -~]{0,4096}$/.test(token)) {
    throw InvalidArgument.at("token", "must be at most 4,096 printable ASCII characters");
  }
  const metadata = new Metadata();
  if (token) metadata.set("authorization", `Bearer ${token}`);
  return metadata;
}

function tlsFromEnvironment(secure: boolean): TlsOptions | undefined {
  const read = (name: string) => process.env[`SANDYARD_TLS_${name}`] || undefined;
  const found = {
    ca: read("CA"),
    certificate: read("CERTIFICATE"),
    key: read("KEY"),
    serverName: read("SERVER_NAME"),
  };
  return secure || Object.values(found).some(Boolean) ? found : undefined;
}

function tlsCredentials(tls: TlsOptions): ChannelCredentials {
  if (!tls.certificate !== !tls.key) {
    throw InvalidArgument.at("tls", "a client certificate and its key go together; one is missing");
  }
  const [ca, key, certificate] = (["ca", "key", "certificate"] as const).map((name) =>
    readPem(tls[name], `tls.${name}`),
  );
  try {
    return credentials.createSsl(ca, key, certificate);
  } catch (error) {
    throw InvalidArgument.at("tls", (error as Error).message);
  }
}

function readPem(source: string | Uint8Array | undefined, field: string): Buffer | null {
  if (source === undefined) return null;
  let content: Buffer;
  try {
    const isPath = typeof source === "string" && !source.includes("-----BEGIN ");
    content = isPath ? readFileSync(expandHome(source)) : Buffer.from(source);
  } catch (error) {
    throw InvalidArgument.at(field, `cannot be read: ${(error as Error).message}`);
  }
  if (!content.includes("-----BEGIN ")) throw InvalidArgument.at(field, "is not in PEM format");
  return content;
}

/** Where a server that was given no address listens. */
function defaultAddress(): string {
  const { SANDYARD_STATE_DIR: chosen, XDG_STATE_HOME: base = "" } = process.env;
  const state = chosen || join(isAbsolute(base) ? base : join(homedir(), ".local/state"), "sandyard");
  const path = join(followLinks(resolve(expandHome(state))), "sandyard.sock");
  if (/^[!-~]{1,103}$/.test(path) && !/[%?#,]/.test(path)) return `unix://${path}`;
  const folder = `/tmp/sandyard-${process.geteuid?.()}`;
  mkdirSync(folder, { recursive: true, mode: 0o700 });
  const found = lstatSync(folder);
  if (!found.isDirectory() || found.uid !== process.geteuid?.() || found.mode & 0o077) {
    throw new FailedPrecondition(`${folder} is not a folder that only you can open; remove it`);
  }
  return `unix://${folder}/${createHash("sha256").update(path).digest("hex").slice(0, 32)}.sock`;
}

function expandHome(path: string): string {
  return path.replace(/^~(?=\/|$)/, homedir);
}

function followLinks(path: string): string {
  try {
    return realpathSync(path);
  } catch {
    return dirname(path) === path ? path : join(followLinks(dirname(path)), basename(path));
  }
}
