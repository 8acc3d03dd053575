"""Runs one test body against both clients."""

import asyncio
import inspect

import pytest

from sandyard import AsyncClient, Client


class Awaited:
    """Makes an object of the asynchronous client look blocking, by running its loop for each call."""

    def __init__(self, runner, inner):
        self._runner, self._inner = runner, inner

    def _settle(self, value):
        if inspect.isawaitable(value):
            return self._settle(self._runner.run(self._wait(value)))
        if isinstance(value, list):
            return [self._settle(item) for item in value]
        if inspect.isasyncgen(value) or type(value).__name__.startswith("Async"):
            return Awaited(self._runner, value)
        if inspect.ismethod(value):
            return lambda *args, **options: self._settle(value(*args, **options))
        return value

    @staticmethod
    async def _wait(value):
        return await value

    def __getattr__(self, name):
        return self._settle(getattr(self._inner, name))

    def __enter__(self):
        return self._settle(self._inner.__aenter__())

    def __exit__(self, *failure):
        return self._settle(self._inner.__aexit__(*failure))

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self._settle(anext(self._inner))
        except StopAsyncIteration:
            raise StopIteration from None


@pytest.fixture(params=["sync", "async"])
def connect(request):
    """Makes clients of either kind."""
    clients = []
    with asyncio.Runner() as runner:

        def make(*args, **options):
            if request.param == "sync":
                clients.append(Client(*args, **options))
            else:
                clients.append(Awaited(runner, AsyncClient(*args, **options)))
            return clients[-1]

        yield make
        for client in clients:
            client.close()


@pytest.fixture
def either(connect, server):
    return connect(server.address)


@pytest.fixture
def handle(either, box):
    return either.get(box.id)
