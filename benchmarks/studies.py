"""Run the studies on the results page, and copy their rows into benchmarks/results incrementally.

    python benchmarks/studies.py CORPORA WORK [STUDY ...] [--results DIRECTORY]

CORPORA contains twitter2019/, mmsd2/, mvsa_single/, the label.csv of mosi/, mosei/ and sims/,
mosi_clips/ (label.csv and Raw/), and mustardpp/table.csv, which mustardpp_as_table.py writes.
WORK receives the stores and the unfinished runs. Rerunning the command resumes; on another machine,
the committed rows suffice. To add seeds or models, change STUDIES and run it again.

A study is not resumed if an earlier release built its store with other text cleaning or settings.
To repeat it from the start, pass an empty directory as --results.
"""

import argparse
import contextlib
import shutil
import sys
from pathlib import Path

import kgmsa
from kgmsa.pipeline.experiments import format_command_line
from kgmsa.utils.io import write_atomically

RESULTS = Path(__file__).resolve().with_name("results")
CONFIGS = RESULTS.with_name("study_configs")
#: In copy order, so that an interrupted copy leaves no row without the files it refers to.
COMMITTED_PATTERNS = (
    *("store.sh", "predictions/*.npz", "study.json", "results.csv", "summary.json"),
    *("tune.sh", "search.json", "optuna.log", "best.yaml", "trials.csv"),
)

MINILM, ROBERTA = "sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/roberta-base"
#: The options of `preprocess`. Paths are relative to WORK, so recorded commands are portable.
STORES = {
    name: {
        "dataset": Path(raw).parts[0],
        "raw": f"corpora/{raw}",
        "encoder": encoder,
        "set": overrides,
    }
    for name, raw, encoder, *overrides in [
        ("mvsa-single", "mvsa_single", MINILM, "images.model=microsoft/resnet-50"),
        ("mvsa-single-siglip", "mvsa_single", MINILM),
        ("mosi", "mosi/label.csv", ROBERTA),
        ("sims", "sims/label.csv", "google-bert/bert-base-chinese"),
        ("twitter2019", "twitter2019", MINILM),
        ("twitter2019-no-hashtags", "twitter2019", MINILM, "cleaning.drop_hashtags=true"),
        ("mmsd2", "mmsd2", MINILM),
        ("mosei", "mosei/label.csv", ROBERTA),
    ]
}
STORES["mustardpp"] = {"dataset": "table", "raw": "corpora/mustardpp/table.csv", "encoder": MINILM}
STORES["mosi-clips"] = {
    "dataset": "mosi",
    "raw": "corpora/mosi_clips/Raw",
    "encoder": ROBERTA,
    "transcribe": "openai/whisper-base",
    "set": ["images.model=facebook/dinov2-small", "video.faces=true", "video.max_frames=2"],
}
#: `text` comes first, as the baseline of each confidence interval.
MODELS = {"models": "text,mmkt,kd-msa", "seeds": 3}
FOLDS = {"models": "text,probe,mmkt,kd-msa", "seeds": 3, "folds": 5}
FROZEN_MODELS = (
    "configs/text-fine-tuned.yaml,probe,configs/mmkt-frozen.yaml,configs/kd-msa-frozen.yaml"
)
#: The files have the presets' step count on MOSI, in half as many epochs.
SHORT_MODELS = "configs/text-short.yaml,probe,configs/mmkt-short.yaml,configs/kd-msa-short.yaml"
#: A leaderboard's options override every model's preset, so that all train for as many steps.
MOSI_LEADERBOARD = {
    "models": "text,probe,mmkt,kd-msa,tfn,lmf,mult,misa,mmim,mfm,bbfn,cube-mlp,almt,self-mm,"
    "mag-bert,cenet,tcmcl,concat,hetero-gnn",
    "seeds": 3,
    "encoder": MINILM,
    "epochs": 4,
    "set": ["batch_size=16", "modality_dropout=0.5"],
}
MVSA_LEADERBOARD = {"models": "text,probe,mmkt,kd-msa,hfm,att-bert", "seeds": 3, "epochs": 2}
ABLATIONS = {"suite": ["paper", "modalities"], "seeds": 3}


