package sandyard

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"slices"
	"sync/atomic"

	pb "sandyard.invalid/go/gen"
)

// Input that fits any pipe goes with the request, and saves a call.
const inlineBytes = 4096

// Sandbox is a handle on one sandbox, and is safe for concurrent use.
type Sandbox struct {
	client *Client
	info   atomic.Pointer[pb.Sandbox]
}

func (c *Client) sandbox(info *pb.Sandbox) *Sandbox {
	s := &Sandbox{client: c}
	s.info.Store(info)
	return s
}

func (c *Client) handles(infos []*pb.Sandbox) (all []*Sandbox) {
	for _, info := range infos {
		all = append(all, c.sandbox(info))
	}
	return all
}

// ID returns the sandbox's id.
func (s *Sandbox) ID() string { return s.Info().GetId() }

// Info returns the record, as of this handle's last call that returned it.
func (s *Sandbox) Info() *pb.Sandbox { return s.info.Load() }

// Refresh reads the record again.
func (s *Sandbox) Refresh(ctx context.Context) error {
	return s.keep(call(ctx, s.client.allow(repeatable), s.client.sandboxes.GetSandbox, &pb.GetSandboxRequest{Sandbox: s.ID()}))
}

// Stop ends every process and keeps the files.
func (s *Sandbox) Stop(ctx context.Context) error {
	return s.keep(call(ctx, s.client.allow(repeatable), s.client.urgent.StopSandbox, &pb.StopSandboxRequest{Sandbox: s.ID()}))
}

// Start starts a stopped or failed sandbox.
func (s *Sandbox) Start(ctx context.Context) error {
	return s.keep(call(ctx, s.client.allow(repeatable), s.client.sandboxes.StartSandbox, &pb.StartSandboxRequest{Sandbox: s.ID()}))
}

// Delete ends every process and removes the files.
func (s *Sandbox) Delete(ctx context.Context) error {
	request := &pb.DeleteSandboxRequest{Target: &pb.DeleteSandboxRequest_Sandbox{Sandbox: s.ID()}}
	return s.keep(call(ctx, s.client.allow(repeatable), s.client.urgent.DeleteSandbox, request))
}

func (s *Sandbox) keep(reply interface{ GetSandbox() *pb.Sandbox }, err error) error {
	if err == nil {
		s.info.Store(reply.GetSandbox())
	}
	return err
}

// Exec runs a command to its end and returns its output. A non-zero exit is not an error. Ending ctx
// kills the command.
func (s *Sandbox) Exec(ctx context.Context, command Command) (*Result, error) {
	process, err := s.Spawn(ctx, command)
	if err != nil {
		return nil, err
	}
	result, err := process.Wait(ctx)
	if err != nil {
		process.stopFeeding()
		process.abandon(ctx)
	}
	return result, err
}

// Spawn starts a command and returns at once. It outlives this client; ctx covers only its start.
func (s *Sandbox) Spawn(ctx context.Context, command Command) (*Process, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	id, inline, rest := cmp.Or(command.ID, rand.Text()), command.Stdin, []byte(nil)
	if len(inline) > inlineBytes && slices.Contains(s.Info().GetEnforced().GetCapabilities(), pb.Capability_CAPABILITY_STDIN) {
		inline, rest = nil, inline
	}
	for {
		generation := s.Info().GetGeneration()
		process := s.client.process(&pb.AttachProcessRequest{Sandbox: s.ID(), ProcessId: id, Generation: generation})
		process.maxOutputBytes = command.MaxOutputBytes
		process.reader.start = &pb.ExecRequest{
			Sandbox:       s.ID(),
			ProcessId:     id,
			Generation:    generation,
			Command:       command.message(),
			Stdin:         inline,
			KeepStdinOpen: command.KeepStdinOpen || rest != nil,
		}
		err := process.reader.open(ctx)
		if err == nil {
			process.beginInput(inline, rest, command.KeepStdinOpen)
			return process, nil
		}
		if ctx.Err() != nil {
			process.abandon(ctx)
		}
		// A refusal of the very first attempt only means that the sandbox was restarted before it.
		if !errors.Is(err, ErrAborted) || process.reader.allowance.maybeDelivered ||
			s.Refresh(ctx) != nil || s.Info().GetGeneration() == generation {
			return nil, err
		}
	}
}

// Attach reads a running or ended command from the given offsets.
func (s *Sandbox) Attach(ctx context.Context, processID string, stdoutOffset, stderrOffset uint64) (*Process, error) {
	process := s.client.process(&pb.AttachProcessRequest{
		Sandbox: s.ID(), ProcessId: processID, StdoutOffset: stdoutOffset, StderrOffset: stderrOffset,
	})
	if err := process.reader.open(ctx); err != nil {
		return nil, err
	}
	return process, nil
}
