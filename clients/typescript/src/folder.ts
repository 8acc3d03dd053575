// Packs an agent's folder.

import { readdir, readFile } from "node:fs/promises";
import { basename, join, resolve } from "node:path";
import { InvalidArgument } from "./errors.js";

const IGNORE_FILE = ".sandyardignore";
const ALWAYS_IGNORED = [".git", ".venv", "__pycache__"];

/** A tar archive of the folder, without what its ignore file names. */
export async function* pack(folder: string): AsyncGenerator<Uint8Array, void> {
  try {
    const names = (await readdir(folder)).sort();
    if (!names.length) throw new Error(`${folder} is empty`);
    const listed = names.includes(IGNORE_FILE)
      ? parsePatterns(await readFile(join(folder, IGNORE_FILE)))
      : [];
    const patterns = [...ALWAYS_IGNORED, ...listed].map(compile);
    const filter = (path: string) =>
      ![path, `/${path}`, basename(path)].some((name) => patterns.some((pattern) => pattern.test(name)));
    // `create` would take a name that starts with `@` for an archive to copy.
    const archive = new (await import("tar")).Pack({ cwd: folder, filter, strict: true });
    for (const name of names) archive.add(name);
    yield* archive.end();
  } catch (error) {
    throw error instanceof InvalidArgument ? error : InvalidArgument.at("folder", (error as Error).message);
  }
}

/** A folder's own name, made fit to be an agent's. */
export function defaultName(folder: string): string {
  return (
    basename(resolve(folder))
      .replace(/[^\w.]/gu, "-")
      .replace(/^[._-]+/, "")
      .slice(0, 64) || "agent"
  );
}

function parsePatterns(content: Buffer): string[] {
  const encoding = { fffe: "utf-16le", feff: "utf-16be" }[content.toString("hex", 0, 2)];
  const lines = new TextDecoder(encoding)
    .decode(content)
    .split(/[\r\n]/)
    .map((line) => line.trim());
  if (lines.some((line) => line.startsWith("!"))) {
    throw InvalidArgument.at(IGNORE_FILE, "patterns that start with `!` are not supported");
  }
  return lines
    .filter((line) => line && !line.startsWith("#"))
    .map((line) => line.replace(/^(\.\/)?(\*\*\/)?|\/+$/g, ""));
}

/** A shell pattern in which `*` also matches `/`. */
function compile(pattern: string): RegExp {
  const source = pattern.replace(/\[(!?)(.[^\]]*)\]|\*+|[$()+.?[\\\]^{|}]/g, (token, not, members) => {
    if (members) return `[${not && "^"}${members.replace(/[\\\]^]/g, "\\$&")}]`;
    if (token === "?") return ".";
    return token.startsWith("*") ? ".*" : `\\${token}`;
  });
  return new RegExp(`^${source}$`, "s");
}
