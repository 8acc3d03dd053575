// A user of the package. tests/clients runs it outside the checkout, and judges the lines that it prints.

import { createHash } from "node:crypto";
import { once } from "node:events";
import { Client, FileNotFound, NotFound, type Result, SandyardError, SnapshotScope } from "sandyard";
import { SandboxService } from "sandyard/gen/sandbox_service_pb";

const [mode = "", argument = ""] = process.argv.slice(2);
const report = (key: string, value: unknown) => console.log(JSON.stringify([key, value]));
const digest = (data: Uint8Array) => createHash("sha256").update(data).digest("hex");
const summary = (result: Result) => [result.exitCode, `${result.stdout}`, `${result.stderr}`];
const big = Buffer.alloc(5_000_000, "0123456789\n");

/** Lets the test act, and waits until it has. */
async function pause(action: string): Promise<void> {
  report("pause", action);
  await once(process.stdin, "data");
}

async function reasonOf(work: Promise<unknown>): Promise<string> {
  return work.then(
    () => "no error",
    (error) => (error instanceof SandyardError ? error.reason : error.name),
  );
}

async function scenario(yard: Client): Promise<void> {
  await using box = await yard.create({ env: { WHO: "wörld" }, labels: { driver: "typescript" } });
  report("listed", (await yard.list({ labels: { driver: "typescript" } })).length);
  report("shell", summary(await box.exec('echo "$WHO $N"; echo oops >&2; exit 3', { env: { N: "1" } })));
  report("argv", summary(await box.exec(["printf", "%s", "$HOME; *"])));
  report("missing program", (await box.exec(["no-such-program"])).exitCode);
  const late = await box.exec("sleep 600", { timeoutMs: 100 });
  report("timeout", [late.exitCode, late.timedOut]);
  report("big input", digest((await box.exec(["cat"], { stdin: big })).stdout));
  const capped = await box.exec("echo 0123456789", { maxOutputBytes: 4 });
  report("capped", [`${capped.stdout}`, capped.dropped.stdout]);
  report("throw-away", summary(await yard.run(["cat"], { stdin: "once" })));

  const cat = await box.spawn(["cat"], { keepStdinOpen: true });
  await cat.write("one ");
  await cat.write("two");
  await cat.closeStdin();
  report("conversation", summary(await cat.wait()));
  report("attached", summary(await (await box.attach(cat.id, { stdout: 4 })).wait()));

  await box.files.write("a/big", big);
  await box.files.write("a/small", "héllo");
  await box.files.move("a/small", "a/moved");
  await box.files.mkdir("a/b/c");
  report("big file", digest(await box.files.read("a/big")));
  report("size", Number((await box.files.stat("a/moved")).size));
  report(
    "entries",
    (await box.files.list("a")).map(({ name }) => name),
  );
  report("upload refused", await reasonOf(box.files.write("a/big", big, { exclusive: true })));
  await box.files.remove("a/big");
  const missing = await box.files.read("a/big").catch((error) => error);
  report("missing file", [
    missing instanceof FileNotFound,
    missing instanceof NotFound,
    missing.details.errno,
  ]);

  const saved = await box.snapshot({ scope: SnapshotScope.WORKSPACE });
  const imported = await yard.snapshots.import(yard.snapshots.export(saved.id));
  report("import refused", await reasonOf(yard.snapshots.import(big)));
  const copies = [await yard.create({ snapshot: imported.id }), ...(await box.fork())];
  report("copies", await Promise.all(copies.map(async (copy) => `${await copy.files.read("a/moved")}`)));
  for (const copy of copies) await copy.delete();
  for (const { id } of [saved, imported]) await yard.snapshots.delete(id);

  await box.stop();
  report("stopped", await reasonOf(box.exec("true")));
  await (await yard.get(box.id)).start();
  report("stale handle", summary(await box.exec("cat a/moved")));
  report("bad field", await yard.create({ name: "no spaces" }).catch((error) => error.details.field));
  const { providers } = await yard.rpc.call(SandboxService.method.listProviders, {});
  report(
    "raw",
    providers.some(({ name }) => name === "local"),
  );

  await using agent = await yard.agents.deploy({ folder: argument, env: { GREETING: "Hi" } });
  report("answer", (await agent.send("two words")).text.replace(/ from .*!/, ""));
  const kinds = [];
  for await (const event of agent.stream("again")) kinds.push(event.case);
  report("updates", kinds);
}

async function recovery(yard: Client): Promise<void> {
  const box = await yard.get(argument);
  await pause("lose exec");
  report("lost reply", summary(await box.exec("echo x >>exec; cat", { stdin: "input" })));
  await pause("lose move");
  report("lost move", await reasonOf(box.files.move("unmoved", "move")));

  const pieces = [];
  for await (const piece of box.files.stream("huge")) {
    if (pieces.push(piece) === 1) await pause("cut");
  }
  report("download", digest(Buffer.concat(pieces)));

  for (const action of ["cut", "kill server", "restart sandbox"]) {
    const script = 'echo x >>"$1"; echo first; until [ -e "$1.go" ]; do sleep 0.05; done; seq 50000';
    const counter = await box.spawn(["sh", "-c", script, "sh", action]);
    const output: Buffer[] = [];
    const read = async () => {
      for await (const { data } of counter) if (output.push(data) === 1) await pause(action);
    };
    report(action, [await reasonOf(read()), digest(Buffer.concat(output))]);
  }
}

async function cancellation(yard: Client): Promise<void> {
  const box = await yard.get(argument);
  const stop = new AbortController();
  const running = reasonOf(
    box.exec("touch started; sleep 600", { signal: stop.signal, processId: "doomed" }),
  );
  await pause("await start");
  stop.abort();
  report("exec", (await running) === "AbortError");
  report("killed", (await (await box.attach("doomed")).wait()).exitCode);

  const cat = await box.spawn("echo early; cat", { keepStdinOpen: true });
  report("wait", (await reasonOf(cat.wait({ signal: AbortSignal.timeout(300) }))) === "TimeoutError");
  await cat.write("late");
  await cat.closeStdin();
  report("went on", summary(await cat.wait()));

  const broken = new Error("the source broke");
  function* source() {
    yield big;
    throw broken;
  }
  report("broken source", (await box.files.write("kept", source()).catch((error) => error)) === broken);
  yard.close();
  report("closed", await reasonOf(box.refresh()));
}

const modes: Record<string, (yard: Client) => Promise<void>> = {
  scenario,
  recovery,
  cancellation,
  get: async (yard) => report("id", (await yard.get(argument)).id),
  deploy: async (yard) => report("id", (await yard.agents.deploy({ folder: argument })).id),
  create: async (yard) => report("id", (await yard.create(JSON.parse(argument))).id),
};

try {
  using yard = new Client();
  await modes[mode]?.(yard);
} catch (error) {
  if (!(error instanceof SandyardError)) throw error;
  report("error", [error.reason, error.message]);
} finally {
  process.stdin.destroy();
}
