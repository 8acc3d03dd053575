"""Why things ended, in words."""

from sandyard.errors import ImageError
from sandyard.v1 import sandbox_pb2 as pb
from sandyard.v1.process_pb2 import ProcessResult
from sandyard.v1.sandbox_pb2 import Ending
from sandyard_server.exhaustion import expected


def expiry() -> Ending:
    return Ending(reason=pb.END_REASON_EXPIRED, message="its lifetime was over")


def failed_start(cause: Exception) -> Ending:
    error = expected(cause)
    reason = pb.END_REASON_IMAGE_PULL_FAILED if isinstance(error, ImageError) else pb.END_REASON_START_FAILED
    if error is None:
        return Ending(reason=reason, message="the server failed to start it; see the server's log")
    # A provider can name a more exact reason, such as `unschedulable`.
    if named := error.details.get("end_reason"):
        reason = pb.EndReason.Value(f"END_REASON_{named.upper()}")
    return Ending(reason=reason, message=error.message[:2048])


def describe_result(result: ProcessResult) -> str:
    if result.timed_out:
        return "timed out"
    if result.out_of_memory:
        return "ran out of memory"
    match result.WhichOneof("outcome"):
        case "exited":
            return f"exited with code {result.exited.code}"
        case "signalled":
            return f"was ended by signal {result.signalled.signal}"
        case "failed_to_start":
            return f"could not start: {result.failed_to_start.message}"
    return f"was lost: {result.lost.message}"
