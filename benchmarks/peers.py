"""Sandyard beside plain Docker and three libraries, taking turns on the same image."""

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks import contenders
from benchmarks.arena import Arena, arena, enter_network
from benchmarks.contenders import (
    Contender,
    LlmSandbox,
    OpenAiAgents,
    PlainDocker,
    Sandyard,
    SweRex,
    tar_of,
    wait,
)
from benchmarks.report import Report, milliseconds
from harness import wait_until

CREATE, TRIVIAL = "create to first output, ms", "trivial command, ms"
STREAM, UP, DOWN = "200 MB of output, ms", "100 MB up, ms", "100 MB down, ms"
CHURN, SMALL = "create, run and delete, 16 at a time, per s", "1,000 small files up, ms"
LOCAL, WARM, ON_DOCKER = "Sandyard local", "Sandyard local, warm pool", "Sandyard docker"
DOCKER, BRIDGED = "Docker", "Docker, default bridge"
#: A peer that takes longer over one sample is left out of that measure.
CAP_SECONDS = 8
#: Lets the last contender's clean-up finish, so that the next one does not pay for it.
SETTLE_SECONDS = 0.15


def run(report: Report, *, libraries: bool = True) -> None:
    with arena() as place:
        url, image, yard = place.daemon.url, place.image, place.yard
        local = Sandyard(LOCAL, yard, provider="local", image=image)
        docker, bridged = PlainDocker(DOCKER, url, image, "none"), PlainDocker(BRIDGED, url, image, "bridge")
        field = [local, Sandyard(ON_DOCKER, yard, provider="docker", image=image), docker]
        if libraries:
            field += [SweRex(image), OpenAiAgents(url, image), LlmSandbox(url, image)]

        async def enter() -> None:
            enter_network(place.daemon)

        contenders.wait(enter())
        yard.admin.set_pool("warm", 2)
        _creates(report, place, [Sandyard(WARM, yard, profile="warm"), *field, bridged])
        yard.admin.set_pool("warm", 0)
        _churn(report, [local, docker])
        boxes = {contender: contender.start() for contender in field}
        _trivial(report, place, boxes)
        _small_files(report, boxes[local], boxes[docker])
        _bulk(report, boxes)
        for plain in (docker, bridged):
            with contextlib.suppress(TimeoutError):
                _capped(partial(wait, plain.api.close()))
    _judge(report)


def _creates(report: Report, place: Arena, field: list[Contender]) -> None:
    for round_number in range(11):
        for contender in field if round_number < 4 else filter(_has_targets, field):
            for _ in range(5 if contender.name in (LOCAL, WARM) else 1):
                wait_until(lambda: place.yard.admin.pools()[0].ready == 2)
                time.sleep(SETTLE_SECONDS)
                start = time.perf_counter()
                box = contender.start()
                ready = time.perf_counter()
                output = contender.first_output(box)
                if round_number:
                    report.add(CREATE, contender.name, (output - start) * 1000)
                    if contender.name in (ON_DOCKER, DOCKER):
                        report.add("create alone, ms", contender.name, (ready - start) * 1000)
                contender.remove(box)


def _churn(report: Report, field: list[Contender]) -> None:
    for _ in range(3):
        for contender in field:
            count = 320 if contender.name == LOCAL else 32

            def cycle(_: int, contender: Contender = contender) -> None:
                box = contender.start()
                assert contender.run(box, contenders.GREET) == 3
                contender.remove(box)

            with ThreadPoolExecutor(16) as pool:
                start = time.perf_counter()
                list(pool.map(cycle, range(count)))
            report.add(CHURN, contender.name, count / (time.perf_counter() - start))
            time.sleep(1)


def _trivial(report: Report, place: Arena, boxes: dict[Contender, Any]) -> None:
    true = shutil.which("true") or "/bin/true"
    health = health_pb2_grpc.HealthStub(place.yard.rpc.channel)
    subjects: dict[str, tuple[Callable[[], object], int]] = {
        "floor: fork and exec": (lambda: os.waitpid(os.posix_spawn(true, [true], {}), 0), 50),
        "floor: empty gRPC call": (lambda: health.Check(health_pb2.HealthCheckRequest()), 50),
    }
    for contender, box in boxes.items():
        quick = isinstance(contender, Sandyard | SweRex)
        subjects[contender.name] = (lambda c=contender, b=box: c.run(b, ["true"]), 50 if quick else 3)
    for round_number in range(11):
        for name, (work, repeats) in subjects.items():
            time.sleep(SETTLE_SECONDS / 3)
            times = [milliseconds(work) for _ in range(repeats)]
            report.add(TRIVIAL, name, *(times if round_number else ()))


