"""Writes docs/api.md from the docstrings of the public names: `make docs`."""

import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import accel
from accel.backends.base.device import LocalRuntime
from accel.data import Loader

PAGE = Path(__file__).with_name("api.md")

# How a script names an object of each class.
INSTANCES = {
    accel.Accelerator: "acc",
    Loader: "loader",
    accel.Runner: "runner",
    accel.runner.Hook: "hook",
    accel.DistributedRuntime: "runtime",
}
# Only accel calls these, although they have no underscore.
PRIVATE = {"runner.state_dict", "runner.load_state_dict"}
ALIASES = {"accel.runner.Runner": "accel.Runner"}

INTRODUCTION = """\
<!-- Written by `make docs` from the docstrings. Edit those, not this file. -->

# API

These names, the [config keys](config.md) and the flags in these pages are public, and keep working in later releases.
Anything else is private, with or without an underscore. To learn accel, start with the [tutorial](tutorial.md).

The commands have their own pages: [`accel run`](backends.md#accel-run), [`accel config`](config.md),
[`accel check`](backends.md#accel-check), [`accel diff`](exact-runs.md#accel-diff) and
[`accel inspect`](checkpoints.md)."""

Entry = tuple[str, Any]


def sections() -> dict[str, list[Entry]]:
    """Every public name, under its heading. What no section names goes into the last."""
    exported = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (accel, accel.runner, accel.optim)
        for name in module.__all__
    }

    def take(*patterns: str) -> list[Entry]:
        found = [path for pattern in patterns for path in exported if re.fullmatch(rf"accel\.{pattern}", path)]
        return [entry for path in dict.fromkeys(found) for entry in with_members(path, exported.pop(path))]

    return {
        "The accelerator": take("get_accelerator", "Accelerator", "Step", "Config"),
        "A loader that is set up": list(with_members("loader", Loader)),
        "The runner and its hooks": take("Runner", r"runner\b.*"),
        "Logging": take("Image", "Histogram", "Hyperparameters"),
        "Optimizer recipes": take(r"optim\b.*"),
        "Backends": take(r"\w+Accelerator", "register_backend", "DistributedRuntime"),
        "Launching and errors": take("launch", ".*"),
    }


def with_members(path: str, public: Any) -> Iterator[Entry]:
    """A name, and for a class the methods and properties that it adds to its public base."""
    yield path, public
    if not inspect.isclass(public) or path in ALIASES:
        return
    bases = [base for base in public.__mro__[1:] if base in INSTANCES]
    inherited = {name for base in bases for name in vars(base)}
    if accel.runner.Hook in bases:
        inherited |= {"state_dict", "load_state_dict"}
    owners = [base for base in reversed(public.__mro__) if base is public or base is LocalRuntime]
    for name in (name for owner in owners for name in vars(owner)):
        member, member_path = getattr(public, name, None), f"{INSTANCES.get(public, public.__name__)}.{name}"
        is_private = name.startswith(("_", "accel_")) or name in inherited or member_path in PRIVATE
        if not is_private and (inspect.isroutine(member) or isinstance(member, property)):
            yield member_path, member


def describe(path: str, public: Any) -> list[str]:
    if path in ALIASES:
        return [f"### {path}", f"The same as {link(ALIASES[path])}."]
    has_arguments = inspect.isroutine(public) or (inspect.isclass(public) and "Args:" in public.__doc__)
    call = [f"`{path}{signature(public)}`"] if has_arguments and public is not accel.Config else []
    return [f"### {path}", *call, *markdown(inspect.cleandoc(public.__doc__))]


def signature(function: Callable[..., object]) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = [param.replace(annotation=param.empty) for param in parameters if param.name != "self"]
    return str(inspect.Signature(bare)).replace("'", '"')


def markdown(docstring: str) -> Iterator[str]:
    """The paragraphs of a docstring in Google's style."""
    for paragraph in re.split(r"\n\n(?=\S)", docstring):
        title, _, indented = paragraph.partition(":\n")
        body = textwrap.dedent(indented)
        if title in ("Args", "Attributes", "Raises"):
            items = re.findall(r"^(\S+): (.*(?:\n .*)*)", body, re.M)
            lines = [wrap(f"- `{name}`: {text}", indent="  ") for name, text in items]
            yield "\n".join([f"**{'Arguments' if title == 'Args' else title}**", "", *lines])
        elif title == "Returns":
            yield wrap(f"**Returns:** {body}")
        elif title == "Example":
            yield f"```pycon\n{body}\n```"
        else:
            yield paragraph


def wrap(text: str, indent: str = "") -> str:
    options = {"subsequent_indent": indent, "break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(" ".join(text.split()), 120, **options)


def link(path: str) -> str:
    return f"[`{path}`](#{path.replace('.', '').lower()})"


def render() -> str:
    found = sections()
    index = [f"| {title} | {', '.join(link(path) for path, _ in entries)} |" for title, entries in found.items()]
    paragraphs = [INTRODUCTION, "\n".join(["| section | names |", "|---|---|", *index])]
    for title, entries in found.items():
        paragraphs += [f"## {title}", *(paragraph for entry in entries for paragraph in describe(*entry))]
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
