"""Reads a pod's status."""

from sandyard.errors import FailedPrecondition, ImageError, SandyardError
from sandyard.v1 import sandbox_pb2 as pb
from sandyard.v1.sandbox_pb2 import Ending
from sandyard_server.providers.guest import DEADLINE_EXIT_CODE
from sandyard_server.providers.kubernetes.api import Json

MAIN = "sandbox"
_NODE_LOST = ("DeletionByTaintManager", "DeletionByPodGC")
_NO_IMAGE = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "ImageInspectError")


def container(pod: Json, name: str) -> Json:
    return next((each for each in _containers(pod) if each["name"] == name), {"state": {}})


def condition(pod: Json, kind: str) -> Json:
    return next((each for each in pod["status"].get("conditions", []) if each["type"] == kind), {})


def is_running(pod: Json) -> bool:
    return "running" in container(pod, MAIN)["state"] and "podIP" in pod["status"]


def has_finished(pod: Json) -> bool:
    return pod["status"].get("phase") in ("Failed", "Succeeded")


def ending_of(pod: Json, *, deleted: bool = False) -> Ending | None:
    status, node = pod["status"], pod["spec"].get("nodeName")
    ended = container(pod, MAIN)["state"].get("terminated", {})
    deleted = deleted or "deletionTimestamp" in pod["metadata"]
    if not (deleted or ended or has_finished(pod)):
        return None
    disruption = condition(pod, "DisruptionTarget")
    said = status.get("message") or disruption.get("message") or ""
    if disruption.get("reason") in _NODE_LOST:
        return Ending(reason=pb.END_REASON_NODE_LOST, message=f"its node {node} stopped answering")
    if status.get("reason") == "DeadlineExceeded":
        return Ending(reason=pb.END_REASON_EXPIRED, message="its pod reached the provider's max_pod_seconds")
    if disruption.get("status") == "True" or status.get("reason") == "Evicted":
        return Ending(reason=pb.END_REASON_EVICTED, message=f"its pod was evicted from {node}: {said}")
    # The runtime gives this reason whenever any process was killed so, even long before.
    if ended.get("reason") == "OOMKilled" and ended["exitCode"] == 137 and not deleted:
        return Ending(reason=pb.END_REASON_OUT_OF_MEMORY, message="its pod went over its memory limit")
    if ended.get("exitCode") == DEADLINE_EXIT_CODE:
        return Ending(reason=pb.END_REASON_EXPIRED, message="its lifetime was over")
    if deleted:
        return Ending(reason=pb.END_REASON_LOST, message="its pod was deleted")
    if str(status.get("reason")).startswith("OutOf"):
        return Ending(reason=pb.END_REASON_UNSCHEDULABLE, message=f"{node} turned its pod away: {said}")
    return Ending(reason=pb.END_REASON_LOST, message=f"its pod ended: {_last_words(pod) or said}")


def start_failure(pod: Json) -> SandyardError | None:
    """Why a new pod will never serve, if that is clear by now."""
    if ending := ending_of(pod):
        reason = pb.END_REASON_START_FAILED if ending.reason == pb.END_REASON_LOST else ending.reason
        word = pb.EndReason.Name(reason).removeprefix("END_REASON_").lower()
        return FailedPrecondition(f"the sandbox did not start: {ending.message}", end_reason=word)
    for each in _containers(pod):
        waiting = each["state"].get("waiting", {})
        reason, said = waiting.get("reason", ""), waiting.get("message", "")[:1500]
        # The kubelet limits its own rate of pulls, and tries again.
        if reason in _NO_IMAGE and "QPS exceeded" not in said:
            return ImageError(f"{pod['spec']['nodeName']} cannot get the image {each['image']}: {said}")
        if reason.startswith("CreateContainer") or each["state"].get("terminated", {}).get("exitCode"):
            return FailedPrecondition(f"the sandbox did not start: {said or _last_words(pod)}")
    return None


def progress(pod: Json) -> str:
    if node := pod["spec"].get("nodeName"):
        return f"its pod is starting on {node}"
    return f"its pod waits for a node: {condition(pod, 'PodScheduled').get('message', 'not yet considered')}"


def _containers(pod: Json) -> list[Json]:
    return [*pod["status"].get("initContainerStatuses", []), *pod["status"].get("containerStatuses", [])]


def _last_words(pod: Json) -> str:
    for each in _containers(pod):
        ended = each["state"].get("terminated")
        if ended and (ended["exitCode"] or each["name"] == MAIN):
            said = ended.get("message", "").strip()[-1000:]
            return f"container {each['name']} exited with code {ended['exitCode']}. {said}".strip()
    return ""
