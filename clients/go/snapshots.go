package sandyard

import (
	"cmp"
	"context"
	"crypto/rand"
	"io"

	pb "sandyard.invalid/go/gen"
)

// SnapshotOptions shape a snapshot or a fork.
type SnapshotOptions struct {
	// Scope is by default the widest that the provider has.
	Scope  pb.SnapshotScope
	Labels map[string]string
}

// Snapshot saves the files. A spec whose Snapshot is its id restores them; Skipped lists what was left out.
func (s *Sandbox) Snapshot(ctx context.Context, options SnapshotOptions) (*pb.Snapshot, error) {
	request := &pb.CreateSnapshotRequest{Sandbox: s.ID(), Scope: options.Scope, Labels: options.Labels, RequestId: rand.Text()}
	reply, err := call(ctx, s.client.allow(repeatable), s.client.snapshots.CreateSnapshot, request)
	return reply.GetSnapshot(), err
}

// Fork makes independent copies of the files as they are now, each in a running sandbox. skipped lists
// the paths that could not be copied.
func (s *Sandbox) Fork(ctx context.Context, count uint32, options SnapshotOptions) (copies []*Sandbox, skipped []string, err error) {
	if count == 0 {
		return nil, nil, nil // The protocol takes zero for one.
	}
	request := &pb.ForkSandboxRequest{Sandbox: s.ID(), Count: count, Scope: options.Scope, Labels: options.Labels, RequestId: rand.Text()}
	reply, err := call(ctx, s.client.allow(repeatable), s.client.snapshots.ForkSandbox, request)
	return s.client.handles(reply.GetSandboxes()), reply.GetSkipped(), err
}

// ListSnapshots returns the snapshots that have all these labels, newest first.
func (c *Client) ListSnapshots(ctx context.Context, labels map[string]string) ([]*pb.Snapshot, error) {
	request := &pb.ListSnapshotsRequest{Labels: labels, PageSize: 1000}
	return collect(ctx, c, c.snapshots.ListSnapshots, request, &request.PageToken, (*pb.ListSnapshotsResponse).GetSnapshots)
}

// DeleteSnapshot deletes a snapshot, if it exists. What was made from it is unharmed.
func (c *Client) DeleteSnapshot(ctx context.Context, id string) error {
	_, err := call(ctx, c.allow(repeatable), c.snapshots.DeleteSnapshot, &pb.DeleteSnapshotRequest{Snapshot: id, AllowMissing: true})
	return err
}

// ExportSnapshot copies a workspace snapshot's archive to w. It is whole only if there is no error.
func (c *Client) ExportSnapshot(ctx context.Context, id string, w io.Writer) error {
	var failure error
	err := stream(ctx, c.allow(once), c.snapshots.ExportSnapshot, &pb.ExportSnapshotRequest{Snapshot: id}, func(reply *pb.ExportSnapshotResponse) bool {
		_, failure = w.Write(reply.Data)
		return failure == nil
	})
	return cmp.Or(failure, err)
}

// ImportSnapshot makes a snapshot from an export.
func (c *Client) ImportSnapshot(ctx context.Context, archive io.Reader, labels map[string]string) (*pb.Snapshot, error) {
	header := &pb.ImportSnapshotRequest_Header{Labels: labels, RequestId: rand.Text()}
	type step = pb.ImportSnapshotRequest
	reply, err := upload[step, pb.ImportSnapshotResponse]{
		method: c.snapshots.ImportSnapshot,
		header: &step{Step: &pb.ImportSnapshotRequest_Header_{Header: header}},
		data:   func(data []byte) *step { return &step{Step: &pb.ImportSnapshotRequest_Data{Data: data}} },
		commit: func(end *pb.UploadCommit) *step { return &step{Step: &pb.ImportSnapshotRequest_Commit{Commit: end}} },
	}.send(ctx, c, repeatable, archive)
	return reply.GetSnapshot(), err
}
