"""Arguments and options that the tuning commands share."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_DATABASE = Path("kernelfarm.db")

WORKLOAD_HELP = (
    "MODEL.onnx, MODEL.pt2, a name in kf.ops, a file in the text form, "
    "or FILE.py:FUNCTION for one that returns a Workload or a Model."
)

WorkloadName = Annotated[str, typer.Argument(metavar="WORKLOAD", help=WORKLOAD_HELP, show_default=False)]
WorkloadArguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="[NAME=VALUE]...", help="Its arguments or sizes, such as m=1024 or batch_size=1."),
]
DatabaseFile = Annotated[Path, typer.Option("--db", metavar="FILE", help="The tuning records.")]
Threads = Annotated[
    int | None, typer.Option(metavar="N", min=1, max=1024, help="Threads that the kernel runs on.")
]
Flush = Annotated[bool, typer.Option("--flush", help="Times are those with cold caches.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
TargetName = Annotated[
    str | None,
    typer.Option("--target", metavar="TARGET", help="native (the default), a tag, or 'llvm -mcpu=...'."),
]
StoredKey = Annotated[
    str | None, typer.Option("--key", metavar="KEY", help="The target that this key was tuned on.")
]
Untuned = Annotated[
    bool, typer.Option("--untuned", help="Take the search's first choice, without measuring.")
]
Strict = Annotated[
    bool,
    typer.Option("--strict", help="Use no algorithm that rounds otherwise, such as Winograd's, in a model."),
]
Precision = Annotated[
    str | None,
    typer.Option(
        "--precision",
        metavar="float16|bfloat16|tf32",
        help="Compute a model's float32 products in this, with float32 sums.",
    ),
]
OnCpu = Annotated[
    list[str] | None,
    typer.Option(
        "--on-cpu",
        metavar="NODE",
        help="Run this node of a GPU's model on the CPU. Takes *. May be repeated.",
    ),
]
RecordNumber = Annotated[
    int | None,
    typer.Option(
        "--record", metavar="N", min=1, max=2**62, help="This record, in place of a workload's best."
    ),
]
SizingInputs = Annotated[
    Path | None,
    typer.Option("--inputs", metavar="IN.npz", help="Arrays whose shapes give a model its sizes."),
]
OptionalWorkload = Annotated[str | None, typer.Argument(metavar="WORKLOAD", help=WORKLOAD_HELP)]


def refuse_to_overwrite(source: Path, output: Path | None) -> None:
    source, output = source.expanduser(), output and output.expanduser()
    if output and output.exists() and source.exists() and output.samefile(source):
        raise typer.BadParameter(f"writing to {output} would destroy the file that this command reads.")
