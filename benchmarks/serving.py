"""Time a followed policy and the service beside their peers, and watch memory over 100 swaps.

The policies are PPO's for CartPole, with 64 x 64 networks, and the store is SQLite. Methods take
turns in each round, and a figure is the median of the rounds.

A request whose body is never read takes one call between Serve's proxy and the replica. One that
is read takes three, and ours takes two.
"""

import argparse
import asyncio
import json
import statistics
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path
from timeit import timeit

import aiohttp
import numpy as np
import psutil
import ray
import requests
from acting import stepper
from ray import serve
from ray.rllib.algorithms.ppo import PPOConfig

from rl_tracking import export_policy, follow, load_best_model, log_model, promote, serve_app
from rl_tracking.serving._app import QUIET
from rl_tracking.serving._serve_internals import keep_replica_port_local
from rl_tracking.utils.notices import logger

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.servers import free_port, running

SEEN = [0.0, 0.0, 0.1, 0.0]
ROUNDS, SECONDS_PER_TURN, CLIENTS = 9, 1.5, (1, 32)
EVERY, PROMOTIONS, SWAPS = 1.0, 12, 100


def register() -> None:
    for name, model in (("plain", {}), ("lstm", {"use_lstm": True, "lstm_cell_size": 64})):
        config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
        config.rl_module(model_config={"fcnet_hiddens": [64, 64], "max_seq_len": 20, **model})
        algo = config.training(train_batch_size_per_learner=400, num_epochs=1).build_algo()
        for _ in range(2):
            algo.train()
            log_model(algo.save().checkpoint, registered_model_name=name, save_code=False)
        algo.stop()
        promote(name, "Production", version=1)
    export_policy("models:/plain/Production", "plain.onnx", register=True)


def print_predict() -> None:
    seen = np.float32(SEEN)
    for name in ("plain", "lstm", "plain-onnx"):
        with follow(name, "Production", every=EVERY) as followed:
            policies = {"plain": load_best_model(name, "Production"), "followed": followed}
            steps = {kind: stepper(policy, seen) for kind, policy in policies.items()}
            # Turns of a few milliseconds, since the machine's speed changes within a second.
            turns = [{k: timeit(step, number=20) for k, step in steps.items()} for _ in range(500)]
        plain = 1e6 / 20 * statistics.median(each["plain"] for each in turns)
        ratio = statistics.median(each["followed"] / each["plain"] for each in turns)
        print(f"predict, {name:10} {plain:4.0f} us | followed/plain {ratio:.2f}")


class Constant:
    """It reads no request."""

    def __init__(self) -> None:
        keep_replica_port_local()

    async def __call__(self, request) -> dict:
        return {"action": 0, "state": None, "version": 1}


class ReadingConstant(Constant):
    async def __call__(self, request) -> dict:
        await request.body()
        return await super().__call__(request)


async def requests_a_second(url: str, body: dict, clients: int) -> float:
    async def client(session) -> int:
        count = 0
        while time.perf_counter() < start + SECONDS_PER_TURN:
            async with session.post(url, data=content) as reply:
                await reply.read()
            count += 1
        return count

    content, headers = json.dumps(body).encode(), {"Content-Type": "application/json"}
    async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as session:
        start = time.perf_counter()
        counts = await asyncio.gather(*(client(session) for _ in range(clients)))
        return sum(counts) / (time.perf_counter() - start)


def print_throughput(root: str) -> None:
    targets = {}
    for name, kind in (("constant", Constant), ("reading", ReadingConstant)):
        deployment = serve.deployment(kind, max_ongoing_requests=64, logging_config=QUIET)
        serve.run(deployment.bind(), name=name, route_prefix=f"/{name}")
        targets[name] = f"{root}/{name}", {"obs": SEEN}
    for name in ("plain", "plain-onnx", "lstm"):
        serve.run(serve_app(name, "Production"), name=name, route_prefix=f"/{name}")
        url = f"{root}/{name}/predict"
        state = requests.post(url, json={"obs": SEEN}).json()["state"]
        targets[name] = url, {"obs": SEEN, "state": state}
    mlflow = f"http://127.0.0.1:{(port := free_port())}"
    targets["mlflow models serve"] = f"{mlflow}/invocations", {"inputs": [SEEN]}
    command = "-m mlflow models serve -m models:/plain@production --env-manager local -h 127.0.0.1"
    with running(
        [sys.executable, *command.split(), "-p", port],
        Path("mlflow.log").absolute(),
        lambda: requests.get(f"{mlflow}/ping").ok,
    ):
        for clients in CLIENTS:
            rounds = [
                {name: asyncio.run(requests_a_second(*to, clients)) for name, to in targets.items()}
                for _ in range(ROUNDS)
            ]
            for name in targets:
                rate = statistics.median(each[name] for each in rounds)
                ratios = (
                    f"| /{peer} {statistics.median(r[name] / r[peer] for r in rounds):.2f}"
                    for peer in ("constant", "reading")
                )
                print(f"{clients:2} clients, {name:20} {rate:5.0f} a second", *ratios)
    for name in list(targets)[:-1]:
        serve.delete(name)


