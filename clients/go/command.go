package sandyard

import (
	"time"

	pb "sandyard.invalid/go/gen"
)

// Command is a program to run. Set Argv or Shell.
type Command struct {
	Argv []string
	// Shell is a script for sh -c.
	Shell     string
	Env       map[string]string
	Cwd, User string
	// When Timeout has passed, the command and every descendant are killed. Zero means never.
	Timeout time.Duration
	// Terminal runs the command on one. All its output then arrives as stdout.
	Terminal *pb.TerminalSize
	Stdin    []byte
	// KeepStdinOpen leaves the input of a spawned command open for [Process.Write].
	KeepStdinOpen bool
	// MaxOutputBytes keeps only the start of each stream in the result. Zero sets no cap.
	MaxOutputBytes uint32
	// ID names the command, so that another client can repeat the call or attach.
	ID string
}

func (c Command) message() *pb.Command {
	return &pb.Command{
		Argv: c.Argv, Shell: c.Shell, Env: c.Env, Cwd: c.Cwd, User: c.User,
		Timeout: optionalDuration(c.Timeout), Terminal: c.Terminal,
	}
}

// Chunk is a piece of a command's output, or a gap in it.
type Chunk struct {
	// Stderr says which of the two streams it belongs to.
	Stderr bool
	Data   []byte
	// Offset is how many bytes of that stream came before.
	Offset uint64
	// Missing is, for a gap, how many bytes had expired before they were read. Data is then empty.
	Missing uint64
}

// Result is how a command ended, and what it wrote.
type Result struct {
	Stdout, Stderr []byte
	// How many bytes are left out, because of a cap or because they had expired.
	StdoutDropped, StderrDropped uint64
	Info                         *pb.ProcessResult
}

// ExitCode is what a shell would report: 128 plus a signal, 127 for not found, 126 for not executable.
// It is -1 if the command was lost, or could not start for another reason.
func (r *Result) ExitCode() int {
	switch cause := r.Info.GetFailedToStart().GetCause(); {
	case r.Info.GetExited() != nil:
		return int(r.Info.GetExited().Code)
	case r.Info.GetSignalled() != nil:
		return 128 + int(r.Info.GetSignalled().Signal)
	case cause == pb.ProcessResult_FailedToStart_CAUSE_NOT_FOUND:
		return 127
	case cause == pb.ProcessResult_FailedToStart_CAUSE_NOT_EXECUTABLE:
		return 126
	}
	return -1
}

// OK reports whether the command exited with zero, in time.
func (r *Result) OK() bool { return r.ExitCode() == 0 && !r.Info.GetTimedOut() }
