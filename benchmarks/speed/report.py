"""The speed benchmark's tables."""

from statistics import median

from benchmarks.reporting import format_table
from benchmarks.speed.whole_run import EPOCHS
from benchmarks.speed.workloads import SHAPES

MODELS = {"mmkt": "MMKT", "kd-msa": "KD-MSA"}
TITLES = {
    "self-mm": "Self-MM as shipped",
    "self-mm-equal": "Self-MM at equal precision",
    "plain-mmkt": "Plain MMKT, fp32",
    "plain-kd-msa": "Plain KD-MSA, fp32, batches of 4",
    **MODELS,
}
CORPORA = {name: shape.title for name, shape in SHAPES.items()} | {"twitter2019": "Twitter2019"}
#: The metric and the baseline implementation of each row.
RATIOS = {
    "Training against Self-MM as shipped": ("train", "self-mm"),
    "Training against Self-MM at equal precision": ("train", "self-mm-equal"),
    "Training against the plain version": ("train", "plain-{}"),
    f"A whole {EPOCHS}-epoch run against Self-MM as shipped": ("whole_run_seconds", "self-mm"),
    "Prediction against Self-MM as shipped": ("predict", "self-mm"),
    "The same, held to unsorted batches of 32": ("predict_in_32s", "self-mm"),
    "Prediction against Self-MM at equal precision": ("predict", "self-mm-equal"),
    "Peak memory against Self-MM as shipped": ("peak_bytes", "self-mm"),
}


def format_report(results):
    """Return the ratios, then each corpus's rates."""
    corpora, rate = results["corpora"], results["flops_a_second"]
    shapes = [name for name in corpora if name in SHAPES]
    rows = [
        [title, *(_format_ratios(corpora[name], *comparison) for name in shapes)]
        for title, comparison in RATIOS.items()
    ]
    rows = [row for row in rows if set(row[1:]) - {"not measured / not measured"}]
    sections = [
        format_table(["MMKT / KD-MSA", *(CORPORA[name] for name in shapes)], rows),
        "Samples a second: the median round, and the range. The roofline is a model's matrix "
        f"products at the {rate / 1e9:,.0f} GFLOP/s that this machine reached.",
    ]
    for corpus, results_by_name in corpora.items():
        header = [CORPORA[corpus], "Training", "Prediction", "Peak memory"]
        rows = [row for name in TITLES for row in _iterate_rows(results_by_name, name, rate)]
        sections.append(format_table(header, rows))
        if timed := [
            name for name in TITLES if "whole_run_seconds" in results_by_name.get(name, {})
        ]:
            rows = [
                [TITLES[name], _format_spread(results_by_name[name]["whole_run_seconds"])]
                for name in timed
            ]
            sections.append(
                format_table([CORPORA[corpus], f"Seconds for a whole {EPOCHS}-epoch run"], rows)
            )
    return sections


def _format_ratios(results_by_name, metric, baseline):
    def format_ratio(model):
        if (
            metric not in results_by_name.get(model, {})
            or baseline.format(model) not in results_by_name
        ):
            return "not measured"
        model_values = results_by_name[model][metric]
        baseline_values = results_by_name[baseline.format(model)][metric.removesuffix("_in_32s")]
        if metric == "peak_bytes":
            return f"{model_values / baseline_values:.2f}"
        speedup = median(model_values) / median(baseline_values)
        return f"{1 / speedup if metric.endswith('seconds') else speedup:.1f}×"

    return " / ".join(map(format_ratio, MODELS))


def _iterate_rows(results_by_name, name, flops_per_second):
    if result := results_by_name.get(name):
        rates = [_format_spread(result[phase]) for phase in ("train", "predict")]
        yield [TITLES[name], *rates, f"{result['peak_bytes'] / 1e9:.1f} GB"]
        if "flops" in result:
            rooflines = {
                phase: flops_per_second / flops for phase, flops in result["flops"].items()
            }
            cells = [
                f"{roofline:.0f} ({median(result[phase]) / roofline:.0%} reached)"
                for phase, roofline in rooflines.items()
            ]
            yield [f"{TITLES[name]}'s roofline", *cells, ""]


def _format_spread(rates):
    digits = 0 if min(rates) >= 100 else 1 if min(rates) >= 2 else 2
    return "{:.{n}f} ({:.{n}f} to {:.{n}f})".format(median(rates), min(rates), max(rates), n=digits)
