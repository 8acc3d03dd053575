package sandyard

import (
	"bytes"
	"cmp"
	"context"
	"io"

	"google.golang.org/protobuf/proto"

	pb "sandyard.invalid/go/gen"
)

// Files reads and changes a sandbox's files. A relative path starts at its working folder.
type Files struct {
	client        *Client
	sandbox, user string
}

// Files returns the files as the sandbox's user sees them.
func (s *Sandbox) Files() Files { return Files{client: s.client, sandbox: s.ID()} }

// As returns the files as another user, or user:group, sees them.
func (f Files) As(user string) Files { return Files{f.client, f.sandbox, user} }

// Read returns a whole file.
func (f Files) Read(ctx context.Context, path string) ([]byte, error) {
	var content bytes.Buffer
	if err := f.Download(ctx, path, &content); err != nil {
		return nil, err
	}
	return content.Bytes(), nil
}

// Download copies a file to w. It resumes after a drop, or gives [ErrAborted] if the file changed.
func (f Files) Download(ctx context.Context, path string, w io.Writer) error {
	request := &pb.ReadFileRequest{Sandbox: f.sandbox, User: f.user, Path: path}
	var first *pb.FileInfo
	var failure error
	err := stream(ctx, f.client.allow(repeatable), f.client.files.ReadFile, request, func(reply *pb.ReadFileResponse) bool {
		if first = cmp.Or(first, reply.Info); reply.Info != nil && !proto.Equal(first, reply.Info) {
			failure = ErrAborted.saying("%s changed while the connection was down; read it again", path)
			return false
		}
		request.Offset += uint64(len(reply.Data))
		_, failure = w.Write(reply.Data)
		return failure == nil
	})
	return cmp.Or(failure, err)
}

// WriteOptions say how to write a file.
type WriteOptions struct {
	// Mode holds the permission bits. Zero leaves them as they are, or as a shell would make them.
	Mode   uint32
	Append bool
	// Exclusive gives [ErrAlreadyExists] if the path exists.
	Exclusive bool
}

// Write replaces a file, and makes missing parents. A failure keeps the old content.
func (f Files) Write(ctx context.Context, path string, data []byte) error {
	if len(data) > 2*pieceBytes {
		return f.Upload(ctx, path, bytes.NewReader(data), WriteOptions{})
	}
	request := &pb.WriteFileRequest{Sandbox: f.sandbox, User: f.user, Path: path, Content: &pb.WriteFileRequest_Data{Data: data}}
	_, err := call(ctx, f.client.allow(repeatable), f.client.files.WriteFile, request)
	return err
}

// Upload is Write from a reader. After a drop it starts over, if the reader can seek and that is safe.
func (f Files) Upload(ctx context.Context, path string, content io.Reader, options WriteOptions) error {
	header := &pb.WriteFileRequest{Sandbox: f.sandbox, User: f.user, Path: path, Append: options.Append, Exclusive: options.Exclusive}
	if options.Mode != 0 {
		header.Attributes = &pb.FileAttributes{Mode: &options.Mode}
	}
	type step = pb.UploadFileRequest
	_, err := upload[step, pb.UploadFileResponse]{
		method: f.client.files.UploadFile,
		header: &step{Step: &pb.UploadFileRequest_Header{Header: header}},
		data:   func(data []byte) *step { return &step{Step: &pb.UploadFileRequest_Data{Data: data}} },
		commit: func(end *pb.UploadCommit) *step { return &step{Step: &pb.UploadFileRequest_Commit{Commit: end}} },
	}.send(ctx, f.client, policy(!options.Append && !options.Exclusive), content)
	return err
}

// Stat describes a path. A link is not followed.
func (f Files) Stat(ctx context.Context, path string) (*pb.FileInfo, error) {
	request := &pb.StatFileRequest{Sandbox: f.sandbox, User: f.user, Path: path}
	reply, err := call(ctx, f.client.allow(repeatable), f.client.files.StatFile, request)
	return reply.GetInfo(), err
}

// List returns a folder's entries, by name.
func (f Files) List(ctx context.Context, path string) ([]*pb.FileInfo, error) {
	request := &pb.ListDirectoryRequest{Sandbox: f.sandbox, User: f.user, Path: path}
	return collect(ctx, f.client, f.client.files.ListDirectory, request, &request.PageToken, (*pb.ListDirectoryResponse).GetEntries)
}

// MkdirAll is mkdir -p.
func (f Files) MkdirAll(ctx context.Context, path string) error {
	request := &pb.MakeDirectoryRequest{Sandbox: f.sandbox, User: f.user, Path: path, Parents: true}
	_, err := call(ctx, f.client.allow(repeatable), f.client.files.MakeDirectory, request)
	return err
}

// Move is mv -T.
func (f Files) Move(ctx context.Context, source, target string) error {
	request := &pb.MoveFileRequest{Sandbox: f.sandbox, User: f.user, Source: source, Target: target}
	_, err := call(ctx, f.client.allow(once), f.client.files.MoveFile, request)
	return err
}

// Remove removes a file, a link or an empty folder.
func (f Files) Remove(ctx context.Context, path string) error { return f.remove(ctx, path, false) }

// RemoveAll is rm -rf.
func (f Files) RemoveAll(ctx context.Context, path string) error { return f.remove(ctx, path, true) }

func (f Files) remove(ctx context.Context, path string, all bool) error {
	request := &pb.RemoveFileRequest{Sandbox: f.sandbox, User: f.user, Path: path, Recursive: all, AllowMissing: all}
	_, err := call(ctx, f.client.allow(policy(all)), f.client.files.RemoveFile, request)
	return err
}
