"""`collage run`, which needs only what serving needs."""

import json
from argparse import Namespace

import numpy as np

from collage.errors import CollageError, InputError, summary
from collage.files import check_file_destination, replacing
from collage.graph.samples import read_samples
from collage.runtime.arrays import write_arrays
from collage.runtime.feeds import shape_text
from collage.runtime.session import load


def run_command(arguments: Namespace) -> None:
    check_file_destination(arguments.output)
    session = load(arguments.bundle, threads=arguments.threads, strict=arguments.strict)
    samples = read_samples(
        arguments.inputs, session.get_inputs(), session.get_overridable_initializers()
    )
    if len(samples) != 1:
        raise InputError(f"{arguments.inputs} holds {len(samples)} samples: name one of them.")
    try:
        results = session.run(None, samples[0])
    except CollageError:
        raise
    except Exception as error:
        raise InputError(f"The model fails on {arguments.inputs}: {summary(error)}") from None
    outputs = {own.name: y for own, y in zip(session.get_outputs(), results, strict=True)}
    for name, result in outputs.items():
        if not isinstance(result, np.ndarray):
            raise InputError(f"The output {name!r} is not a tensor: run it with collage.load.")
    with replacing(arguments.output) as partial:
        write_arrays(partial, outputs)
    shapes = {name: result.shape for name, result in outputs.items()}
    if arguments.json:
        print(json.dumps({"output": str(arguments.output), "shapes": shapes}, indent=1))
    else:
        listed = ", ".join(f"{name} ({shape_text(shape)})" for name, shape in shapes.items())
        print(f"Wrote {arguments.output}: {listed}")
