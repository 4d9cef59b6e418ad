"""The `accel` command."""

import argparse
import importlib.machinery
import importlib.metadata
import importlib.util
import io
import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress

from accel.backends import choice
from accel.checkpoint import format, store
from accel.checkpoint.storage import Place, Storage, explaining_failure
from accel.config import read_settings, template
from accel.config.merging import ENV_FILE, ENV_PREFIX
from accel.config.messages import shorten
from accel.config.model import canonical, key_of
from accel.errors import AccelError, ConfigError
from accel.tools.check import check
from accel.tools.diff import diff
from accel.tools.job import OPTIONS, JobFailedError, job_folder, read_options, run_job
from accel.tools.trial.launcher import Script
from accel.tools.verify import verify

# `accel inspect`.


def inspect(storage: Storage, path: Place) -> int:
    """Prints a row for each checkpoint, oldest first. Returns 1 if any is not whole."""
    with explaining_failure("read", path):
        entries = sorted(store.entries(storage, path), key=lambda entry: entry.sequence)
    if not entries:
        raise AccelError(f"There is no checkpoint at {path}. Give one, or the directory that was passed to save().")
    rows = [("checkpoint", "step", "size", "state"), *(_row(storage, entry.path) for entry in entries)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, step, size, state in rows:
        print(f"{name:{widths[0]}}  {step:>{widths[1]}}  {size:>{widths[2]}}  {state}")
    return int(any(state != "whole" for *_, state in rows[1:]))


def _row(storage: Storage, folder: Place) -> tuple[str, str, str, str]:
    step, state = "?", "whole"
    try:
        step = str(format.read_manifest(storage, folder)["step"])
        format.verify(storage, folder)
    except format.DamagedError as damage:
        state = f"damaged: {damage}"
    except (AccelError, OSError) as error:
        state = f"unreadable: {error}"
    size = 0
    with suppress(OSError):  # the state says that it is unreadable
        size = sum(storage.size(file) for file in storage.children(folder) if storage.is_file(file))
    return folder.resolve().name, step, f"{size / 1e6:.1f} MB" if size >= 1e5 else f"{size / 1e3:.1f} kB", state


_STORAGE_TIMEOUT = 240  # seconds, in place of the config key, for the commands that read no config


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit its encoding, as on Windows' pipes
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.command(arguments) or 0)
    except AccelError as error:
        print(f"accel: {error}", file=sys.stderr)
        return error.status if isinstance(error, JobFailedError) else 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="accel", description="One PyTorch training script for every backend.")
    parser.add_argument("--version", action="version", version=_version())
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    config = commands.add_parser("config", help="print a config template that describes every key")
    config.set_defaults(command=lambda _: print(template(), end=""))

    proof = commands.add_parser("check", help="compare each backend that can run here with plain PyTorch")
    proof.set_defaults(command=_check)
    proof.add_argument("--backend", metavar="NAME", help="only this one, which must then be available")
    proof.add_argument("--nproc", type=int, metavar="N", help="processes (default: one per device, or 2 on a CPU)")
    proof.add_argument("--import", dest="module", metavar="MODULE", help="a module that calls register_backend")
    proof.add_argument("--json", action="store_true", help="print JSON in place of tables")

    listing = commands.add_parser("inspect", help="list checkpoints, and whether each is whole")
    listing.set_defaults(command=lambda arguments: inspect(*store.resolve(arguments.path, _STORAGE_TIMEOUT)))
    listing.add_argument("path", metavar="PATH", help="a checkpoint, or a directory of them: a path or a URL")

    compare = commands.add_parser("diff", help="find where two runs part, from their records or checkpoints")
    compare.set_defaults(command=lambda given: diff(given.first, given.second, given.json, _STORAGE_TIMEOUT))
    compare.add_argument("first", metavar="A", help="a record, a checkpoint, or a directory of them for its newest")
    compare.add_argument("second", metavar="B", help="another of the same kind")
    compare.add_argument("--json", action="store_true", help="print JSON in place of text")

    run = commands.add_parser("run", help="run a script on several processes", allow_abbrev=False)
    run.set_defaults(command=_run)
    run.add_argument("--nproc", type=int, metavar="N", help="processes on this host (default: one per device)")
    _add_settings(run)
    torchrun = run.add_argument_group("as in torchrun")
    for option, meaning in OPTIONS.items():
        torchrun.add_argument(option, dest=option, metavar="VALUE", help=meaning)

    purpose = "say whether a script is the same run on one process, on several, and after a resume"
    same = commands.add_parser("verify", help=purpose, allow_abbrev=False)
    same.set_defaults(command=_verify)
    same.add_argument("--updates", type=int, metavar="N", help="how many to compare (default: 20, or a few seconds')")
    same.add_argument("--nproc", type=int, metavar="N", help="how many 'several' is (default: 2)")
    meaning = "more arguments for the run that resumes, as in --resume-with='--resume last.pt'"
    same.add_argument("--resume-with", default="", metavar="ARGS", help=meaning)

    slow = commands.add_parser("profile", help="say where a script's time goes, and what to try", allow_abbrev=False)
    slow.set_defaults(command=_profile)
    slow.add_argument("--updates", type=int, default=20, metavar="N", help="how many to time (default: 20)")
    slow.add_argument("--nproc", type=int, metavar="N", help="processes (default: one per device)")
    slow.add_argument("--trace", metavar="FILE", help="write a timeline for Perfetto")
    for command in (same, slow):
        command.add_argument("--json", action="store_true", help="print JSON in place of text")
        _add_settings(command)
    return parser


