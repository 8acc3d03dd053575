package sandyard

import (
	"context"
	"errors"
	"iter"
	"slices"
	"sync/atomic"

	pb "sandyard.invalid/go/gen"
)

const sigkill = 9

// Process is a command that has started. Output, Wait, Offsets and Detach are for one goroutine at a time,
// and [Sandbox.Attach] gives another reader. The other methods may be called beside them.
type Process struct {
	client         *Client
	sandbox, id    string
	reader         *outputReader
	kept           Result
	maxOutputBytes uint32

	// What went with the request, until it is known to have arrived.
	inline      *pb.Input
	stopFeeding context.CancelFunc
	feedFailure atomic.Pointer[error]
	// writing is a lock on the two fields below it that a context can stop waiting for.
	writing     chan struct{}
	stdinOffset *uint64
	stdinClosed bool
}

func (c *Client) process(position *pb.AttachProcessRequest) *Process {
	return &Process{
		client:      c,
		sandbox:     position.Sandbox,
		id:          position.ProcessId,
		reader:      &outputReader{client: c, allowance: c.allow(repeatable), position: position},
		stopFeeding: func() {},
		writing:     make(chan struct{}, 1),
	}
}

// ID returns the command's id within its sandbox.
func (p *Process) ID() string { return p.id }

// Offsets says how much has been read, for a later [Sandbox.Attach].
func (p *Process) Offsets() (stdout, stderr uint64) {
	return p.reader.position.StdoutOffset, p.reader.position.StderrOffset
}

// Output yields output until the command ends. If ctx ends or the loop is left, the command goes on, and
// a later read misses nothing.
func (p *Process) Output(ctx context.Context) iter.Seq2[Chunk, error] {
	return sequence(func(take func(Chunk) bool) error {
		defer p.Detach()
		for p.reader.result.Load() == nil {
			if err := p.repeatInlineInput(ctx); err != nil {
				return err
			}
			chunk, err := p.reader.step(ctx)
			if err != nil {
				return err
			}
			if chunk == nil {
				continue
			}
			_, dropped := p.keptOf(*chunk)
			if *dropped += chunk.Missing; !take(*chunk) {
				return nil
			}
		}
		p.stopFeeding()
		if failure := p.feedFailure.Load(); failure != nil {
			return *failure
		}
		return nil
	})
}

// Wait waits for the end. The result holds the output that Output has not taken.
func (p *Process) Wait(ctx context.Context) (*Result, error) {
	for chunk, err := range p.Output(ctx) {
		if err != nil {
			return nil, err
		}
		kept, dropped := p.keptOf(chunk)
		size := len(chunk.Data)
		if p.maxOutputBytes != 0 {
			size = min(size, int(p.maxOutputBytes)-len(*kept))
		}
		*kept = append(*kept, chunk.Data[:size]...)
		*dropped += uint64(len(chunk.Data) - size)
	}
	result := p.kept
	result.Info = p.reader.result.Load()
	return &result, nil
}

func (p *Process) keptOf(chunk Chunk) (data *[]byte, dropped *uint64) {
	if chunk.Stderr {
		return &p.kept.Stderr, &p.kept.StderrDropped
	}
	return &p.kept.Stdout, &p.kept.StdoutDropped
}

// Detach stops reading, so that the command never waits for this handle. Reading again resumes.
func (p *Process) Detach() { p.reader.disconnect() }

// Signal sends a Linux signal to the command's process group.
func (p *Process) Signal(ctx context.Context, number uint32) error {
	request := &pb.SignalProcessRequest{Sandbox: p.sandbox, ProcessId: p.id, Signal: number}
	_, err := call(ctx, p.client.allow(number == sigkill), p.client.urgent.SignalProcess, request)
	return err
}

// Kill ends the command and every descendant.
func (p *Process) Kill(ctx context.Context) error { return p.Signal(ctx, sigkill) }

