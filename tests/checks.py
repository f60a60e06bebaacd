"""Run a check in this process, which has the simulator loaded already: a worker costs seconds."""

import dataclasses

from fxfix.options import Options
from fxfix.tools.check import worker
from fxfix.tools.check.comparison import Comparison
from fxfix.tools.check.request import Recipe, Request, Settings
from fxfix.tools.check.subject import Subject

TARGET = "A2:8.3.RC2"


def _split(given, kind):
    return {field.name: given.pop(field.name) for field in dataclasses.fields(kind) if field.name in given}


def checked(model, *args, kwargs=None, more=(), **options):
    settings = Settings(**_split(options, Settings))
    options = Options.parse({"compiler": "torchair", "target": TARGET, **options})
    why_cpu = "that was asked for" if settings.cpu else None
    return Comparison(Subject.of(model, args, kwargs, more), options, settings, why_cpu).run()


def checked_at(location, **options):
    recipe, settings = Recipe(str(location), **_split(options, Recipe)), Settings(**_split(options, Settings))
    return worker.answer(Request(recipe, settings, {"target": TARGET, **options}))
