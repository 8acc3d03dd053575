"""`agent37`, against the stand-in."""

from harness import Target
from harness.agent37 import StandIn


class Agent37(Target):
    name = provider = "agent37"

    def set_up(self, stack):
        self.vendor = stack.enter_context(StandIn())
        options = self.vendor.options | {"lost_create_seconds": 1}
        self.config = {"providers": {"local": {"enabled": False}, "agent37": options}}

    def destroy(self, server, sandbox):
        self.vendor.destroy(sandbox.provider_ref)

    def leftovers(self, server, sandbox_id):
        return [each["id"] for each in list(self.vendor.instances.values()) if each["name"] == sandbox_id]


TARGETS = [Agent37]
