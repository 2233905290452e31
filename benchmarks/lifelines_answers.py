"""Writes tests/lifelines.json: what lifelines gives on simulated follow-up.

python -m benchmarks.lifelines_answers

lifelines needs an older pandas than the tests use, so it is no dependency of theirs.
"""

import json
from pathlib import Path

import lifelines
import numpy as np

from benchmarks import lives

HORIZONS = [0.5, 1.0, 1.75, 2.5]


def answers(step):
    data = lives.censored(np.random.default_rng(5), 200, step).select("time", "status", "a")
    frame = data.to_pandas()
    curve = lifelines.KaplanMeierFitter().fit(frame["time"], frame["status"] > 0)
    found = {"data": data.to_dict(as_series=False), "horizons": HORIZONS}
    found["kaplan_meier"] = curve.cumulative_density_at_times(HORIZONS).tolist()
    if step:
        # lifelines would order tied events of two kinds, and censorings, by chance. A small shift
        # gives it the usual order, in which events come first.
        frame["time"] += np.select(
            [frame["status"] == 0, frame["status"] == 2], [1e-6, -1e-6], -2e-6
        )
    else:
        cox = lifelines.CoxPHFitter().fit(
            frame.assign(status=frame["status"] == 1),
            "time",
            "status",
            robust=True,
            fit_options={"precision": 1e-12, "r_precision": 1e-14},
        )
        found["cox"] = {"log_ratio": cox.params_["a"], "robust_error": cox.standard_errors_["a"]}
    fitter = lifelines.AalenJohansenFitter(calculate_variance=False)
    incidence = fitter.fit(frame["time"], frame["status"], 1).cumulative_density_["CIF_1"]
    return found | {"aalen_johansen": incidence.asof(HORIZONS).tolist()}


if __name__ == "__main__":
    found = {"lifelines": lifelines.__version__, "untied": answers(0), "tied": answers(0.25)}
    Path("tests/lifelines.json").write_text(json.dumps(found) + "\n")
