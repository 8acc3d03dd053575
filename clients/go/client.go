// Package sandyard is a client for Sandyard: isolated sandboxes and A2A agents.
//
// A call that fails returns an [*Error], or the context's error once that has ended. Calls are retried
// and streams are resumed wherever that cannot do anything twice.
package sandyard

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	pb "sandyard.invalid/go/gen"
)

// Client talks to one server, and is safe for concurrent use.
type Client struct {
	address                          string
	connectTimeout, reconnectTimeout time.Duration
	used, closed                     atomic.Bool

	// Kills and deletes have a connection of their own, so that they never queue behind streams.
	conn, urgentConn  *grpc.ClientConn
	sandboxes, urgent pb.SandboxServiceClient
	files             pb.FileServiceClient
	snapshots         pb.SnapshotServiceClient
	agents            pb.AgentServiceClient
}

// New returns a client, which connects at its first call.
func New(config Config) (*Client, error) {
	var err error
	address := strings.TrimSpace(cmp.Or(config.Address, os.Getenv("SANDYARD_ADDRESS")))
	if address == "" {
		if address, err = defaultAddress(); err != nil {
			return nil, err
		}
	}
	target, options, err := dialOptions(address, config)
	if err != nil {
		return nil, err
	}
	c := &Client{address: address, connectTimeout: config.ConnectTimeout, reconnectTimeout: cmp.Or(config.ReconnectTimeout, time.Minute)}
	if c.conn, err = grpc.NewClient(target, options...); err != nil {
		return nil, invalid("address", "%v", err)
	}
	if c.urgentConn, err = grpc.NewClient(target, options...); err != nil {
		return nil, errors.Join(invalid("address", "%v", err), c.conn.Close())
	}
	c.sandboxes, c.urgent = pb.NewSandboxServiceClient(c.conn), pb.NewSandboxServiceClient(c.urgentConn)
	c.files, c.snapshots, c.agents = pb.NewFileServiceClient(c.conn), pb.NewSnapshotServiceClient(c.conn), pb.NewAgentServiceClient(c.conn)
	return c, nil
}

// Close ends the client's calls. Sandboxes and their commands go on.
func (c *Client) Close() error {
	if c.closed.Swap(true) {
		return nil
	}
	return errors.Join(c.conn.Close(), c.urgentConn.Close())
}

// Conn is for the generated stubs. It sends the token, and retries nothing.
func (c *Client) Conn() grpc.ClientConnInterface { return c.conn }

// Translate turns the gRPC error of a generated stub into an [*Error]. Anything else is returned as it is.
func (c *Client) Translate(err error) error {
	if failure, ok := status.FromError(err); ok && err != nil {
		return translate(failure, true, c.address)
	}
	return err
}

// Create makes a sandbox and returns once it is ready. Ending ctx deletes what was made. spec may be nil.
func (c *Client) Create(ctx context.Context, spec *pb.SandboxSpec) (*Sandbox, error) {
	return c.CreateWith(ctx, spec, CreateOptions{})
}

// CreateOptions are the rarer parts of a create.
type CreateOptions struct {
	// RequestID makes a repeat return the same sandbox. With one, ending ctx deletes nothing.
	RequestID string
	Manifest  *pb.Manifest
}

// CreateWith is [Client.Create] with options.
func (c *Client) CreateWith(ctx context.Context, spec *pb.SandboxSpec, options CreateOptions) (*Sandbox, error) {
	request := &pb.CreateSandboxRequest{Spec: spec, Manifest: options.Manifest, RequestId: cmp.Or(options.RequestID, rand.Text())}
	reply, err := call(ctx, c.allow(repeatable), c.sandboxes.CreateSandbox, request)
	if err != nil {
		if options.RequestID == "" {
			c.undoIfCancelled(ctx, request.RequestId)
		}
		return nil, err
	}
	info := reply.GetSandbox()
	gone := info.GetState() == pb.SandboxState_SANDBOX_STATE_DELETING || info.GetState() == pb.SandboxState_SANDBOX_STATE_DELETED
	if gone && options.RequestID == "" {
		// A retry found that the attempt whose reply was lost had failed.
		return nil, ErrSandboxNotRunning.saying("sandbox %s could not be made: %s", info.GetId(), info.GetEnding().GetMessage())
	}
	return c.sandbox(info), nil
}

// Get returns a sandbox by id or name.
func (c *Client) Get(ctx context.Context, sandbox string) (*Sandbox, error) {
	reply, err := call(ctx, c.allow(repeatable), c.sandboxes.GetSandbox, &pb.GetSandboxRequest{Sandbox: sandbox})
	if err != nil {
		return nil, err
	}
	return c.sandbox(reply.Sandbox), nil
}

// List returns the sandboxes that have all these labels, newest first.
func (c *Client) List(ctx context.Context, labels map[string]string) ([]*Sandbox, error) {
	request := &pb.ListSandboxesRequest{Labels: labels, PageSize: 1000}
	infos, err := collect(ctx, c, c.sandboxes.ListSandboxes, request, &request.PageToken, (*pb.ListSandboxesResponse).GetSandboxes)
	return c.handles(infos), err
}

// Run runs a command in a throw-away sandbox. Each stream is cut at 1 MiB by default. spec may be nil.
func (c *Client) Run(ctx context.Context, spec *pb.SandboxSpec, command Command) (*Result, error) {
	request := &pb.RunRequest{
		Target:    &pb.RunRequest_Spec{Spec: spec},
		ProcessId: cmp.Or(command.ID, rand.Text()),
		Command:   command.message(),
		Stdin:     command.Stdin,
	}
	if command.MaxOutputBytes != 0 {
		request.MaxOutputBytes = &command.MaxOutputBytes
	}
	reply, err := call(ctx, c.allow(repeatable), c.sandboxes.Run, request)
	if err != nil {
		c.undoIfCancelled(ctx, request.ProcessId)
		return nil, err
	}
	return &Result{reply.Stdout, reply.Stderr, reply.StdoutDropped, reply.StderrDropped, reply.Result}, nil
}

func (c *Client) undoIfCancelled(ctx context.Context, requestID string) {
	if ctx.Err() != nil {
		target := &pb.DeleteSandboxRequest_CreateRequestId{CreateRequestId: requestID}
		undo(ctx, c, c.urgent.DeleteSandbox, &pb.DeleteSandboxRequest{Target: target})
	}
}
