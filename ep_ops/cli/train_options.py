"""The flags of ``train`` and the text that they name, with every check that can be made before a rank starts."""

import argparse
import codecs
import io
import math
import pathlib
import unicodedata
from collections.abc import Callable
from typing import Any

from ep_ops.cli import UsageError, memory, ranks
from ep_ops.lowering import transport
from ep_ops.meta import sizes

_MAX_LR = 1e38  # AdamW's step is up to 1.6 times the rate, and must fit fp32
_SEEDS = range(-(2**63), 2**64)  # what torch.manual_seed takes


def _positive(kind: type) -> Callable[[str], float]:
    def parse(text: str) -> float:
        value: float = kind(text)
        if not 0 < value < math.inf:
            raise argparse.ArgumentTypeError(f"must be positive and finite, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse names the type when it cannot parse a value
    return parse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count, amount = _positive(int), _positive(float)

    def section(title: str) -> Callable[..., None]:
        group = parser.add_argument_group(title)

        def add(flag: str, summary: str, **options: Any) -> None:
            default = "" if options.get("default") is None else " (default: %(default)s)"
            group.add_argument(flag, help=summary + default, **options)

        return add

    add = section("data")
    add("--data", "a text file (default: Python's language reference)", type=pathlib.Path, metavar="FILE")
    add("--encoding", "the file's encoding (default: detected)")
    add("--batch", "sequences a step, over all ranks", type=count, default=16)
    add("--seq-len", "bytes a sequence", type=count, default=64)
    add = section("model")
    add("--layers", "transformer blocks", type=count, default=2)
    add("--dim", "model width, a multiple of 32", type=count, default=128)
    add("--hidden-dim", "expert width", type=count, default=128)
    add("--experts", "experts a layer", type=count, default=8)
    add("--top-k", "experts a token", type=count, default=2)
    add = section("training")
    add("--steps", "the step to stop at", type=count, default=200)
    add("--lr", "AdamW's learning rate", type=amount, default=3e-3)
    add("--seed", "of the weights and the batches", type=int, default=0)
    add("--device", "auto takes a GPU if there is one", choices=("auto", "cpu", "cuda"), default="auto")
    add("--dtype", "bf16 is autocast (default: bf16 on GPU or with --fp8, else fp32)", choices=("fp32", "bf16"))
    add("--fp8", "the experts' FP8 recipe", choices=("rowwise", "blockwise", "mxfp8"))
    add("--eager", "do not compile", action="store_true")
    add("--log-every", "steps between lines of progress", type=count, default=10)
    add = section("ranks: there are ep x fsdp of them")
    add("--ep", "ranks that divide the experts (default: 1, or under torchrun all that --fsdp leaves)", type=count)
    add("--fsdp", "ranks that shard each expert; above 1, FSDP2 shards the rest over all ranks", type=count, default=1)
    add("--capacity-factor", "bound the exchange, and drop what overflows (default: dropless)", type=amount)
    add("--transport", "how tokens cross ranks", choices=transport.names(), default="auto")
    add("--chunks", "parts of a batch, one of which travels while another is multiplied", type=count, default=1)
    add(
        "--ranks-per-node", "of the --ep ranks: a token then crosses to each node once (default: one level)", type=count
    )
    add = section("checkpoints")
    add("--checkpoint-dir", "save here, and resume from here, on any number of ranks", type=pathlib.Path, metavar="DIR")
    add("--checkpoint-every", "steps between checkpoints", type=count, default=50)


def run(args: argparse.Namespace) -> int:
    from ep_ops.cli import checkpoints, train
    from ep_ops.cli.model import HEAD_WIDTH

    given = ranks.given_world()
    args.ep = args.ep or max((given or 1) // args.fsdp, 1)
    world = args.ep * args.fsdp
    for wrong, message in (
        (
            given not in (None, world),
            f"--ep {args.ep} x --fsdp {args.fsdp} is {world}, but torchrun started {given} ranks",
        ),
        (args.experts > sizes.MAX_EXPERTS, f"--experts {args.experts} is more than the limit, {sizes.MAX_EXPERTS}"),
        (args.top_k > sizes.MAX_TOP_K, f"--top-k {args.top_k} is more than the limit, {sizes.MAX_TOP_K}"),
        (args.lr > _MAX_LR, f"--lr {args.lr:g} is more than the limit, {_MAX_LR:g}"),
        (args.seed not in _SEEDS, f"--seed {args.seed} is not between {_SEEDS[0]} and {_SEEDS[-1]}"),
        (
            args.batch * args.seq_len * args.top_k > sizes.MAX_ROWS * world,
            f"--batch {args.batch} x --seq-len {args.seq_len} x --top-k {args.top_k} is more than the limit, "
            f"{sizes.MAX_ROWS} routes on each rank",
        ),
        (args.experts % args.ep, f"--experts {args.experts} does not divide evenly over --ep {args.ep}"),
        (args.batch % world, f"--batch {args.batch} does not divide evenly over {world} ranks"),
        (args.top_k > args.experts, f"--top-k {args.top_k} is more than --experts {args.experts}"),
        (args.dim % HEAD_WIDTH, f"--dim {args.dim} is not a multiple of {HEAD_WIDTH}, the width of a head"),
        (args.capacity_factor and args.ep == 1, "--capacity-factor bounds the exchange, so it needs --ep 2 or more"),
        (args.chunks > sizes.MAX_CHUNKS, f"--chunks {args.chunks} is more than the limit, {sizes.MAX_CHUNKS}"),
        (args.chunks > 1 and args.ep == 1, "--chunks overlaps the exchange, so it needs --ep 2 or more"),
        (
            args.ep % (args.ranks_per_node or 1),
            f"--ranks-per-node {args.ranks_per_node} does not divide --ep {args.ep}",
        ),
        (args.encoding and not args.data, "--encoding describes --data, which was not given"),
    ):
        if wrong:
            raise UsageError(f"{message}.")
    kind = ranks.device_type(args.device)
    args.dtype = args.dtype or ("bf16" if kind == "cuda" or args.fp8 else "fp32")
    memory.check(args, kind, ranks.local_ranks(world))
    text, source = read_text(args.data, args.encoding, args.seq_len + 1)
    resume = checkpoints.latest(args.checkpoint_dir, train.model_shape(args)) if args.checkpoint_dir else None
    try:
        return ranks.run_on_ranks(world, kind, train.train, args, text, source, resume)
    finally:
        # A rank that dies while saving cannot tidy up. Under torchrun, other ranks may still be writing.
        if args.checkpoint_dir and given is None:
            checkpoints.discard_unfinished(args.checkpoint_dir)


def read_text(path: pathlib.Path | None, encoding: str | None, least: int) -> tuple[bytes, str]:
    """The text as UTF-8 with plain newlines, and where it came from. With no ``path``, Python's language reference."""
    if path is None:
        from pydoc_data.topics import topics

        text, source = "\n".join(topics[name] for name in sorted(topics)), "pydoc_data.topics"
    else:
        text, source = _read_file(path, encoding)
    data = unicodedata.normalize("NFC", text.lstrip("\ufeff")).encode()
    if len(data) < least:
        raise UsageError(
            f"{source} is too short: it has {len(data)} bytes of text, and one sequence needs {least}. "
            "Give more text, or lower --seq-len."
        )
    return data, source


def _detect_encoding(raw: bytes) -> str | None:
    try:
        import chardet
    except ModuleNotFoundError as error:  # a checkout may run on a machine that installs nothing
        raise UsageError("detecting the encoding of --data needs chardet. Install it, or pass --encoding.") from error
    return chardet.detect(raw, max_bytes=len(raw) + 1)["encoding"]


def _read_file(path: pathlib.Path, named: str | None) -> tuple[str, str]:
    try:
        raw = path.read_bytes()
        encoding = named or _detect_encoding(raw)
        if encoding is None:
            raise UsageError(f"{path} does not look like text. If it is, name its encoding with --encoding.")
        "".encode(encoding)  # refuses codecs that are not for text, such as base64
        decoder = codecs.getincrementaldecoder(encoding)()
        text = decoder.decode(raw)  # holds back a last character that is cut short, as `head -c` leaves one
    except OSError as error:
        reason = "the file does not exist" if isinstance(error, FileNotFoundError) else error.strerror
        raise UsageError(f"cannot read --data {path}: {reason}.") from error
    except LookupError as error:
        raise UsageError(f"--encoding {named} is not a text encoding that Python knows.") from error
    except UnicodeError as error:
        raise UsageError(f"{path} is not valid {encoding}: {error}. Name its encoding with --encoding.") from error
    how = encoding if named else f"detected as {encoding}; --encoding overrides it"
    if decoder.getstate()[0]:
        how += "; its last character is cut short, and left out"
    return io.StringIO(text, newline=None).read(), f"{path} ({how})"