def delays(version_now, count: int, every: float) -> list[float]:
    """The seconds from the end of each promotion to the first action of its version."""
    found, chance = [], np.random.default_rng(0)
    for _ in range(count):
        wanted = 3 - version_now()
        time.sleep(chance.uniform(0, every))
        promote("lstm", "Production", version=wanted)
        start = time.perf_counter()
        while version_now() != wanted:
            time.sleep(0.005)
        found.append(time.perf_counter() - start)
    return found


def served_version(url: str):
    return lambda: requests.post(f"{url}/predict", json={"obs": SEEN}).json()["version"]


def print_delays(root: str) -> None:
    loads = []
    for _ in range(PROMOTIONS):
        start = time.perf_counter()
        load_best_model("lstm", "Production")
        loads.append(time.perf_counter() - start)
    bound = EVERY + statistics.median(loads)
    with follow("lstm", "Production", every=EVERY) as policy:
        found = {"follow": delays(lambda: policy.predict(SEEN)[1].version, PROMOTIONS, EVERY)}
    serve.run(serve_app("lstm", "Production", every=EVERY))
    found["service"] = delays(served_version(root), PROMOTIONS, EVERY)
    for name, seconds in found.items():
        print(
            f"A promotion is live in the {name} after {statistics.mean(seconds):.2f} s, at most "
            f"{max(seconds):.2f} s | every plus one load {bound:.2f} s"
        )


def print_memory(name: str, version_now, processes: list) -> None:
    def held() -> str:
        megabytes = sum(each.memory_info().rss for each in processes) / 1e6
        folders = len(list(Path(tempfile.gettempdir()).glob("rl-tracking-*")))
        return f"{megabytes:.1f} MB, {sum(p.num_fds() for p in processes)} files, {folders} folders"

    found = []
    for swaps in (10, SWAPS // 2, SWAPS // 2):  # The first warm up.
        for _ in range(swaps):
            wanted = copy_of_version_one()
            while version_now() != wanted:
                time.sleep(0.005)
        time.sleep(11 if name == "service" else 1)  # A replica waits for its episodes to be idle.
        found.append(held())
    print(f"The {name} after 0, {SWAPS // 2} and {SWAPS} swaps: {' | '.join(found)}")


def copy_of_version_one() -> int:
    """Over the same two versions, a cache would hide what new ones cost."""
    from mlflow import MlflowClient

    client = MlflowClient()
    source = client.get_model_version("lstm", "1").source
    number = client.create_model_version("lstm", source, await_creation_for=0).version
    client.set_registered_model_alias("lstm", "production", number)
    return int(number)


def print_memories(root: str) -> None:
    with follow("lstm", "Production", every=0.05) as policy:
        print_memory("follower", lambda: policy.predict(SEEN)[1].version, [psutil.Process()])
    serve.run(serve_app("lstm", "Production", every=0.05))
    family = psutil.Process().children(recursive=True)
    print_memory("service", served_version(root), [p for p in family if "ServeRepl" in p.name()])


def main() -> None:
    parts = ["predict", "throughput", "delay", "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    chosen = parser.parse_args().only or parts
    logger.setLevel("WARNING")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        tempfile.tempdir = folder  # So that only our own folders are counted
        ray.init(
            num_cpus=8,
            include_dashboard=False,
            log_to_driver=False,
            logging_level="ERROR",
            runtime_env={"env_vars": {"TMPDIR": folder}},
        )
        register()
        if "predict" in chosen:
            print_predict()
        port = free_port()
        serve.start(http_options={"host": "127.0.0.1", "port": port}, logging_config=QUIET)
        for part, measure in zip(
            parts[1:], (print_throughput, print_delays, print_memories), strict=True
        ):
            if part in chosen:
                measure(f"http://127.0.0.1:{port}")
        serve.shutdown()
        ray.shutdown()


if __name__ == "__main__":
    main()
