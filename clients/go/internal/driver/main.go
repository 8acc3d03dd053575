// A user of the package. tests/clients runs it outside the checkout, and judges the lines that it prints.
package main

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"testing/iotest"
	"time"

	sandyard "sandyard.invalid/go"
	pb "sandyard.invalid/go/gen"
)

type command = sandyard.Command

var (
	ctx   = context.Background()
	big   = bytes.Repeat([]byte("0123456789\n"), 500_000)[:5_000_000]
	input = bufio.NewReader(os.Stdin)
)

func main() {
	yard := must(sandyard.New(sandyard.Config{}))
	defer yard.Close()
	switch argument := os.Args[2]; os.Args[1] {
	case "scenario":
		box := must(yard.Create(ctx, &pb.SandboxSpec{Env: map[string]string{"WHO": "wörld"}, Labels: map[string]string{"driver": "go"}}))
		commands(yard, box)
		files(box.Files())
		lifecycle(yard, box)
		check(box.Delete(ctx))
		agent(yard, argument)
	case "recovery":
		recovery(must(yard.Get(ctx, argument)))
	case "cancellation":
		cancellation(yard, must(yard.Get(ctx, argument)))
	case "get":
		report("id", must(yard.Get(ctx, argument)).ID())
	case "deploy":
		report("id", must(yard.Deploy(ctx, sandyard.Deployment{Folder: argument})).Info.Id)
	}
}

func commands(yard *sandyard.Client, box *sandyard.Sandbox) {
	report("listed", len(must(yard.List(ctx, map[string]string{"driver": "go"}))))
	report("shell", summary(box.Exec(ctx, command{Shell: `echo "$WHO $N"; echo oops >&2; exit 3`, Env: map[string]string{"N": "1"}})))
	report("argv", summary(box.Exec(ctx, command{Argv: []string{"printf", "%s", "$HOME; *"}})))
	report("missing program", must(box.Exec(ctx, command{Argv: []string{"no-such-program"}})).ExitCode())
	late := must(box.Exec(ctx, command{Shell: "sleep 600", Timeout: 100 * time.Millisecond}))
	report("timeout", []any{late.ExitCode(), late.Info.TimedOut})
	report("big input", digest(must(box.Exec(ctx, command{Shell: "cat", Stdin: big})).Stdout))
	capped := must(box.Exec(ctx, command{Shell: "echo 0123456789", MaxOutputBytes: 4}))
	report("capped", []any{string(capped.Stdout), capped.StdoutDropped})
	report("throw-away", summary(yard.Run(ctx, nil, command{Shell: "cat", Stdin: []byte("once")})))

	cat := must(box.Spawn(ctx, command{Shell: "cat", KeepStdinOpen: true}))
	check(cat.Write(ctx, []byte("one ")))
	check(cat.Write(ctx, []byte("two")))
	check(cat.CloseStdin(ctx))
	report("conversation", summary(cat.Wait(ctx)))
	report("attached", summary(must(box.Attach(ctx, cat.ID(), 4, 0)).Wait(ctx)))
}

func files(files sandyard.Files) {
	check(files.Write(ctx, "a/big", big))
	check(files.Write(ctx, "a/small", []byte("héllo")))
	check(files.Move(ctx, "a/small", "a/moved"))
	check(files.MkdirAll(ctx, "a/b/c"))
	report("big file", digest(must(files.Read(ctx, "a/big"))))
	report("size", must(files.Stat(ctx, "a/moved")).Size)
	var names []string
	for _, entry := range must(files.List(ctx, "a")) {
		names = append(names, entry.Name)
	}
	report("entries", names)
	report("upload refused", reason(files.Upload(ctx, "a/big", bytes.NewReader(big), sandyard.WriteOptions{Exclusive: true})))
	check(files.Remove(ctx, "a/big"))
	err := failure(files.Read(ctx, "a/big"))
	report("missing file", []any{errors.Is(err, sandyard.ErrFileNotFound), errors.Is(err, sandyard.ErrNotFound), detail(err, "errno")})
}

func lifecycle(yard *sandyard.Client, box *sandyard.Sandbox) {
	saved := must(box.Snapshot(ctx, sandyard.SnapshotOptions{Scope: pb.SnapshotScope_SNAPSHOT_SCOPE_WORKSPACE}))
	var archive bytes.Buffer
	check(yard.ExportSnapshot(ctx, saved.Id, &archive))
	imported := must(yard.ImportSnapshot(ctx, &archive, nil))
	report("import refused", reason(failure(yard.ImportSnapshot(ctx, bytes.NewReader(big), nil))))
	forks, _, err := box.Fork(ctx, 1, sandyard.SnapshotOptions{})
	check(err)
	var contents []string
	for _, other := range append(forks, must(yard.Create(ctx, &pb.SandboxSpec{Snapshot: imported.Id}))) {
		contents = append(contents, string(must(other.Files().Read(ctx, "a/moved"))))
		check(other.Delete(ctx))
	}
	report("copies", contents)
	check(errors.Join(yard.DeleteSnapshot(ctx, saved.Id), yard.DeleteSnapshot(ctx, imported.Id)))

	check(box.Stop(ctx))
	report("stopped", reason(failure(box.Exec(ctx, command{Shell: "true"}))))
	check(must(yard.Get(ctx, box.ID())).Start(ctx))
	report("stale handle", summary(box.Exec(ctx, command{Shell: "cat a/moved"})))
	raw := pb.NewSandboxServiceClient(yard.Conn())
	err = failure(raw.CreateSandbox(ctx, &pb.CreateSandboxRequest{Spec: &pb.SandboxSpec{Name: "no spaces"}}))
	report("bad field", detail(yard.Translate(err), "field"))
	providers := must(raw.ListProviders(ctx, &pb.ListProvidersRequest{})).Providers
	report("raw", slices.ContainsFunc(providers, func(p *pb.ProviderInfo) bool { return p.Name == "local" }))
}

