"""A task, a model family and a launcher, written against `primus.api` alone."""

import os
import signal
import subprocess
import sys
from dataclasses import dataclass

import psutil

from primus import api


class RollCall(api.Task):
    name = "roll_call"

    @dataclass
    class Settings:
        greeting: str = "here"

    def run(self, rank):
        greeting = api.plugin_settings(rank.config, self.name, self.Settings).greeting
        rank.say(", ".join(rank.world.gather(f"rank {rank.world.rank} {greeting}")))


class Alpaca(api.Decoder):
    name, architecture = "alpaca", "llama3"

    def check(self, config):
        super().check(config)
        if config.model.n_layers % 2:
            raise api.Refusal("An alpaca has an even model.n_layers.")


class Detached(api.Launcher):
    """A launcher whose queue is this machine's process table, and a job is one rank."""

    name = "detached"

    def queues(self, config):
        return True

    def command(self, config, root, runs=1, earlier=0):
        return "Command", f"run_rank({root})"

    def submit(self, config, root, folders):
        code = "import sys; from primus import api; sys.exit(api.run_rank(sys.argv[1], 0, 'only'))"
        jobs = [subprocess.Popen([sys.executable, "-c", code, each.path], start_new_session=True) for each in folders]
        return [api.Ticket(str(job.pid)) for job in jobs]

    def observe(self, job_ids):
        live = {str(each.pid) for each in psutil.process_iter(["status"]) if each.info["status"] != "zombie"}
        return {job_id: api.JobState("RUNNING") for job_id in job_ids if job_id in live}

    def cancel(self, job_ids):
        for job_id in job_ids:
            os.kill(int(job_id), signal.SIGKILL)
