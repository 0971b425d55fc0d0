"""``python -m ep_ops train`` and ``python -m ep_ops check``."""

import argparse
import sys

from ep_ops.cli import UsageError, check, train_options


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m ep_ops", description="Mixture-of-Experts ops for PyTorch.")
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
    except UsageError as error:
        print(f"ep_ops {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
