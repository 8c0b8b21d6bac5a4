"""The command `returns`: what it runs, what it prints, and how it continues."""

import argparse
import shlex
import signal
import subprocess
import sys
from collections import Counter

import pytest

from benchmarks import returns, returns_report
from benchmarks.process import ROOT, RunError
from benchmarks.runner import Job, run_job
from benchmarks.tasks import FAMILIES, FULL, HELD_OUT_FAMILIES, PLAIN_PPO, TASKS
from paceline.runs.folder import RunFolder

SHORT = "quick-cartpole-6k"


def parse(line):
    parser = argparse.ArgumentParser()
    returns.add_arguments(parser)
    return parser.parse_args(shlex.split(line))


def result(task, seed, mean_return, baseline=False):
    return {"task": task, "seed": seed, "baseline": baseline, "mean_return": mean_return, "seconds": 1.0}


def test_held_out_families_and_final_seeds_need_final():
    tuning, final = returns.plan(parse("--seeds 2")), returns.plan(parse("--seeds 2 --final"))
    assert {job.seed for job in tuning} == {0, 1}
    assert {job.task.family for job in tuning} == set(FAMILIES) - set(HELD_OUT_FAMILIES)
    assert {job.seed for job in final} == {100, 101}
    assert {job.name for job in final} == set(FULL)


@pytest.mark.parametrize(
    "line", ["--tasks hopper", "--tasks popgym-hard-mlp", "--families plants operations", "--seeds 101"]
)
def test_asking_for_what_is_held_out_is_refused(line):
    with pytest.raises(RunError, match="only with --final"):
        returns.plan(parse(line))


def test_quick_tasks_get_ten_seeds_and_others_three():
    jobs = returns.plan(parse("--families signals box2d --no-baseline"))
    seeds = Counter(job.name for job in jobs)
    assert seeds == {"trader": 10, "pricing": 10, "bandit": 10, "lander": 3, "bipedal": 3}


def test_the_baseline_is_plain_ppo_unless_another_is_named():
    def flag_sets(line):
        return [job.flags for job in returns.plan(parse(f"--tasks crop --seeds 1 {line}"))]

    assert flag_sets("") == [(), PLAIN_PPO]
    assert flag_sets("--flags '--gamma 0.9' --versus ''") == [("--gamma", "0.9"), ()]
    with pytest.raises(RunError, match="--no-baseline"):
        flag_sets("--versus ''")


def test_the_report_begins_with_the_worst_regret(capsys):
    seeds = {  # Own returns, and the baseline's. Random play earns 0 on the first two, and 0.5 on the wafer.
        "bandit": ([0.79, 0.8, 0.81], [0.39, 0.4, 0.41]),
        "tictactoe": ([0.19, 0.2, 0.21], [0.79, 0.8, 0.81]),
        "wafer": ([0.6, 0.8, 1.0], [1.0, 0.8, 0.6]),
    }
    runs = [
        result(task, seed, mean_return, baseline)
        for task, sides in seeds.items()
        for baseline, side in zip((False, True), sides, strict=True)
        for seed, mean_return in enumerate(side)
    ]
    returns_report.print_regrets(runs, "the defaults", "plain PPO")
    *_, first, second, third, _, summary = capsys.readouterr().out.splitlines()
    assert first.startswith("| tictactoe |")
    assert "| +0.750 | +0.722 to +0.778 | worse | 0.20 | 0.19 | 0.19; 0.20; 0.21 |" in first
    assert second.startswith("| wafer |")
    assert "| -0.500 | -0.528 to -0.472 | better |" in third
    assert summary.startswith("Mean regret +0.083 ")
    assert "1 better, 1 worse, 1 undecided" in summary


def test_a_comparison_survives_errors_and_is_not_run_twice(tmp_path, capsys):
    args = parse(f"--tasks {SHORT} --seeds 2 --jobs 1 --flags '--gamma 7' --runs {tmp_path}")
    runs = returns.run(args)
    printed = capsys.readouterr()
    assert [(run["seed"], "error" in run) for run in runs] == [(0, True), (0, False), (1, True), (1, False)]
    assert "gamma" in runs[0]["error"]
    assert f"[4/4] {SHORT}, baseline, seed 1" in printed.err
    assert "| 22.5 | failed | failed; failed | - |" in printed.out
    assert "Failed runs: 2." in printed.out

    logs = [job.folder(tmp_path) / "log.txt" for job in returns.plan(args) if job.flags == PLAIN_PPO]
    before = [log.read_text() for log in logs]
    assert returns.run(args) == runs
    assert [log.read_text() for log in logs] == before


def test_a_cooperative_task_reports_the_teams_return_with_sampled_actions():
    run = result("foraging-coop", 0, 0.4) | {"mean_team_return": 0.8}
    assert returns_report.describe(run) == "foraging-coop, seed 0: 0.80, 1.0 s"
    assert "--stochastic" in Job("foraging-coop", TASKS["foraging-coop"], (), 0).eval_arguments


def test_an_unfinished_run_resumes_to_the_same_result(tmp_path):
    job = Job(SHORT, TASKS[SHORT], ("--rollout-steps", "128", "--checkpoint-every", "2048"), 1)
    whole, run = run_job(job, tmp_path), RunFolder(job.folder(tmp_path) / "run")
    first_update = run.metrics()[0]
    run.checkpoint_file(run.versions()[-1]).unlink()
    assert run_job(job, tmp_path)["returns"] == whole["returns"]
    assert run.metrics()[0] == first_update  # A new run would have other timings.


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_command_leaves_no_process_and_continues(tmp_path, stop):
    line = f"--tasks {SHORT} --seeds 8 --no-baseline --jobs 1 --runs {tmp_path}"
    command = [sys.executable, "-m", "benchmarks", "returns", *line.split()]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        first = next(each for each in process.stderr if each.startswith("[1/8]"))
        process.send_signal(stop)
        process.stderr.read()  # It ends when the pool's processes, which share it, have ended too.
    assert 1 <= len(list(tmp_path.rglob("result.json"))) < 8

    runs = returns.run(parse(line))
    assert [run["env_steps"] >= 6000 for run in runs] == [True] * 8
    assert first.endswith(f"{runs[0]['seconds']:.1f} s\n")
