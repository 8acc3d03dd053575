package sandyard

import (
	"context"
	"errors"
	"io"

	"google.golang.org/grpc"

	pb "sandyard.invalid/go/gen"
)

const pieceBytes = 1 << 20

// An upload sends content of any size: a header, then data, then a commit with the size.
type upload[In, Out any] struct {
	method func(context.Context, ...grpc.CallOption) (grpc.BidiStreamingClient[In, Out], error)
	header *In
	data   func([]byte) *In
	commit func(*pb.UploadCommit) *In
}

// A sourceError is a failure to read the caller's content, which no retry mends.
type sourceError struct{ error }

// send returns the last reply. After a drop, a repeatable upload starts over if its content can seek.
func (u upload[In, Out]) send(ctx context.Context, c *Client, policy policy, content io.Reader) (*Out, error) {
	var start int64
	var err error
	seeker, canSeek := content.(io.Seeker)
	if canSeek {
		start, err = seeker.Seek(0, io.SeekCurrent)
	}
	if !canSeek || err != nil {
		policy = once
	}
	for a := c.allow(policy); ; {
		attempt, cancel := context.WithCancel(ctx)
		var last *Out
		call, err := u.method(attempt)
		sent := err == nil
		if sent {
			last, err = u.transfer(call, content)
		}
		cancel()
		if source, ok := errors.AsType[sourceError](err); ok {
			return nil, source.error
		}
		if err == nil {
			return last, nil
		}
		if err := a.recover(ctx, err, sent); err != nil {
			return nil, err
		}
		if policy == repeatable {
			if _, err := seeker.Seek(start, io.SeekStart); err != nil {
				return nil, err
			}
		}
	}
}

func (u upload[In, Out]) transfer(call grpc.BidiStreamingClient[In, Out], content io.Reader) (*Out, error) {
	// Send gives io.EOF once the call has ended, and Recv then says why.
	if err := call.Send(u.header); err != nil && err != io.EOF {
		return nil, err
	}
	if _, err := call.Recv(); err != nil {
		return nil, err
	}
	var last *Out
	var failure error
	answered, finished := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(finished)
		// After `ready` comes one reply: a halt or the result.
		last, failure = call.Recv()
		close(answered)
		for failure == nil {
			_, failure = call.Recv()
		}
	}()
	if err := u.feed(call, content, answered); err != nil {
		return nil, sourceError{err}
	}
	_ = call.CloseSend() // It never fails.
	if <-finished; failure != io.EOF || last == nil {
		return nil, failure
	}
	return last, nil
}

func (u upload[In, Out]) feed(call grpc.BidiStreamingClient[In, Out], content io.Reader, halted <-chan struct{}) error {
	for size := uint64(0); ; {
		// io.ReadFull would pass a source's own io.ErrUnexpectedEOF off as its end.
		piece, err := io.ReadAll(io.LimitReader(content, pieceBytes))
		if err != nil {
			return err
		}
		select {
		case <-halted:
			return nil
		default:
		}
		if len(piece) > 0 && call.Send(u.data(piece)) != nil {
			return nil
		}
		if size += uint64(len(piece)); len(piece) < pieceBytes {
			_ = call.Send(u.commit(&pb.UploadCommit{Size: size})) // Recv reports a failure.
			return nil
		}
	}
}
