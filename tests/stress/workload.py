"""One client's seeded operations, checked against a model of what the server has acknowledged."""

import random
from collections import Counter
from dataclasses import dataclass, field

import sandyard
from sandyard.v1.sandbox_pb2 import END_REASON_LOST

#: What a fault may cause. Any other error is a bug.
EXCUSED = (sandyard.Unavailable, sandyard.SandboxNotRunning, sandyard.Aborted, sandyard.ResourceExhausted)


@dataclass
class Model:
    box: sandyard.Sandbox
    #: What each file may hold, None for not existing. More than one means that a write went unanswered.
    files: dict = field(default_factory=dict)
    label: set = field(default_factory=lambda: {None})
    #: Commands that add a line to the ledger: those known to have done so, and those that may have.
    ran: set = field(default_factory=set)
    sent: set = field(default_factory=set)


class Workload:
    def __init__(self, name, yard, provider):
        self.name, self.yard, self.provider = name, yard, provider
        self.rng = random.Random(name)
        self.models = []
        self.deleted = []
        self.tally = Counter()
        self._serial = 0

    def step(self):
        weights = {self.execute: 40, self.write: 15, self.read: 10, self.audit: 8, self.label: 7}
        weights |= {self.background: 8, self.restart: 2, self.delete: 4, self.fork: 1, self.create: 5}
        (operation,) = self.rng.choices(list(weights), list(weights.values()))
        if not self.models:
            operation = self.create
        elif len(self.models) > 2 and operation in (self.create, self.fork):
            operation = self.delete
        model = self.rng.choice(self.models) if self.models else None
        try:
            operation(model)
            self.tally["answered"] += 1
        except EXCUSED as error:
            self.tally[type(error).__name__] += 1
            if model in self.models:
                self._revive(model)

    def verify(self):
        """Runs once the faults have stopped, so nothing is excused."""
        for model in self.models:
            model.box.start()
            self.audit(model)
            for name in model.files:
                self._check_file(model, name)
        for sandbox_id in self.deleted:
            assert self.yard.get(sandbox_id).state == "deleted"

    def create(self, _):
        box = self.yard.create(provider=self.provider, request_id=self._next(), labels={"client": self.name})
        if box.state == "running":
            self.models.append(Model(box))

    def execute(self, model, detach=False):
        token, count = self._next(), self.rng.choice([0, 10, 1000, 200_000])
        model.sent.add(token)
        process = model.box.spawn(f"echo {token} >>ledger || exit 3; seq {count}", process_id=token)
        if detach:
            process.detach()
            process = model.box.attach(token)
        expected = "".join(f"{n}\n" for n in range(1, count + 1)).encode()
        position = 0
        for chunk in (chunk for chunk in process if chunk.stream == "stdout"):
            position += chunk.missing
            self.tally["declared gaps"] += bool(chunk.missing)
            assert chunk.data == expected[position : position + len(chunk.data)]
            position += len(chunk.data)
        if process.wait().exit_code == 0:
            assert position == len(expected)
            model.ran.add(token)

    def background(self, model):
        try:
            self.execute(model, detach=True)
        except sandyard.NotFound:
            raise AssertionError("a command that had started was forgotten") from None

    def write(self, model):
        name, data = f"file{self.rng.randrange(3)}", self.rng.randbytes(self.rng.choice([0, 100, 1_500_000]))
        model.files.setdefault(name, {None}).add(data)
        model.box.write_file(name, data)
        model.files[name] = {data}

    def read(self, model):
        self._check_file(model, f"file{self.rng.randrange(3)}")

    def audit(self, model):
        # A full disk can cut a line short, so tokens are looked for, not split apart.
        ledger = (self._content(model, "ledger") or b"").decode()
        counts = {token: ledger.count(token) for token in model.sent}
        assert all(count <= 1 for count in counts.values()), f"a command ran twice: {counts}"
        assert all(counts[token] for token in model.ran), "an acknowledged command left no trace"
        model.box.refresh()
        assert model.box.info.spec.labels.get("mark") in model.label

    def label(self, model):
        model.label.add(mark := self._next())
        model.box.update(labels={"mark": mark})
        model.label = {mark}

    def restart(self, model):
        model.box.stop()
        model.box.start()

    def fork(self, model):
        (copy,) = model.box.fork(1, scope="workspace")
        files = {name: set(contents) for name, contents in model.files.items()}
        self.models.append(
            Model(copy, files, {copy.info.spec.labels.get("mark")}, set(model.ran), set(model.sent))
        )

    def delete(self, model):
        self.models.remove(model)
        model.box.delete()
        self.deleted.append(model.box.id)

    def _check_file(self, model, name):
        assert self._content(model, name) in model.files.get(name, {None}), (
            f"{name} holds what nobody last wrote"
        )

    def _content(self, model, name):
        try:
            return model.box.read_file(name)
        except sandyard.FileNotFound:
            return None

    def _revive(self, model):
        try:
            model.box.refresh()
            if model.box.state != "running":
                # Only Docker's restart may end a sandbox.
                assert self.provider != "local" or model.box.info.ending.reason != END_REASON_LOST, (
                    model.box.info
                )
                model.box.start()
        except EXCUSED:
            pass

    def _next(self):
        self._serial += 1
        return f"{self.name}-{self._serial}-x"