func agent(yard *sandyard.Client, folder string) {
	request := &pb.DeployAgentRequest{Env: map[string]string{"GREETING": "Hi"}}
	agent := must(yard.Deploy(ctx, sandyard.Deployment{Folder: folder, Request: request}))
	report("answer", regexp.MustCompile(" from .*!").ReplaceAllString(must(agent.Send(ctx, sandyard.Text("two words"))).Text, ""))
	var kinds []any
	for event, err := range agent.Stream(ctx, sandyard.Text("again")) {
		message := must(event, err).ProtoReflect()
		kinds = append(kinds, message.WhichOneof(message.Descriptor().Oneofs().Get(0)).Name())
	}
	report("updates", kinds)
	check(agent.Delete(ctx))
}

// interrupted lets the test act after the first write.
type interrupted struct {
	action string
	data   []byte
}

func (w *interrupted) Write(data []byte) (int, error) {
	if w.data == nil {
		pause(w.action)
	}
	w.data = append(w.data, data...)
	return len(data), nil
}

func recovery(box *sandyard.Sandbox) {
	pause("lose exec")
	report("lost reply", summary(box.Exec(ctx, command{Shell: "echo x >>exec; cat", Stdin: []byte("input")})))
	pause("lose move")
	report("lost move", reason(box.Files().Move(ctx, "unmoved", "move")))

	download := &interrupted{action: "cut"}
	check(box.Files().Download(ctx, "huge", download))
	report("download", digest(download.data))

	for _, action := range []string{"cut", "kill server", "restart sandbox"} {
		script := `echo x >>"$1"; echo first; until [ -e "$1.go" ]; do sleep 0.05; done; seq 50000`
		output := &interrupted{action: action}
		var last error
		for chunk, err := range must(box.Spawn(ctx, command{Argv: []string{"sh", "-c", script, "sh", action}})).Output(ctx) {
			must(output.Write(chunk.Data))
			last = err
		}
		report(action, []any{reason(last), digest(output.data)})
	}
}

func cancellation(yard *sandyard.Client, box *sandyard.Sandbox) {
	doomed, cancel := context.WithCancel(ctx)
	go func() {
		pause("await start")
		cancel()
	}()
	report("exec", failure(box.Exec(doomed, command{Shell: "touch started; sleep 600", ID: "doomed"})) == context.Canceled)
	report("killed", must(must(box.Attach(ctx, "doomed", 0, 0)).Wait(ctx)).ExitCode())

	cat := must(box.Spawn(ctx, command{Shell: "echo early; cat", KeepStdinOpen: true}))
	brief, stop := context.WithTimeout(ctx, 300*time.Millisecond)
	defer stop()
	report("wait", failure(cat.Wait(brief)) == context.DeadlineExceeded)
	check(cat.Write(ctx, []byte("late")))
	check(cat.CloseStdin(ctx))
	report("went on", summary(cat.Wait(ctx)))

	source := io.MultiReader(bytes.NewReader(big), iotest.ErrReader(io.ErrUnexpectedEOF))
	report("broken source", box.Files().Upload(ctx, "kept", source, sandyard.WriteOptions{}) == io.ErrUnexpectedEOF)
	check(yard.Close())
	report("closed", reason(box.Refresh(ctx)))
}

func report(key string, value any) { fmt.Printf("%s\n", must(json.Marshal([]any{key, value}))) }

// pause lets the test act, and waits until it has.
func pause(action string) {
	report("pause", action)
	must(input.ReadString('\n'))
}

func check(err error) {
	if typed, ok := errors.AsType[*sandyard.Error](err); ok {
		report("error", []string{typed.Reason, typed.Message})
		os.Exit(0)
	} else if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func failure[T any](_ T, err error) error { return err }

func reason(err error) string {
	if typed, ok := errors.AsType[*sandyard.Error](err); ok {
		return typed.Reason
	}
	check(err)
	return "no error"
}

func detail(err error, key string) string { return err.(*sandyard.Error).Details[key] }

func digest(data []byte) string { return fmt.Sprintf("%x", sha256.Sum256(data)) }

func summary(result *sandyard.Result, err error) []any {
	check(err)
	return []any{result.ExitCode(), string(result.Stdout), string(result.Stderr)}
}