def _small_files(report: Report, box: Any, container: Any) -> None:
    archive = tar_of({f"d{n % 20}/f{n}": os.urandom(1024) for n in range(1000)})
    for number in range(10):
        folder = f"/workspace/small{number}"
        box.mkdir(folder)
        report.add(SMALL, LOCAL, milliseconds(lambda folder=folder: box.write_tar(folder, archive)))
        wait(container.put_archive("/workspace", tar_of({f"small{number}/.keep": b""})))
        report.add(
            SMALL, DOCKER, milliseconds(lambda folder=folder: wait(container.put_archive(folder, archive)))
        )


def _bulk(report: Report, boxes: dict[Contender, Any]) -> None:
    # Text, since one peer cannot carry other bytes.
    data = os.urandom(50_000_000).hex().encode()
    print_it = ["cat", contenders.FILE, contenders.FILE]
    measures: dict[str, Callable[[Contender, Any], bool]] = {
        UP: lambda contender, box: contender.upload(box, data) is None,
        DOWN: lambda contender, box: contender.download(box) == len(data),
        STREAM: lambda contender, box: contender.run(box, print_it) == 2 * len(data),
    }

    def sample(measure: str, contender: Contender) -> float:
        if measure == UP:
            contender.run(boxes[contender], ["rm", "-f", contenders.FILE])
        os.sync()
        start = time.perf_counter()
        assert measures[measure](contender, boxes[contender]), "bytes were missing"
        return (time.perf_counter() - start) * 1000

    for measure in measures:
        for _ in range(5):
            for contender in filter(_has_targets, boxes):
                report.add(measure, contender.name, sample(measure, contender))
    # The libraries come last and once each, since a call that stalls goes on using this process.
    for contender in (each for each in boxes if not _has_targets(each)):
        problem = ""
        for measure in measures:
            if problem:
                report.absent[measure, contender.name] = "not tried after that"
                continue
            try:
                report.add(measure, contender.name, _capped(partial(sample, measure, contender)))
            except Exception as error:
                stalled = isinstance(error, TimeoutError)
                problem = f"over {CAP_SECONDS} s" if stalled else f"failed: {type(error).__name__}"
                report.absent[measure, contender.name] = problem
        with contextlib.suppress(Exception):
            _capped(partial(contender.remove, boxes[contender]))


def _has_targets(contender: Contender) -> bool:
    return isinstance(contender, Sandyard | PlainDocker)


def _capped(work: Callable[[], Any]) -> Any:
    outcome: Future[Any] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    return outcome.result(CAP_SECONDS)


def _judge(report: Report) -> None:
    report.at_least(
        "create to first output, `local`, against Docker", report.ratio(CREATE, DOCKER, LOCAL), 20
    )
    report.at_least(
        "the same against Docker with its default bridge", report.ratio(CREATE, BRIDGED, LOCAL), 20
    )
    report.at_least("the same from a warm pool, against Docker", report.ratio(CREATE, DOCKER, WARM), 50)
    report.at_most(
        "create on `docker`, against Docker's own", report.ratio("create alone, ms", ON_DOCKER, DOCKER), 1.1
    )
    for ours in (LOCAL, ON_DOCKER):
        provider = f"`{ours.split()[1]}`"
        report.at_least(
            f"trivial command, {provider}, against Docker", report.ratio(TRIVIAL, DOCKER, ours), 20
        )
        if "swe-rex" in report.samples[TRIVIAL]:
            report.at_least(
                f"trivial command, {provider}, against swe-rex", report.ratio(TRIVIAL, "swe-rex", ours), 1.5
            )
    report.at_least("streamed output", 200_000 / report.median(STREAM, LOCAL), 500, "MB/s")
    report.at_least("streamed output, against Docker", report.ratio(STREAM, DOCKER, LOCAL), 3)
    report.at_least("100 MB up, against Docker", report.ratio(UP, DOCKER, LOCAL), 2)
    report.at_least("100 MB down, against Docker", report.ratio(DOWN, DOCKER, LOCAL), 2)
    report.at_least("1,000 small files up, against Docker", report.ratio(SMALL, DOCKER, LOCAL), 1)
    report.at_least("create, run and delete, against Docker's rate", report.ratio(CHURN, LOCAL, DOCKER), 20)
