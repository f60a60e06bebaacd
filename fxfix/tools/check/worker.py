"""The checking process: `python -m fxfix.tools.check.worker REQUEST ANSWER`."""

import dataclasses
import pickle
import signal
import sys
import warnings
from pathlib import Path
from typing import Any

from fxfix.errors import Error, FallbackWarning
from fxfix.options import Options
from fxfix.simulator import front_end, wheel
from fxfix.target import Target
from fxfix.tools.check import pickling, subject
from fxfix.tools.check.comparison import Comparison, say
from fxfix.tools.check.process import Request
from fxfix.tools.check.result import CheckReport


def answer(request: Request) -> CheckReport:
    options = Options.parse(request.options)
    if request.parcel is None:
        subject.split_location(request.location)  # a mistyped path should not cost a download
    # Before the model is loaded, as its file may import torchair to register a converter.
    front_end.load(wheel.fetch(request.torch_npu, say))
    if request.parcel is None:
        checked = subject.load(request.location)
    else:
        checked, given = pickling.unpack(request.parcel)
        options = Options.parse(given)
    compiler: Any = "torchair" if options.compiler == "auto" else options.compiler
    options = dataclasses.replace(options, compiler=compiler, target=options.target or Target.detect())
    return Comparison(checked, options, request.dynamic, request.backward).run()


def main(asked: Path, answered: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the caller reports Ctrl-C
    warnings.simplefilter("ignore", FallbackWarning)  # the report has them all
    result: CheckReport | Error
    try:
        result = answer(pickle.loads(asked.read_bytes()))
    except Error as error:
        result = error
    answered.write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
