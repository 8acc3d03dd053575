package sandyard

import (
	"cmp"
	"context"
	"errors"
	"io"
	"sync/atomic"

	pb "sandyard.invalid/go/gen"
)

// An outputReader reads a command's events across as many connections as it takes.
//
// It repeats Exec only until the command is known to have started, and attaches from then on. A sandbox
// forgets old commands, so a late Exec could run one again, where an attach fails.
type outputReader struct {
	client    *Client
	allowance *allowance
	position  *pb.AttachProcessRequest
	start     *pb.ExecRequest
	started   bool
	result    atomic.Pointer[pb.ProcessResult]

	// The open stream, if there is one. It outlasts the context of any one step.
	receive func() (*pb.ProcessEvent, error)
	hangUp  context.CancelFunc
}

func (r *outputReader) open(ctx context.Context) error {
	for !r.started && r.result.Load() == nil {
		if _, err := r.step(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (r *outputReader) disconnect() {
	if r.hangUp != nil {
		r.hangUp()
	}
	r.receive, r.hangUp = nil, nil
}

// step takes one event, or recovers from one failure. It returns the output, if that is what came.
func (r *outputReader) step(ctx context.Context) (*Chunk, error) {
	err := ctx.Err()
	if err == nil && r.receive == nil {
		err = r.connect(ctx)
	}
	sent := err == nil
	if sent {
		defer context.AfterFunc(ctx, r.hangUp)()
		var event *pb.ProcessEvent
		if event, err = r.receive(); err == nil {
			return r.take(event), nil
		}
	}
	r.disconnect()
	if err == io.EOF {
		return nil, ErrUnavailable.saying("the stream of process %s ended with no result", r.position.ProcessId)
	}
	err = r.allowance.recover(ctx, err, sent)
	if failure, ok := errors.AsType[*Error](err); ok && failure.Is(ErrUnavailable) {
		failure.with("process_id", r.position.ProcessId)
	}
	return nil, err
}

func (r *outputReader) connect(ctx context.Context) error {
	link, hangUp := context.WithCancel(context.WithoutCancel(ctx))
	r.hangUp = hangUp
	defer context.AfterFunc(ctx, hangUp)()
	if r.start != nil {
		replies, err := r.client.sandboxes.Exec(link, r.start)
		r.receive = func() (*pb.ProcessEvent, error) {
			reply, err := replies.Recv()
			return reply.GetEvent(), err
		}
		return err
	}
	replies, err := r.client.sandboxes.AttachProcess(link, r.position)
	r.receive = func() (*pb.ProcessEvent, error) {
		reply, err := replies.Recv()
		return reply.GetEvent(), err
	}
	return err
}

func (r *outputReader) take(event *pb.ProcessEvent) *Chunk {
	if started := event.GetStarted(); started != nil {
		r.started, r.start = true, nil
		r.position.Generation = cmp.Or(started.Generation, r.position.Generation)
		r.allowance.answered()
		return nil
	}
	r.allowance.progress()
	var chunk Chunk
	switch event := event.GetEvent().(type) {
	case *pb.ProcessEvent_Output:
		chunk = Chunk{Stderr: isStderr(event.Output.Stream), Offset: event.Output.Offset, Data: event.Output.Data}
	case *pb.ProcessEvent_Gap:
		chunk = Chunk{Stderr: isStderr(event.Gap.Stream), Offset: event.Gap.Offset, Missing: event.Gap.Size}
	case *pb.ProcessEvent_Result:
		r.result.Store(event.Result)
		_, _ = r.receive() // Reading the status lets the call end well, and not as a cancelled one.
		r.disconnect()
		return nil
	default:
		return nil
	}
	offset := &r.position.StdoutOffset
	if chunk.Stderr {
		offset = &r.position.StderrOffset
	}
	*offset = chunk.Offset + uint64(len(chunk.Data)) + chunk.Missing
	return &chunk
}

func isStderr(stream pb.OutputStream) bool { return stream == pb.OutputStream_OUTPUT_STREAM_STDERR }
