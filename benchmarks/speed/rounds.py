"""Run each implementation in a separate process, and schedule their rounds in alternation."""

import multiprocessing
import sys

from benchmarks.speed.implementations import run_worker

SPAWN_CONTEXT = multiprocessing.get_context("spawn")


def time_group(jobs, repeats):
    """Return each implementation's throughputs and statistics."""
    pipes, results = {}, {job.implementation: {} for job in jobs}
    for job in jobs:
        pipes[job.implementation], child_connection = SPAWN_CONTEXT.Pipe()
        SPAWN_CONTEXT.Process(target=run_worker, args=(job, child_connection)).start()
        child_connection.close()
    try:
        for phase in "train", "predict", "predict_in_32s":
            participants = [
                job.implementation for job in jobs if job.is_kgmsa or phase != "predict_in_32s"
            ]
            for round_index in range(1 + repeats):
                for name in participants:
                    pipes[name].send(True)
                    rate = pipes[name].recv()
                    print(
                        f"{jobs[0].corpus} {name} {phase} {round_index}: {rate:.1f}/s",
                        file=sys.stderr,
                    )
                    if round_index:  # round 0 is the warm-up
                        results[name].setdefault(phase, []).append(rate)
            for name in participants:
                pipes[name].send(False)
        return {name: results[name] | pipe.recv() for name, pipe in pipes.items()}
    finally:
        for process in SPAWN_CONTEXT.active_children():
            process.join(timeout=10)
            process.terminate()  # still blocked, waiting for another round
