"""``python -m ep_ops train`` and ``python -m ep_ops check``."""

import argparse
import sys
from typing import NoReturn

from ep_ops.cli import as_job_error, check, ranks, train_options


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, where argparse would bury it under the list of all flags."""
        self.exit(2, f"{self.prog.removeprefix('python -m ')}: {message}. See --help.\n")


def main(argv: list[str]) -> int:
    parser = _Parser(prog="python -m ep_ops", description="Mixture-of-Experts ops for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module, summary in (
        ("train", train_options, "train a small MoE language model"),
        ("check", check, "verify every kernel on this machine's device"),
    ):
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return int(vars(args).pop("run")(args))
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        failure = as_job_error(error)
        if failure is None:
            raise
        print(f"ep_ops {args.command}:", *str(failure).splitlines(), file=sys.stderr)
        return failure.status


if __name__ == "__main__":
    status = main(sys.argv[1:])
    if ranks.is_given():
        ranks.leave(status)
    sys.exit(status)
