package sandyard

import (
	"fmt"
	"strings"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Error is a failure of the service. A command's non-zero exit is a result, never one of these.
type Error struct {
	Code codes.Code
	// Reason is the stable reason in google.rpc.ErrorInfo.
	Reason  string
	Message string
	// Details has such keys as "field" for bad input and "errno" for a file error.
	Details map[string]string
}

// The kinds of [Error], for [errors.Is].
var (
	ErrInvalidArgument    = kind(codes.InvalidArgument)
	ErrNotFound           = kind(codes.NotFound)
	ErrAlreadyExists      = kind(codes.AlreadyExists)
	ErrUnauthenticated    = kind(codes.Unauthenticated)
	ErrPermissionDenied   = kind(codes.PermissionDenied)
	ErrFailedPrecondition = kind(codes.FailedPrecondition)
	ErrAborted            = kind(codes.Aborted)
	ErrOutOfRange         = kind(codes.OutOfRange)
	ErrResourceExhausted  = kind(codes.ResourceExhausted)
	ErrDataLoss           = kind(codes.DataLoss)
	ErrDeadlineExceeded   = kind(codes.DeadlineExceeded)
	ErrUnavailable        = kind(codes.Unavailable)
	ErrInternal           = kind(codes.Internal)
)

// Narrower kinds. An error of one of these also matches the kind that it narrows.
var (
	ErrFileNotFound      = ErrNotFound.narrow("FILE_NOT_FOUND")
	ErrUnsupported       = ErrFailedPrecondition.narrow("UNSUPPORTED")
	ErrSandboxNotRunning = ErrFailedPrecondition.narrow("SANDBOX_NOT_RUNNING")
	ErrImage             = ErrFailedPrecondition.narrow("IMAGE_ERROR")
	ErrAgent             = ErrFailedPrecondition.narrow("AGENT_ERROR")
	ErrProvider          = ErrUnavailable.narrow("PROVIDER_ERROR")
	ErrGuest             = ErrUnavailable.narrow("GUEST_ERROR")
)

func (e *Error) Error() string { return e.Message }

// Is reports whether e is of the target's kind.
func (e *Error) Is(target error) bool {
	other, ok := target.(*Error)
	return ok && (other.Reason == e.Reason || other.Reason == code.Code(e.Code).String())
}

func kind(c codes.Code) *Error { return (&Error{Code: c}).narrow(code.Code(c).String()) }

func (e *Error) narrow(reason string) *Error {
	return &Error{Code: e.Code, Reason: reason, Message: reason}
}

func (e *Error) saying(format string, args ...any) *Error {
	return &Error{e.Code, e.Reason, fmt.Sprintf(format, args...), map[string]string{}}
}

func (e *Error) with(key, value string) *Error {
	e.Details[key] = value
	return e
}

func invalid(field, format string, args ...any) error {
	return ErrInvalidArgument.saying(field+": "+format, args...).with("field", field)
}

// sentByServer is nil if the failure came from gRPC or from something on the path.
func sentByServer(failure *status.Status) *Error {
	for _, detail := range failure.Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok && info.Domain == "sandyard" {
			found := kind(failure.Code()).narrow(info.Reason).saying("%s", failure.Message())
			for key, value := range info.Metadata {
				found.with(key, value)
			}
			return found
		}
	}
	return nil
}

// isDropped says whether a failure that the server did not send means that the connection broke.
func isDropped(failure *status.Status) bool {
	return failure.Code() == codes.Unavailable || failure.Code() == codes.Canceled ||
		containsAny(failure.Message(), "RST_STREAM", "unexpected EOF")
}

func translate(failure *status.Status, sent bool, address string) *Error {
	text := failure.Message()
	switch found := sentByServer(failure); {
	case found != nil:
		if found.Is(ErrUnauthenticated) && !strings.Contains(text, "SANDYARD_TOKEN") {
			found.Message = fmt.Sprintf("%s. Pass a token for %s, or set SANDYARD_TOKEN.", strings.TrimSuffix(text, "."), address)
		}
		return found
	case isDropped(failure) && !sent:
		cause := strings.Trim(strings.TrimPrefix(text, "connection error: desc = "), `"`)
		return ErrUnavailable.saying("no Sandyard server answers at %s (%s). %s", address, cause, advise(cause)).with("address", address)
	case isDropped(failure):
		return ErrUnavailable.saying("lost the connection to %s (%s); what was asked for may have happened", address, text).with("address", address)
	case failure.Code() == codes.Unimplemented:
		return ErrUnsupported.saying("%s lacks this call; is it an older server? (%s)", address, text)
	case containsAny(text, "larger than max", "error while marshaling"):
		return ErrInvalidArgument.saying("request: cannot be sent (%s)", text).with("field", "request")
	}
	return kind(failure.Code()).saying("%s", text)
}

func advise(cause string) string {
	switch {
	case containsAny(cause, "handshake failed", "tls:", "x509:"):
		return "Check the CA, the client certificate and the server's name, and that it uses TLS."
	case containsAny(cause, "permission denied"):
		return "Only the user who started the server may open its socket."
	case containsAny(cause, "EOF", "reset by peer", "broken pipe"):
		return "If the server uses TLS, write tls://HOST:PORT, with a client certificate if it needs one."
	}
	return "Start one with `sandyard serve`, or set SANDYARD_ADDRESS."
}

func containsAny(text string, signs ...string) bool {
	for _, sign := range signs {
		if strings.Contains(text, sign) {
			return true
		}
	}
	return false
}
