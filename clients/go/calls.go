package sandyard

import (
	"context"
	"errors"
	"io"
	"iter"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"
	"google.golang.org/protobuf/types/known/durationpb"
)

type (
	unary[In, Out any]     = func(context.Context, *In, ...grpc.CallOption) (*Out, error)
	streaming[In, Out any] = func(context.Context, *In, ...grpc.CallOption) (grpc.ServerStreamingClient[Out], error)
)

func call[In, Out any](ctx context.Context, a *allowance, method unary[In, Out], request *In) (*Out, error) {
	for {
		// A call has a peer only if it was handed to a connection.
		var server peer.Peer
		reply, err := method(ctx, request, grpc.Peer(&server))
		if err == nil {
			return reply, nil
		}
		if err := a.recover(ctx, err, server.Addr != nil); err != nil {
			return nil, err
		}
	}
}

// undo makes a call on the way out of a failure: briefly, despite cancellation, and hiding no error.
func undo[In, Out any](ctx context.Context, c *Client, method unary[In, Out], request *In) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
	defer cancel()
	a := &allowance{client: c, policy: repeatable, connect: time.Second, reconnect: time.Second}
	if _, err := call(ctx, a, method, request); errors.Is(err, ErrNotFound) {
		// It travels on another connection, and may have overtaken the call that it undoes.
		time.Sleep(250 * time.Millisecond)
		_, _ = call(ctx, a, method, request)
	}
}

// stream hands replies to take until that returns false. After a drop, a repeatable stream sends the
// request again, so keep its offset up to date.
func stream[In, Out any](ctx context.Context, a *allowance, method streaming[In, Out], request *In, take func(*Out) bool) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	for {
		replies, err := method(ctx, request)
		sent := err == nil
		for err == nil {
			var reply *Out
			if reply, err = replies.Recv(); err == nil {
				a.answered()
				a.progress()
				if !take(reply) {
					return nil
				}
			}
		}
		if err == io.EOF && sent {
			return nil
		}
		if err := a.recover(ctx, err, sent); err != nil {
			return err
		}
	}
}

// sequence is an iterator over what produce hands out, and then over its error, if it has one.
func sequence[T any](produce func(take func(T) bool) error) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		if err := produce(func(item T) bool { return yield(item, nil) }); err != nil {
			yield(*new(T), err)
		}
	}
}

// collect gathers every page. token is the request's PageToken.
func collect[In, Out, Item any](
	ctx context.Context, c *Client, method unary[In, Out], request *In, token *string, items func(*Out) []Item,
) ([]Item, error) {
	var all []Item
	for {
		page, err := call(ctx, c.allow(repeatable), method, request)
		if err != nil {
			return nil, err
		}
		all = append(all, items(page)...)
		if *token = any(page).(interface{ GetNextPageToken() string }).GetNextPageToken(); *token == "" {
			return all, nil
		}
	}
}

func optionalDuration(d time.Duration) *durationpb.Duration {
	if d == 0 {
		return nil
	}
	return durationpb.New(d)
}
