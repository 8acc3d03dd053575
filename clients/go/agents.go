package sandyard

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"io"
	"iter"

	"google.golang.org/protobuf/proto"

	pb "sandyard.invalid/go/gen"
)

// Deployment says what to deploy, and how.
type Deployment struct {
	// Folder is a local one with an agent.toml or a Dockerfile, in place of the request's Source.
	Folder string
	// Request holds the rest, such as Name, Env and Spec. It may be nil.
	Request *pb.DeployAgentRequest
	// OnProgress, if set, gets each step and the output of the set-up.
	OnProgress func(*pb.DeployAgentResponse)
}

// Agent is a handle on one deployed agent, and is safe for concurrent use.
type Agent struct {
	client *Client
	// Info is the instance as it was when the handle was made.
	Info *pb.AgentInstance
}

// Deploy starts an agent, and returns once its card answers.
func (c *Client) Deploy(ctx context.Context, deployment Deployment) (*Agent, error) {
	request := proto.CloneOf(cmp.Or(deployment.Request, &pb.DeployAgentRequest{}))
	request.RequestId = cmp.Or(request.RequestId, rand.Text())
	if (deployment.Folder == "") == (request.Source == nil) {
		return nil, invalid("folder", "give one of Folder and Request.Source")
	}
	if deployment.Folder != "" {
		files, err := c.sendFolder(ctx, deployment.Folder)
		if err != nil {
			return nil, err
		}
		request.Source = &pb.DeployAgentRequest_Put{Put: &pb.PutAgentRequest{Folder: files, DefaultName: defaultName(deployment.Folder)}}
	}
	var instance *pb.AgentInstance
	err := stream(ctx, c.allow(repeatable), c.agents.DeployAgent, request, func(reply *pb.DeployAgentResponse) bool {
		if reply.GetInstance() != nil {
			instance = reply.GetInstance()
		} else if reply.GetHeartbeat() == nil && deployment.OnProgress != nil {
			deployment.OnProgress(reply)
		}
		return true
	})
	if instance == nil {
		return nil, cmp.Or[error](err, ErrUnavailable.saying("the deploy ended without an instance"))
	}
	return &Agent{c, instance}, nil
}

// sendFolder puts a small folder in the request, and uploads a large one as it is packed.
func (c *Client) sendFolder(ctx context.Context, folder string) (*pb.FileSet, error) {
	archive, packer := io.Pipe()
	defer archive.Close()
	go func() { packer.CloseWithError(pack(folder, packer)) }()
	start, err := io.ReadAll(io.LimitReader(archive, pieceBytes))
	if err != nil || len(start) < pieceBytes {
		return &pb.FileSet{Tar: start}, err
	}
	type step = pb.UploadAgentObjectRequest
	reply, err := upload[step, pb.UploadAgentObjectResponse]{
		method: c.agents.UploadAgentObject,
		header: &step{Step: &pb.UploadAgentObjectRequest_Header_{}},
		data:   func(data []byte) *step { return &step{Step: &pb.UploadAgentObjectRequest_Data{Data: data}} },
		commit: func(end *pb.UploadCommit) *step { return &step{Step: &pb.UploadAgentObjectRequest_Commit{Commit: end}} },
	}.send(ctx, c, once, io.MultiReader(bytes.NewReader(start), archive))
	return &pb.FileSet{ObjectId: reply.GetObject().GetId()}, err
}

// GetAgent returns an instance by id or name.
func (c *Client) GetAgent(ctx context.Context, instance string) (*Agent, error) {
	reply, err := call(ctx, c.allow(repeatable), c.agents.GetAgentInstance, &pb.GetAgentInstanceRequest{Instance: instance})
	if err != nil {
		return nil, err
	}
	return &Agent{c, reply.Instance}, nil
}

// Text returns a message that holds only text. Set its ContextId to go on with a conversation.
func Text(text string) *pb.AgentMessage {
	return &pb.AgentMessage{Parts: []*pb.AgentPart{{Content: &pb.AgentPart_Text{Text: text}}}}
}

// Send sends a message and waits until its task has ended or needs input. A server that restarts forgets
// message ids, so after a drop only the caller can decide to send it again.
func (a *Agent) Send(ctx context.Context, message *pb.AgentMessage) (*pb.SendAgentMessageResponse, error) {
	return call(ctx, a.client.allow(once), a.client.agents.SendAgentMessage, &pb.SendAgentMessageRequest{Instance: a.Info.Id, Message: message})
}

// Stream sends a message and yields each update. After a drop, Attach picks the task up again.
func (a *Agent) Stream(ctx context.Context, message *pb.AgentMessage) iter.Seq2[*pb.AgentEvent, error] {
	return updates(ctx, a.client, once, a.client.agents.StreamAgentMessage, &pb.StreamAgentMessageRequest{Instance: a.Info.Id, Message: message})
}

// Attach yields the whole task, then its updates until it has ended or needs input.
func (a *Agent) Attach(ctx context.Context, taskID string) iter.Seq2[*pb.AgentEvent, error] {
	return updates(ctx, a.client, repeatable, a.client.agents.AttachAgentTask, &pb.AttachAgentTaskRequest{Instance: a.Info.Id, TaskId: taskID})
}

func updates[In, Out any](ctx context.Context, c *Client, policy policy, method streaming[In, Out], request *In) iter.Seq2[*pb.AgentEvent, error] {
	return sequence(func(take func(*pb.AgentEvent) bool) error {
		return stream(ctx, c.allow(policy), method, request, func(reply *Out) bool {
			event := any(reply).(interface{ GetEvent() *pb.AgentEvent }).GetEvent()
			return event.GetHeartbeat() != nil || take(event)
		})
	})
}

// Cancel cancels a task.
func (a *Agent) Cancel(ctx context.Context, taskID string) (*pb.AgentTask, error) {
	request := &pb.CancelAgentTaskRequest{Instance: a.Info.Id, TaskId: taskID}
	reply, err := call(ctx, a.client.allow(repeatable), a.client.agents.CancelAgentTask, request)
	return reply.GetTask(), err
}

// Delete ends the agent, and deletes its sandbox unless that is borrowed. A repeat succeeds.
func (a *Agent) Delete(ctx context.Context) error {
	request := &pb.DeleteAgentInstanceRequest{Instance: a.Info.Id, AllowMissing: true}
	_, err := call(ctx, a.client.allow(repeatable), a.client.agents.DeleteAgentInstance, request)
	return err
}