func (p *Process) abandon(ctx context.Context) {
	undo(ctx, p.client, p.client.urgent.SignalProcess, &pb.SignalProcessRequest{Sandbox: p.sandbox, ProcessId: p.id, Signal: sigkill})
}

// Resize changes the size of the command's terminal.
func (p *Process) Resize(ctx context.Context, rows, columns uint32) error {
	request := &pb.ResizeTerminalRequest{Sandbox: p.sandbox, ProcessId: p.id, Size: &pb.TerminalSize{Rows: rows, Columns: columns}}
	_, err := call(ctx, p.client.allow(repeatable), p.client.sandboxes.ResizeTerminal, request)
	return err
}

// Write gives input to a command that has KeepStdinOpen. It waits while the command does not read.
func (p *Process) Write(ctx context.Context, data []byte) error { return p.give(ctx, data, false) }

// CloseStdin ends the command's input.
func (p *Process) CloseStdin(ctx context.Context) error { return p.give(ctx, nil, true) }

func (p *Process) give(ctx context.Context, data []byte, last bool) error {
	select {
	case p.writing <- struct{}{}:
		defer func() { <-p.writing }()
	case <-ctx.Done():
		return ctx.Err()
	}
	switch {
	case !p.stdinClosed:
		return p.send(ctx, data, last)
	case last:
		return nil
	}
	return ErrFailedPrecondition.saying("the command's input is closed; spawn it with KeepStdinOpen")
}

// beginInput takes over after a request that carried inline, and sends rest beside the reader.
func (p *Process) beginInput(inline, rest []byte, keepOpen bool) {
	p.stdinOffset, p.stdinClosed = new(uint64(len(inline))), !keepOpen
	if len(inline) > 0 {
		p.inline = &pb.Input{Offset: new(uint64), Data: inline, Close: !keepOpen}
	}
	if rest == nil {
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	p.stopFeeding = cancel
	p.writing <- struct{}{}
	go func() {
		defer func() { <-p.writing }()
		if err := p.send(ctx, rest, !keepOpen); err != nil && ctx.Err() == nil {
			// The command must not take part of its input for the whole, nor wait for the rest.
			p.feedFailure.Store(&err)
			p.abandon(ctx)
		}
	}()
}

// repeatInlineInput is for a server that died between starting the command and handing over its input.
func (p *Process) repeatInlineInput(ctx context.Context) error {
	if p.inline == nil || !p.reader.allowance.retried {
		return nil
	}
	if _, err := p.writeStdin(ctx, p.inline); err != nil && !errors.Is(err, ErrFailedPrecondition) {
		return err
	}
	p.inline = nil
	return nil
}

func (p *Process) send(ctx context.Context, data []byte, last bool) (err error) {
	var pieces []*pb.Input
	for piece := range slices.Chunk(data, pieceBytes) {
		pieces = append(pieces, &pb.Input{Data: piece})
	}
	if last {
		pieces = append(pieces, &pb.Input{Close: true})
	}
	for _, piece := range pieces {
		if p.reader.result.Load() != nil {
			break
		}
		// After an attach or a failed write, only the server knows how far the input has come.
		if piece.Offset = p.stdinOffset; piece.Offset == nil {
			if piece.Offset, err = p.writeStdin(ctx, &pb.Input{}); err != nil {
				return err
			}
		}
		if p.stdinOffset, err = p.writeStdin(ctx, piece); err != nil {
			return err
		}
	}
	p.stdinClosed = last
	return nil
}

func (p *Process) writeStdin(ctx context.Context, input *pb.Input) (*uint64, error) {
	a := p.client.allow(repeatable)
	a.answered() // Input belongs to a stream that is under way, and is as patient as that.
	reply, err := call(ctx, a, p.client.sandboxes.WriteStdin, &pb.WriteStdinRequest{Sandbox: p.sandbox, ProcessId: p.id, Input: input})
	if err != nil {
		return nil, err
	}
	return &reply.StdinOffset, nil
}