def _add_settings(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", metavar="FILE", help="a config that overrides the script's own")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="one key, overriding --config too")
    add("-m", dest="is_module", action="store_true", help="SCRIPT is a module's name, as with python -m")
    add("script", nargs=argparse.PARSER, metavar="SCRIPT", help="the script, and its own arguments")


def _version() -> str:
    try:
        return importlib.metadata.version("accel-torch")
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _check(arguments: argparse.Namespace) -> int:
    if arguments.module is not None:
        sys.path.append(os.getcwd())
        try:
            importlib.import_module(arguments.module.removesuffix(".py"))
        except (ImportError, ValueError, TypeError) as error:
            raise AccelError(f"Cannot import '{arguments.module}': {error}. Give a module's name.") from None
    return check(arguments.backend, arguments.nproc, arguments.json)


def _run(arguments: argparse.Namespace) -> None:
    script = _read_script(arguments)
    options = read_options({name: getattr(arguments, name) for name in OPTIONS})
    nproc = _count_processes(script, arguments.nproc)
    kind = "module" if script.is_module else "script"
    job = {"kind": kind, "argv": script.argv, "environment": script.variables, "prints_failure": True}
    with job_folder() as folder:
        run_job(folder, nproc, job, options)


def _verify(arguments: argparse.Namespace) -> int:
    script = _read_script(arguments)
    _check_counts(arguments, least_processes=2)
    _count_processes(script, nproc := arguments.nproc or 2)
    try:
        to_resume = shlex.split(arguments.resume_with.replace("\\", "/") if os.name == "nt" else arguments.resume_with)
    except ValueError as error:
        raise AccelError(f"Cannot read --resume-with: {error}. Quote its words as for a shell.") from None
    return verify(script, nproc, arguments.updates, to_resume, arguments.json)


def _profile(arguments: argparse.Namespace) -> int:
    from accel.tools.profile import profile  # which loads torch's FSDP, too slowly for every command to wait

    script = _read_script(arguments)
    _check_counts(arguments, least_processes=1)
    return profile(
        script, _count_processes(script, arguments.nproc), arguments.updates, arguments.trace, arguments.json
    )


def _check_counts(arguments: argparse.Namespace, least_processes: int) -> None:
    for name, least in (("nproc", least_processes), ("updates", 1)):
        if (count := getattr(arguments, name)) is not None and count < least:
            raise AccelError(f"--{name} must be {least} or more, not {count}.")


def _read_script(arguments: argparse.Namespace) -> Script:
    argv = arguments.script[1:] if arguments.script[0] == "--" else arguments.script
    if not argv:
        raise AccelError("There is no script after the --. Give its path.")
    if arguments.is_module and not _may_be_module(argv[0]):
        raise AccelError(f"There is no module named '{argv[0]}'. Check the name, or leave -m out to run a file.")
    if not arguments.is_module and not os.path.isfile(argv[0]):
        raise AccelError(f"There is no script at {argv[0]}. Check the path, or pass -m to run a module.")
    return Script(argv, arguments.is_module, _config_variables(arguments.config, arguments.set))


def _count_processes(script: Script, nproc: int | None) -> int:
    """It reads the config, so that a mistake is reported once, and before any process starts."""
    backends = None if nproc else choice.Names()  # with --nproc, it may be one that the script registers itself
    config = read_settings(environ={**os.environ, **script.variables}, backends=backends).config
    return (choice.find(choice.resolve(config)).device_count(config) or 1) if nproc is None else nproc


def _may_be_module(name: str) -> bool:
    """Looks only for its outermost package, since looking further would run that."""
    package = name.partition(".")[0]
    if not package or name.endswith(".py") or package == "__main__":
        return bool(package) and os.path.isdir(package)
    return bool(importlib.machinery.PathFinder.find_spec(package, [os.getcwd()]) or importlib.util.find_spec(package))


def _config_variables(file: str | None, settings: Sequence[str]) -> dict[str, str]:
    variables = {} if file is None else {ENV_FILE: os.path.abspath(os.path.expanduser(file))}
    for setting in settings:
        spelling, equals, text = setting.partition("=")
        if not equals:
            raise ConfigError(f"--set takes KEY=VALUE, such as backend=ddp, not '{shorten(setting)}'.")
        canonical([(spelling, text)], "--set")
        key = key_of(spelling)
        # An empty variable is unset, so this also silences the key's other spellings.
        names = [name for name in os.environ if name.startswith(ENV_PREFIX) and key_of(name[len(ENV_PREFIX) :]) == key]
        variables |= dict.fromkeys(names, "") | {f"{ENV_PREFIX}{key}".upper(): text}
    return variables
