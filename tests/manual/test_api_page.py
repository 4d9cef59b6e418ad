"""docs/api.md is what the docstrings make of it, and has exactly the public names."""

import re

import accel
from accel.data import Loader
from docs import api_page
from tests.promises.test_public_interface import RELEASED_NAMES

# Class attributes have no docstring of their own, and stand under their class.
ATTRIBUTES = {"acc.backend", "hook.priority"} | {
    f"runtime.{name}" for name in ("device", "transport", "fused_updates", "matmul_rounding")
}
OWNERS = {
    "accel.Accelerator.": "acc.",
    "accel.Runner.": "runner.",
    "accel.runner.Hook.": "hook.",
    "accel.DistributedRuntime.": "runtime.",
    "accel.runner.EMA.": "EMA.",
    "accel.optim.LAMB.": "LAMB.",
}


def test_it_is_up_to_date():
    assert api_page.PAGE.read_text(encoding="utf-8") == api_page.render(), "Run `make docs`."


def test_it_has_exactly_the_public_names():
    public = {line.partition("(")[0] for line in RELEASED_NAMES} | {"loader"}
    public |= {f"{module.__name__}.{name}" for module in (accel, accel.runner, accel.optim) for name in module.__all__}
    for owner, cls in [("acc", accel.Accelerator), ("loader", Loader)]:
        public |= {f"{owner}.{name}" for name in vars(cls) if not name.startswith("_")}
    for path, short in OWNERS.items():
        public = {name.replace(path, short) for name in public}
    page = api_page.render()
    assert sorted(re.findall(r"^### (.*)", page, re.M)) == sorted(public - ATTRIBUTES)
    assert [name for name in ATTRIBUTES if f"\n- `{name.partition('.')[2]}`: " not in page] == []


def test_a_new_method_appears_with_its_whole_docstring(monkeypatch):
    def rest(self, seconds: float, *, where: str = "here") -> bool:
        """Waits.

        Args:
            seconds: How long,
                at most.
            where: The place.

        Returns:
            Whether it helped.

        Example:
            >>> acc.rest(1)
        """

    monkeypatch.setattr(accel.Accelerator, "rest", rest, raising=False)
    paragraphs = [
        "### acc.rest",
        '`acc.rest(seconds, *, where="here")`',
        "Waits.",
        "**Arguments**",
        "- `seconds`: How long, at most.\n- `where`: The place.",
        "**Returns:** Whether it helped.",
        "```pycon\n>>> acc.rest(1)\n```",
    ]
    assert "\n\n".join(paragraphs) in api_page.render()