#: Each study's store, subcommand and options.
STUDIES = {
    "mustardpp": ("mustardpp", "compare", FOLDS),
    "mvsa-single-siglip": ("mvsa-single-siglip", "compare", FOLDS | {"models": FROZEN_MODELS}),
    "mosi-clips": ("mosi-clips", "compare", MODELS | {"models": SHORT_MODELS, "keep_runs": True}),
    "leaderboard-mosi": ("mosi-clips", "compare", MOSI_LEADERBOARD),
    "leaderboard-mvsa-single": ("mvsa-single-siglip", "compare", MVSA_LEADERBOARD),
    "mvsa-single": ("mvsa-single", "compare", MODELS),
    "mvsa-single-mmkt": ("mvsa-single", "ablate", {"model": "mmkt"} | ABLATIONS),
    "mvsa-single-kd-msa": ("mvsa-single", "ablate", {"model": "kd-msa"} | ABLATIONS),
    "mosi": ("mosi", "compare", MODELS),
    "sims": ("sims", "compare", MODELS),
    "twitter2019": ("twitter2019", "compare", MODELS),
    "twitter2019-no-hashtags": ("twitter2019-no-hashtags", "compare", MODELS),
    "mmsd2": ("mmsd2", "compare", MODELS),
    "mosei": ("mosei", "compare", MODELS | {"seeds": 1}),
    **{
        f"{store}-{model}-tune": (store, "tune", {"model": model, "trials": trials})
        for store, trials in [("mvsa-single", 6), ("mmsd2", 7)]
        for model in ("mmkt", "kd-msa")
    },
}


def copy_results(source, target):
    for file in (file for pattern in COMMITTED_PATTERNS for file in source.glob(pattern)):
        with write_atomically(target / file.relative_to(source)) as scratch:
            shutil.copyfile(file, scratch)


def count_rows(directory):
    return sum(len(table.read_bytes().splitlines()) for table in directory.glob("*.csv"))


def run_study(name, results, max_seed_count=None, jobs=1):
    """Run one study in the working directory, and return whether all its runs finished."""
    store, subcommand, options = STUDIES[name]
    preprocess, output_directory = STORES[store] | {"out": f"stores/{store}"}, Path("studies", name)
    kgmsa.preprocess(**preprocess)
    if count_rows(results / name) > count_rows(output_directory):
        copy_results(results / name, output_directory)

    def publish_results(_=None):
        (output_directory / "store.sh").write_text(
            format_command_line("preprocess", preprocess) + "\n", "utf-8"
        )
        copy_results(output_directory, results / name)

    options = {"data": preprocess["out"], **options, "out": output_directory}
    if max_seed_count and "seeds" in options:
        options["seeds"] = min(options["seeds"], max_seed_count)
    if subcommand == "tune":
        # A trial at a time, since a search has no on_update.
        for trials in range(1, options["trials"] + 1):
            study = kgmsa.tune(**options | {"trials": trials})
            (output_directory / "tune.sh").write_text(
                format_command_line(subcommand, options) + "\n", "utf-8"
            )
            publish_results()
        failed = (study.table["state"] == "failed").any()
    else:
        study = getattr(kgmsa, subcommand)(on_update=publish_results, jobs=jobs, **options)
        failed = study.failures
    print(f"{name}\n{study}\n", flush=True)
    return not failed


def run_studies(corpora, work_directory, names, results=RESULTS, **run_options):
    """Return the names of the studies that did not finish."""
    work_directory.mkdir(parents=True, exist_ok=True)
    if (link := work_directory / "corpora").resolve() != corpora.resolve():
        if link.is_symlink():
            link.unlink()
        link.symlink_to(corpora.resolve())
    shutil.copytree(CONFIGS, work_directory / "configs", dirs_exist_ok=True)
    unfinished = []
    with contextlib.chdir(work_directory):
        for name in names:
            try:
                finished = run_study(name, results, **run_options)
            except kgmsa.KgmsaError as error:
                print(f"error: {name}: {error}", file=sys.stderr)
                finished = False
            unfinished += [] if finished else [name]
    return unfinished


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpora", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("studies", nargs="*", help=f"by default all: {', '.join(STUDIES)}")
    parser.add_argument(
        "--results", type=Path, default=RESULTS, help="the directory to resume from and copy to"
    )
    parser.add_argument("--max-seeds", type=int, help="leave the other seeds to a later call")
    parser.add_argument("--jobs", type=int, default=1, help="the parallel runs of a study")
    args = parser.parse_args()
    if not args.corpora.is_dir():
        parser.error(f"{args.corpora} is not a directory")
    for name in set(args.studies) - set(STUDIES):
        parser.error(f"unknown study {name!r}; choose from: {', '.join(STUDIES)}")
    try:
        names = args.studies or STUDIES
        results = args.results.resolve()
        run_options = {"max_seed_count": args.max_seeds, "jobs": args.jobs}
        if unfinished := run_studies(args.corpora, args.work, names, results, **run_options):
            sys.exit(f"unfinished: {', '.join(unfinished)}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
