"""Turns overrides into requests, adding the site's, the experiment's, and what a task or a named model implies."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from primus.config.compose import compose_over_site, resolved_early
from primus.config.experiments import with_experiments
from primus.config.groups import Catalog
from primus.config.override_files import site_overrides
from primus.config.overrides import Override
from primus.config.schema import Request
from primus.hardware.match import detect_option
from primus.plan.named_model import named_model
from primus.plan.starting_step import run_and_step
from primus.plugins import exists, find
from primus.weights.source import INIT_FROM, INIT_STEP


def requests_for(points: Sequence[Sequence[Override]], catalog: Catalog) -> list[Request]:
    """Returns a request for each list of overrides, such as the points of a sweep."""
    site, requests = site_overrides(catalog), []
    for point in points:
        stated = with_experiments(point, catalog)
        values = resolved_early([*site, *stated], catalog)
        stated += itertools.starmap(Override, run_and_step(values.get(INIT_FROM), values.get(INIT_STEP)).items())
        values = resolved_early(stated, catalog)
        task = values.get("task", "train")
        implied = find("tasks", task).implied(values, catalog) if exists("tasks", task) else {}
        overrides = [*(Override(key, value) for key, value in implied.items()), *stated]
        choices, named = named_model(site, overrides, catalog)
        request = compose_over_site(site, [*overrides, *choices], catalog, lambda: detect_option(catalog), named)
        requests.append(replace(request, overrides=tuple(map(str, point))))
    return requests
