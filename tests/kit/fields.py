"""Says what becomes of each field of a client's request, for the tests that walk a whole API."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tests.kit.server import ROOT

DIALECTS_PAGE = (ROOT / "docs/dialects.md").read_text("utf-8")


@dataclass
class Part:
    """One type of object in a request, and a new value for each field, by what that value does."""

    place: Callable[[dict], dict]  # gives a whole request that holds such an object
    sample: dict
    works: dict = field(default_factory=dict)
    hints: dict = field(default_factory=dict)
    refused: dict = field(default_factory=dict)

    @property
    def fields(self):
        return self.works.keys() | self.hints.keys() | self.refused.keys()

    def check(self, meaning, send):
        """`meaning` is all that the server takes from a request, and `send` posts one."""
        plain = self.place(self.sample)
        assert send(plain).status_code == 200, send(plain).text
        for name, value in (self.works | self.hints).items():
            changed = self.place(self.sample | {name: value})
            assert (meaning(changed) != meaning(plain)) == (name in self.works), name
            assert (reply := send(changed)).status_code == 200, reply.text
        for name, value in self.refused.items():
            reply = send(self.place(self.sample | {name: value}))
            assert reply.status_code == 400 and name in reply.text, (name, reply.text)
        assert [
            name for name in self.hints | self.refused if f"`{name}`" not in DIALECTS_PAGE
        ] == []
